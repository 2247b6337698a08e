"""Prints seeded, mangled request bodies that Python accepts, and the model it reads from each.

A line is the body and the model, both in hexadecimal. The model is "-" if there is none.
"""

import json
import random

CASES = 60_000
SEEDS = [
    rb'{"model":"a","user":"xy","messages":[{"role":"user","content":"hello"}],"n":1}',
    rb'{"messages":[{"content":[{"text":"t","model":"inner"}]}],'
    rb'"x":[1,{"model":"no"}], "model" : "b"}',
    rb'{"model":"first","temperature":0.5,"tools":[{"k":"v"}],"model":"last"}',
]
PIECES = [
    *rb"\ud83d \ude00 \ud83d\ude00 \u0000 \u0065 \\ \" \/ \n".split(),
    *b"NaN -Infinity 1e999 -0 null true".split(),
    *rb'"model":null, "mod\u0065l":"escaped", "model":"", "text":"t", [ ] { } , : "'.split(),
    b" ",
    b"\r\n\t",
    b"\xef\xbb\xbf",
    b"\xed\xa0\xbd",
    b"\x7f",
    b"[" * 200 + b"]" * 200,
]


def mangle(rng: random.Random) -> bytes:
    body = bytearray(rng.choice(SEEDS))
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(body) + 1)
        body[start : start + rng.choice([0, 0, 1, 3])] = rng.choice(PIECES)
    return bytes(body)


def main() -> None:
    rng = random.Random(1)
    for _ in range(CASES):
        body = mangle(rng)
        try:
            request = json.loads(body)
            model = request.get("model")
            # No pool can have a name with half of a surrogate pair, and encoding one fails.
            print(body.hex(), model.encode().hex() if isinstance(model, str) else "-")
        except (ValueError, AttributeError):
            continue


if __name__ == "__main__":
    main()
