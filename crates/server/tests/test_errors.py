"""Every bad request gets a 4xx in OpenAI's shape that names its field."""

import copy
import json
import random

import openai
import pytest
from harness import CHAT, COMPLETIONS, EMBEDDINGS, HELLO, error_of, events

SOUND = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    EMBEDDINGS: {"input": "a"},
}


def turn(**fields):
    return {"messages": [{"role": "user", "content": "a", **fields}]}


def schema(value):
    inner = {"name": "s", "schema": value}
    return {"response_format": {"type": "json_schema", "json_schema": inner}}


def tool(**fields):
    return {"type": "function", "function": {"name": "f", **fields}}


HUGE = {"enum": [f"{number:0100}" for number in range(700)]}

# The fields of a request, and the one at fault if it is not the first.
GENERATING = [
    ({"temperature": "hot"}, None),
    ({"temperature": -1}, None),
    ({"temperature": 1e300}, None),
    ({"top_p": 7}, None),
    ({"top_k": 1.5}, None),
    ({"min_p": 2}, None),
    ({"typical_p": -1}, None),
    ({"repeat_penalty": 0}, None),
    ({"repetition_penalty": 0}, "repeat_penalty"),
    ({"presence_penalty": 1000}, None),
    ({"frequency_penalty": True}, None),
    ({"penalty_decay": 2}, None),
    ({"n": -1}, None),
    ({"n": 0}, None),
    ({"n": 129}, None),
    ({"max_tokens": -3}, None),
    ({"top_k": -2}, None),
    ({"max_tokens": 131073}, None),
    ({"max_completion_tokens": 2}, "max_tokens"),
    ({"seed": 2**64}, None),
    ({"seed": "1"}, None),
    ({"stream": "yes"}, None),
    ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    ({"stop": 1}, None),
    ({"stop": ["a", 1]}, None),
    ({"stop": ["a"] * 65}, None),
    ({"stop": "a" * 1025}, None),
    ({"stop_token_ids": [9999]}, None),
    ({"logit_bias": [1]}, None),
    ({"logit_bias": {"cat": 1}}, None),
    ({"logit_bias": {"1": "a"}}, None),
    ({"logit_bias": {"9999": 1}}, None),
    ({"model": 1}, None),
    ({"state": "/etc/passwd"}, None),
    ({"cfg_scale": 2}, None),
    ({"cfg_scale": 1000, "negative_prompt": "a"}, None),
    ({"negative_prompt": "a"}, None),
    ({"negative_prompt": "a" * 2**18, "cfg_scale": 2}, None),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (schema("object"), "response_format.json_schema.schema"),
    (schema({"type": "bird"}), None),
    (schema({"$ref": "file:///no/such/schema.json"}), None),
    (schema({"type": "array", "uniqueItems": True}), None),
    (schema(HUGE), None),
    ({"mirostat": 2}, None),
    ({"grammar": "root ::= 'a'"}, None),
]
CASES = [(path, *case) for path in (CHAT, COMPLETIONS) for case in GENERATING] + [
    (CHAT, {"messages": None}, None),
    (CHAT, {"messages": []}, None),
    (CHAT, {"messages": "Hello"}, None),
    (CHAT, {"messages": HELLO * 4097}, None),
    (CHAT, {"messages": ["Hello"]}, "messages[0]"),
    (CHAT, turn(role="wizard"), "messages[0].role"),
    (CHAT, turn(role=None), "messages[0].role"),
    (CHAT, turn(role="tool"), "messages[0].tool_call_id"),
    (CHAT, turn(content=None), "messages[0].content"),
    (CHAT, turn(content=5), "messages[0].content"),
    (CHAT, turn(content=[{"type": "image_url"}]), "messages[0].content[0].type"),
    (CHAT, turn(images=["a"]), "messages[0].images"),
    (CHAT, turn(role="assistant", tool_calls=[{}]), "messages[0].tool_calls[0].id"),
    (CHAT, {"logprobs": 2}, None),
    (CHAT, {"top_logprobs": 2}, None),
    (CHAT, {"top_logprobs": 21, "logprobs": True}, None),
    (CHAT, {"reasoning_effort": "some"}, None),
    (CHAT, {"chat_template_kwargs": ["mood"]}, None),
    (CHAT, {"continue_final_message": True}, None),
    (CHAT, {"add_generation_prompt": False}, None),
    (CHAT, {"prompt_logprobs": 1}, None),
    (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (CHAT, {"tools": [tool(name=None)]}, "tools[0].function.name"),
    (CHAT, {"tools": [tool(parameters={"type": "bird"}, strict=True)]}, None),
    (CHAT, {"tools": [tool(parameters=HUGE)]}, None),
    (CHAT, {"tools": [tool(), tool()]}, None),
    (CHAT, {"tools": [tool(name=f"f{i}") for i in range(129)]}, None),
    (CHAT, {"tool_choice": "always"}, None),
    (CHAT, {"tool_choice": "required"}, None),
    (CHAT, {"tool_choice": tool(name="g"), "tools": [tool()]}, None),
    (CHAT, {"functions": [{"name": "f"}]}, None),
    (CHAT, {"modalities": ["text", "audio"]}, None),
    (CHAT, {"web_search_options": {}}, None),
    (CHAT, {"echo": True}, None),
    (COMPLETIONS, {"prompt": None}, None),
    (COMPLETIONS, {"prompt": []}, None),
    (COMPLETIONS, {"prompt": 5}, None),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt[0]"),
    (COMPLETIONS, {"prompt": [9999]}, None),
    (COMPLETIONS, {"prompt": [[1], [9999]]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": ["a"] * 129}, None),
    (COMPLETIONS, {"n": 65, "prompt": ["a", "b"]}, None),
    (COMPLETIONS, {"prompt": "a" * 2**15 + "a", "n": 128}, None),
    (COMPLETIONS, {"prompt": "a" * 50_000, "echo": True, "logprobs": 20}, None),
    (COMPLETIONS, {"logprobs": 21}, None),
    (COMPLETIONS, {"best_of": 3}, None),
    (COMPLETIONS, {"suffix": "end"}, None),
    (COMPLETIONS, {"tools": [tool()]}, None),
    (COMPLETIONS, {"thinking": True}, None),
    (EMBEDDINGS, {"input": None}, None),
    (EMBEDDINGS, {"input": ""}, None),
    (EMBEDDINGS, {"input": []}, None),
    (EMBEDDINGS, {"input": ["a", ""]}, "input[1]"),
    (EMBEDDINGS, {"input": [9999]}, None),
    (EMBEDDINGS, {"input": ["a"] * 2049}, None),
    (EMBEDDINGS, {"encoding_format": "hex"}, None),
    (EMBEDDINGS, {"dimensions": 3}, None),
    (EMBEDDINGS, {"pooling": "max"}, None),
    (EMBEDDINGS, {"model": "poet"}, None),
]


@pytest.mark.parametrize(("path", "fields", "param"), CASES, ids=[f"{p} {f}"[:70] for p, f, _ in CASES])
def test_a_bad_field_is_named(rwkv, path, fields, param):
    error = error_of(rwkv.call(path, SOUND[path] | fields), 400)
    assert error["param"] == (param or next(iter(fields)))
    assert error["param"] in error["message"] and len(error["message"]) < 500
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", None),
        (b"[]", None),
        (b"prompt=a", None),
        (b'{"prompt": "a"} more', None),
        (b'{"messages": [{"role": "user", "content": "cut', "messages[0].content"),
        (b'{"messages": [{"content": "\xff"}]}', "messages[0].content"),
        (b'{"prompt": "\\ud800"}', "prompt"),
        (b'{"temperature": NaN}', "temperature"),
    ],
)
@pytest.mark.parametrize("path", SOUND)
def test_malformed_json(rwkv, path, body, param):
    error = error_of(rwkv.call(path, body), 400)
    assert (error["code"], error["param"]) == ("invalid_json", param)


def test_deep_json(rwkv):
    error_of(rwkv.call(CHAT, b'{"a":' * 100_000), 400)


def test_a_prompt_longer_than_the_context(llama):
    long = "a" * 2049
    for path, fields in [
        (CHAT, turn(content=long)),
        (COMPLETIONS, {"prompt": long, "stream": True}),
        (COMPLETIONS, {"negative_prompt": long, "cfg_scale": 2}),
        (EMBEDDINGS, {"input": long}),
    ]:
        error = error_of(llama.call(path, SOUND[path] | fields), 400)
        assert (error["code"], error["param"]) == ("context_length_exceeded", next(iter(fields)))
        assert "2048" in error["message"]


def test_what_a_model_lacks(untemplated):
    with pytest.raises(openai.BadRequestError, match="no chat template") as caught:
        untemplated.chat()
    assert caught.value.param == "messages"
    assert untemplated.complete().choices
    response = untemplated.call(EMBEDDINGS, {"input": "a", "pooling": "state"})
    assert error_of(response, 400)["param"] == "pooling"


def test_unknown_routes_and_methods(rwkv):
    for path in "/v1/nothing", "/chat/completions", "/v1/models/other", "/v1/models/%ff":
        error_of(rwkv.call(path), 404)
    response = rwkv.call(CHAT)
    error_of(response, 405)
    assert response.headers["Allow"] == "POST"
    error_of(rwkv.call("/health", b"{}"), 405)


def test_headers_past_their_limit(rwkv):
    assert rwkv.call("/health", headers={"Cookie": "a" * 60_000}).status == 200
    assert rwkv.call("/health", headers={"Cookie": "a" * 66_000}).status == 431


def test_damaged_requests_never_give_a_500(either):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "b"},
    ]
    shape = {"type": "object", "properties": {"a": {"type": "integer", "maximum": 3}}}
    common = {"n": 2, "stop": ["a"], "logit_bias": {"1": 1}, "temperature": 1, "top_p": 1}
    common |= {"stream": False, "cfg_scale": 2, "negative_prompt": "a", **schema(shape)}
    chat = {"messages": messages, "tools": [tool(parameters=shape)], "thinking_budget": 1}
    bodies = [
        (CHAT, common | chat | {"tool_choice": "auto", "logprobs": True}),
        (COMPLETIONS, common | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1}),
        (EMBEDDINGS, {"input": ["a", "b"], "pooling": "last", "encoding_format": "base64"}),
    ]
    junk = [None, True, 0, 1, -1, 0.5, 1e39, -1e39, 2**32, 2**63, "", "a", "\0", "<|im_end|>"]
    junk += [[], {}, [[]], [None], {"type": "text"}]

    def places(value):
        keys = range(len(value)) if isinstance(value, list) else value
        for key in keys if isinstance(value, list | dict) else []:
            yield value, key
            yield from places(value[key])

    rng, statuses = random.Random(7), set()
    for _ in range(400):
        path, body = json.loads(json.dumps(rng.choice(bodies)))
        parent, key = rng.choice(list(places(body)))
        parent[key] = copy.deepcopy(rng.choice(junk))
        response = either.call(path, body | ({} if path == EMBEDDINGS else {"max_tokens": 2}))
        statuses.add(response.status)
        if response.status != 200:
            assert error_of(response, 400)["param"], body
        elif response.json is None:
            assert all("error" not in event for event in events(response.data)), body
    assert statuses == {200, 400}
