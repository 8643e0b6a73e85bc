"""Random models write noise, so whatever validates here was enforced."""

import json

import jsonschema
import pydantic
import pytest
from harness import CHAT, HELLO, error_of, redpoll

BIRD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "kind": {"enum": ["finch", "🦢", "𠮷"]},
        "eggs": {"type": "integer", "minimum": 1, "maximum": 9},
        "seen": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["name", "kind", "eggs"],
    "additionalProperties": False,
}
PLACE = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[A-Z]{3}$"}},
    "required": ["code"],
    "additionalProperties": False,
}
SCHEMAS = {"log_bird": BIRD, "find_place": PLACE}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "bird", "schema": BIRD}}
WILD = {"temperature": 1.5, "top_p": 1, "max_tokens": 400}


@pytest.fixture(params=["rwkv", "llama", "world"])
def server(request):
    return request.getfixturevalue(request.param)


def test_a_schema_is_enforced(server):
    choices = server.chat(response_format=FORMAT, n=4, stop=['"', ","], **WILD).choices
    assert len({choice.message.content for choice in choices}) > 1
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), BIRD)


def test_the_command_line_gives_the_same(rwkv, tmp_path):
    (tmp_path / "bird.json").write_text(json.dumps(BIRD))
    flags = ["--json", "--seed=1", "-n400", "--schema", tmp_path / "bird.json"]
    expected = json.loads(redpoll("run", rwkv.model, "Hello", *flags).stdout)["text"]
    chunks = rwkv.chat(response_format=FORMAT, max_tokens=400, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_plain_completions_take_a_schema_too(either):
    choice = either.complete(extra={"response_format": FORMAT}, **WILD).choices[0]
    jsonschema.validate(json.loads(choice.text), BIRD)


def test_json_object(either):
    closing = {str(byte): 5 for byte in b'"}]'}
    fields = {"response_format": {"type": "json_object"}, "logit_bias": closing}
    choices = either.chat(n=8, **fields, **WILD).choices
    ended = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert ended and all(isinstance(json.loads(text), dict) for text in ended)


def test_json_that_is_cut_short_says_so(rwkv):
    assert rwkv.chat(response_format=FORMAT, max_tokens=5).choices[0].finish_reason == "length"


def test_reasoning_comes_before_the_schema(rwkv):
    reply = rwkv.chat(response_format=FORMAT, extra={"thinking_budget": 6}, **WILD)
    assert reply.choices[0].message.reasoning_content
    jsonschema.validate(json.loads(reply.choices[0].message.content), BIRD)


def test_the_packages_own_parsing(either):
    class Nest(pydantic.BaseModel):
        is_empty: bool

    class Tree(pydantic.BaseModel):
        height: int = pydantic.Field(ge=1, le=50)
        nest: Nest | None

    parse = either.client.chat.completions.parse
    reply = parse(model="m", messages=HELLO, response_format=Tree, seed=1, **WILD)
    assert isinstance(reply.choices[0].message.parsed, Tree)


def calls_of(choice):
    assert choice.finish_reason == "tool_calls"
    assert not choice.message.content
    calls = choice.message.tool_calls
    assert calls and len({call.id for call in calls}) == len(calls)
    for call in calls:
        assert call.type == "function"
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    return [(call.function.name, call.function.arguments) for call in calls]


def test_a_required_call(server):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    for choice in server.chat(n=3, **fields, **WILD).choices:
        assert len(calls_of(choice)) == 1


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_named_call(either, name):
    named = {"type": "function", "function": {"name": name}}
    for choice in either.chat(tools=TOOLS, tool_choice=named, n=4, **WILD).choices:
        assert {called for called, _ in calls_of(choice)} == {name}


@pytest.mark.parametrize("name", SCHEMAS)
def test_only_allowed_tools_are_called(either, name):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
    fields = {
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        "parallel_tool_calls": False,
    }
    for choice in either.chat(tools=TOOLS, n=4, **fields, **WILD).choices:
        assert {called for called, _ in calls_of(choice)} == {name}


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": True}),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}, "properties": {}}),
        ("format", {"type": "string", "maxLength": 3, "format": "path"}),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword(rwkv, keyword, schema):
    parameters = {"type": "object", "properties": {"v": schema}, "required": ["v"]}

    def call(**strictness):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, **strictness}}]
        fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        return rwkv.call(CHAT, {"messages": HELLO, "seed": 1, "logit_bias": {"125": 50}, **fields, **WILD})

    (made,) = call().json["choices"][0]["message"]["tool_calls"]
    rest = {name: value for name, value in schema.items() if name != keyword}
    jsonschema.validate(json.loads(made["function"]["arguments"])["v"], rest)
    error = error_of(call(strict=True), 400)
    assert error["param"] == "tools" and keyword in error["message"]


def test_streamed_calls_add_up(either):
    fields = {"tools": TOOLS, "tool_choice": "required", "n": 8, "seed": 2, **WILD}
    whole = either.chat(**fields)
    with either.client.chat.completions.stream(model="m", messages=HELLO, **fields) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    pairs = zip(whole.choices, streamed.choices, strict=True)
    ended = [(a, b) for a, b in pairs if a.finish_reason != "length"]
    assert ended and all(calls_of(a) == calls_of(b) for a, b in ended)


def test_no_call_is_made_when_none_is_wanted(either):
    for choice in either.chat(tools=TOOLS, tool_choice="none", n=4).choices:
        assert choice.message.tool_calls is None
        assert choice.finish_reason in ("stop", "length")


def test_the_model_reads_the_tools_and_their_results(either):
    assert either.chat(tools=TOOLS).usage.prompt_tokens > either.chat().usage.prompt_tokens + 100
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    asked = either.chat(**fields, **WILD).choices[0].message

    def prompt_tokens(result):
        answer = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": result}
        return either.chat([*HELLO, asked, answer], tools=TOOLS).usage.prompt_tokens

    assert prompt_tokens("sunny and warm") == prompt_tokens("sunny") + 9
