"""Anthropic's Messages API."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from harness import HELLO, MESSAGES, named_events

LETTERS = {str(byte): 50 for byte in b"abcdefghijklmnopqrstuvwxyz"}
PLAIN = {"model": "any", "messages": HELLO, "max_tokens": 30, "seed": 1, "logit_bias": LETTERS}
TOOLS = [{"name": name, "input_schema": {"type": "object", "additionalProperties": False}} for name in "ab"]
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def send(server, **fields):
    response = server.call(MESSAGES, PLAIN | fields)
    assert response.status == 200, response.data
    return Message.model_validate(response.json)


def test_thinking_is_a_block_if_it_is_asked_for(rwkv):
    thinking = {"type": "enabled", "budget_tokens": 9}
    expected = rwkv.chat(max_tokens=30, logit_bias=LETTERS, extra={"thinking_budget": 9}).choices[0].message
    whole = send(rwkv, thinking=thinking)
    assert (whole.content[0].thinking, whole.content[1].text) == (
        expected.reasoning_content,
        expected.content,
    )
    assert (whole.stop_reason, whole.usage.output_tokens) == ("max_tokens", 30)
    assert send(rwkv, thinking=thinking | {"display": "omitted"}).content == whole.content[1:]

    data = rwkv.call(MESSAGES, PLAIN | {"thinking": thinking, "stream": True}).data
    names = [EVENT.validate_python(event).type for event in named_events(data)]
    block = ["content_block_start", "content_block_stop"]
    frame = ["message_start", *block, *block, "message_delta", "message_stop"]
    assert [name for name in names if name != "content_block_delta"] == frame
    extra = {"seed": 1, "logit_bias": LETTERS}
    fields = {"model": "any", "messages": HELLO, "max_tokens": 30, "thinking": thinking, "extra_body": extra}
    with rwkv.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    assert (streamed.content[0], streamed.content[1].text) == (whole.content[0], whole.content[1].text)
    assert send(
        rwkv, messages=[*HELLO, {"role": "assistant", "content": whole.to_dict()["content"]}, *HELLO]
    ).content


def test_a_stop_sequence_is_named(rwkv):
    text = send(rwkv).content[0].text
    stop = text[10:13]
    reply = send(rwkv, stop_sequences=["never", stop])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)
    assert reply.content[0].text == text[: text.index(stop)]


def test_a_last_message_of_the_assistant_is_continued(llama):
    text = send(llama, temperature=0).content[0].text
    begun = [*HELLO, {"role": "assistant", "content": text[:10]}]
    assert send(llama, temperature=0, messages=begun, max_tokens=20).content[0].text == text[10:]


def test_count_tokens(either):
    fields = {"model": "any", "messages": HELLO, "system": "Be brief.", "tools": TOOLS}
    usage = send(either, **fields).usage
    count = either.anthropic.messages.count_tokens(**fields).input_tokens
    assert count == usage.input_tokens + usage.cache_read_input_tokens > 50


def test_tool_choice(rwkv):
    def called(**choice):
        reply = send(rwkv, tools=TOOLS, tool_choice=choice, max_tokens=100)
        return [block.name for block in reply.content if block.type == "tool_use"]

    assert [called(type="tool", name=name) for name in "ab"] == [["a"], ["b"]]
    assert len(called(type="any", disable_parallel_tool_use=True)) == 1
    assert called(type="none") == []


def test_structured_output(llama):
    class Nest(pydantic.BaseModel):
        is_empty: bool

    reply = llama.anthropic.messages.parse(model="m", messages=HELLO, max_tokens=200, output_format=Nest)
    assert isinstance(reply.parsed_output, Nest)


def test_what_claude_code_adds_changes_nothing(llama):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
        {"type": "text", "text": "Hi", **cached},
    ]
    extra = {
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
        "output_config": {"effort": "high"},
    }
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello", **cached}]}]
    assert send(llama, system=system, messages=messages, **extra).content == send(llama, system="Hi").content


def test_a_thread_is_not_held_so_its_client_sends_the_history_again(llama):
    thread = llama.anthropic.beta.messages.thread(
        model="m", max_tokens=8, system="Hi", extra_body={"temperature": 0}
    )
    first = thread.send(*HELLO)
    history = [*HELLO, {"role": "assistant", "content": first.content[0].text}, *HELLO]
    expected = llama.chat([{"role": "system", "content": "Hi"}, *history], max_tokens=8, temperature=0)
    assert thread.send(*HELLO).content[0].text == expected.choices[0].message.content


def test_errors_and_models_have_its_shapes(llama):
    def refusal(**fields):
        with pytest.raises(anthropic.BadRequestError) as caught:
            llama.anthropic.messages.create(**{"model": "m", "messages": HELLO, "max_tokens": 1, **fields})
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
        assert caught.value.request_id
        return caught.value.body["error"]["message"]

    assert refusal(system="a" * 3000).startswith("prompt is too long")
    assert "`messages[0].content[0].type`" in refusal(
        messages=[{"role": "user", "content": [{"type": "image"}]}]
    )
    assert "`tools[0].type`" in refusal(tools=[{"type": "web_search_20250305", "name": "web_search"}])
    assert [model.display_name for model in llama.anthropic.models.list()] == ["llama"]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        llama.anthropic.models.retrieve("other")
