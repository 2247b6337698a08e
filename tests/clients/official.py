"""Drives a gateway with the official openai and anthropic clients. Usage: official.py BASE_URL"""

import sys

import anthropic
import openai

MODEL = "alias"
TEXT = " sim" * 4
TURNS = [{"role": "user", "content": "Hello"}]


def check_openai(client):
    assert MODEL in [model.id for model in client.models.list()]
    reply = client.chat.completions.create(model=MODEL, messages=TURNS)
    assert (reply.model, reply.choices[0].message.content) == (MODEL, TEXT)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(client.chat.completions.create(model=MODEL, messages=TURNS, **options))
    assert {chunk.model for chunk in chunks} == {MODEL}
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == TEXT
    assert chunks[-1].usage.completion_tokens == 4
    assert client.responses.create(model=MODEL, input="Hello").output_text == TEXT
    with client.responses.stream(model=MODEL, input="Hello") as stream:
        assert stream.get_final_response().model == MODEL
    assert client.embeddings.create(model=MODEL, input="Hello").data[0].embedding == [0.25, -0.5]
    try:
        client.chat.completions.create(model="missing", messages=TURNS)
    except openai.NotFoundError as error:
        assert error.code == "model_not_found"
    else:
        raise AssertionError("an unknown model was served")
    assert client.models.retrieve(MODEL) is not None
    stored = client.responses.create(model=MODEL, input="Hello")
    assert client.responses.retrieve(stored.id) is not None
    try:
        client.files.list()
    except openai.NotFoundError as error:
        assert error.code == "path_not_allowed"
    else:
        raise AssertionError("a closed path was served")


def check_anthropic(client):
    message = client.messages.create(model=MODEL, messages=TURNS, max_tokens=4)
    assert (message.model, message.content[0].text) == (MODEL, TEXT)
    with client.messages.stream(model=MODEL, messages=TURNS, max_tokens=4) as stream:
        message = stream.get_final_message()
    assert (message.model, message.content[0].text, message.usage.output_tokens) == (MODEL, TEXT, 4)
    assert client.messages.count_tokens(model=MODEL, messages=TURNS) is not None
    try:
        client.messages.batches.list()
    except anthropic.NotFoundError as error:
        assert error.body["error"]["type"] == "not_found_error"
    else:
        raise AssertionError("a closed path was served")


if __name__ == "__main__":
    settings = {"api_key": "unused", "max_retries": 0, "timeout": 30}
    check_openai(openai.OpenAI(base_url=f"{sys.argv[1]}/v1", **settings))
    check_anthropic(anthropic.Anthropic(base_url=sys.argv[1], **settings))
