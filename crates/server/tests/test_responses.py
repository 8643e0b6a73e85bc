"""OpenAI's Responses API."""

import openai
import pydantic
import pytest
from harness import HELLO, RESPONSES, error_of, named_events
from openai.types.responses import Response, ResponseStreamEvent
from scripted import QUESTION

LETTERS = {str(byte): 50 for byte in b"abcdefghijklmnopqrstuvwxyz"}
PLAIN = {"input": "Hello", "max_output_tokens": 12, "seed": 1, "logit_bias": LETTERS}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "name": name, "parameters": PARAMETERS} for name in ("weather", "time")]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(server, **fields):
    response = server.call(RESPONSES, PLAIN | fields)
    assert response.status == 200, response.data
    return Response.model_validate(response.json)


def streamed(server, body):
    """Checks the events against the package's types, and returns them with runs of deltas as one name."""
    events = [
        EVENT.validate_python(e) for e in named_events(server.call(RESPONSES, body | {"stream": True}).data)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    names = [event.type.removeprefix("response.") for event in events]
    return events, [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def item_events(kind):
    return [
        "output_item.added",
        "content_part.added",
        f"{kind}.delta",
        f"{kind}.done",
        "content_part.done",
        "output_item.done",
    ]


def test_reasoning_and_text_are_items(rwkv):
    body = PLAIN | {"max_output_tokens": 160, "reasoning": {"effort": "minimal", "summary": "auto"}}
    whole = respond(rwkv, **body)
    message = rwkv.chat(max_tokens=160, reasoning_effort="minimal", logit_bias=LETTERS).choices[0].message
    reasoning, answer = whole.output
    assert (reasoning.content[0].text, answer.content[0].text) == (message.reasoning_content, message.content)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert 128 <= whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens == 160

    events, names = streamed(rwkv, body)
    assert names == [
        "created",
        "in_progress",
        *item_events("reasoning_text"),
        *item_events("output_text"),
        "incomplete",
    ]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == whole.output_text
    assert [e.item for e in events if e.type == "response.output_item.done"] == events[-1].response.output
    assert [item.content for item in events[-1].response.output] == [item.content for item in whole.output]


def test_the_events_of_a_call(agent):
    events, names = streamed(agent, {"input": QUESTION, "tools": TOOLS})
    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert names == [
        "created",
        "in_progress",
        "output_item.added",
        *arguments,
        "output_item.done",
        "completed",
    ]
    (call,) = events[-1].response.output
    assert (
        "".join(e.delta for e in events if e.type.endswith(".delta"))
        == call.arguments
        == events[-3].arguments
    )
    assert (call.name, call.status) == ("weather", "completed")


@pytest.mark.parametrize(
    "choice",
    [{"type": "function", "name": "time"}, {"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]}],
)
def test_tool_choice(rwkv, choice):
    assert respond(rwkv, tools=TOOLS, tool_choice=choice, max_output_tokens=60).output[0].name == "time"


def test_structured_output(either):
    class Nest(pydantic.BaseModel):
        eggs: int = pydantic.Field(ge=1, le=9)

    reply = either.client.responses.parse(model="m", input="Hello", text_format=Nest, max_output_tokens=200)
    assert isinstance(reply.output_parsed, Nest)


def test_a_kept_response_stands_for_its_conversation(llama):
    first = respond(llama, instructions="Not carried over.")
    spelled = [
        *HELLO,
        {"role": "assistant", "content": first.output_text},
        {"role": "user", "content": "More"},
    ]
    expected = respond(llama, input=spelled)
    reference = {"type": "item_reference", "id": first.output[0].id}
    for fields in [
        {"input": "More", "previous_response_id": first.id},
        {"input": [*HELLO, reference, spelled[-1]]},
        {"input": [*HELLO, first.output[0].model_dump(), spelled[-1]]},
    ]:
        got = respond(llama, **fields)
        assert (got.output_text, got.usage.input_tokens) == (
            expected.output_text,
            expected.usage.input_tokens,
        )
    assert (
        llama.client.responses.input_tokens.count(input=spelled).input_tokens == expected.usage.input_tokens
    )
    assert llama.client.responses.retrieve(first.id).output_text == first.output_text


def test_a_response_that_is_not_kept(rwkv):
    deleted, unstored = respond(rwkv), respond(rwkv, store=False)
    follower = respond(rwkv, previous_response_id=deleted.id)
    rwkv.client.responses.delete(deleted.id)
    for gone in deleted, unstored:
        error = error_of(rwkv.call(RESPONSES, PLAIN | {"previous_response_id": gone.id}), 400)
        assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")
        error_of(rwkv.call(RESPONSES, {"input": [{"type": "item_reference", "id": gone.output[0].id}]}), 404)
        with pytest.raises(openai.NotFoundError):
            rwkv.client.responses.retrieve(gone.id)
    assert respond(rwkv, previous_response_id=follower.id).usage.input_tokens > follower.usage.input_tokens


def test_kept_responses_count_against_the_budget_and_the_least_used_go(serve):
    server = serve("--memory=64MiB", "--cache-size=0")
    large = {"metadata": {"notes": "a" * 200_000}}
    used, unused = respond(server, **large), respond(server, **large)
    before = server.metrics()["memory_bytes"]
    for _ in range(30):
        respond(server, **large)
        assert server.call(f"{RESPONSES}/{used.id}").status == 200
    assert server.call(f"{RESPONSES}/{unused.id}").status == 404
    assert 3 << 20 < server.metrics()["memory_bytes"] - before <= 4 << 20


def test_references_cannot_multiply_a_body(serve):
    server = serve("--max-body=1")
    item = respond(server, max_output_tokens=1000).output[0]
    response = server.call(RESPONSES, {"input": [{"type": "item_reference", "id": item.id}] * 2000})
    assert error_of(response, 400)["code"] == "context_length_exceeded"


def test_what_codex_adds_changes_nothing(rwkv):
    extra = {
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
    }
    extra |= {
        "store": False,
        "background": False,
        "truncation": "disabled",
        "tools": [],
        "tool_choice": "auto",
    }
    extra["input"] = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
    ]
    assert respond(rwkv, **extra).output_text == respond(rwkv).output_text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "bird"}}}}, "text.format"),
        ({"max_output_tokens": 2**20}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_field_is_named(rwkv, fields, param):
    assert error_of(rwkv.call(RESPONSES, PLAIN | fields), 400)["param"] == param
