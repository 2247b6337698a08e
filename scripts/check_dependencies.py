#!/usr/bin/env python3
"""Checks the licences of what we ship, and what the filter and the controller may depend on."""

import re
import subprocess
import sys

PERMISSIVE = {
    "0BSD",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CDLA-Permissive-2.0",
    "ISC",
    "MIT",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
}
NOT_IN_THE_FILTER = {"getrandom", "hyper", "libc", "mio", "rand", "tokio", "wasm-bindgen"}
# The command line, and the modules with their need for the wasm target, belong to the binary.
NOT_IN_THE_CONTROLLER = {"clap", "podpick-native", "podpick-wasm"}


def dependencies(package: str, *flags: str) -> dict[str, str]:
    """The licence of each crate that is linked into `package`."""
    tree = ["cargo", "tree", "--locked", "--edges=normal", "--prefix=none", "--format={p}|{l}"]
    lines = subprocess.check_output([*tree, "--package", package, *flags], text=True).splitlines()
    return {line.split()[0]: line.split("|")[1].removesuffix(" (*)") for line in lines}


def is_permissive(expression: str) -> bool:
    choices = (re.split(r" OR | ?/ ?", term.strip("()")) for term in expression.split(" AND "))
    return all(PERMISSIVE.intersection(choice) for choice in choices)


def main() -> None:
    module = dependencies("podpick-wasm", "--target=wasm32-unknown-unknown")
    module |= dependencies("podpick-native")
    problems = [f"the filter depends on {name}" for name in NOT_IN_THE_FILTER & module.keys()]
    controller = dependencies("podpick-controller")
    for name in NOT_IN_THE_CONTROLLER & controller.keys():
        problems.append(f"the controller depends on {name}")
    for name, licence in (module | dependencies("podpick")).items():
        if not is_permissive(licence):
            problems.append(f"{name} is licensed under {licence!r}")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
