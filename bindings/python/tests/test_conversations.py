import json

import pytest

import redpoll

OPTIONS = {"max_tokens": 12, "seed": 1}


def test_a_conversation_replies_as_its_messages_would(model):
    chat = model.conversation(
        "Be brief.", examples=[{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    )
    for text in ("Name a bird.", "And another?"):
        messages = [*chat.messages, {"role": "user", "content": text}]
        reply = chat.say(text, **OPTIONS)
        assert reply == model.chat(messages, **OPTIONS)
        assert chat.messages == [*messages, {"role": "assistant", "content": reply.text}]
    assert chat.undo() == "And another?"
    assert chat.say("And another?", **OPTIONS) == reply
    chat.reset()
    assert [message["content"] for message in chat.messages] == ["Be brief.", "1", "2"]
    assert chat.undo() is None


@pytest.mark.parametrize("name", ["rwkv7.bin", "llama"])
def test_forks_and_files_keep_the_state(models, name, tmp_path):
    model = redpoll.Model(models / name, cache_bytes=0)
    chat = model.conversation()
    first = chat.say("Name a bird, please.", **OPTIONS)
    chat.save(tmp_path / "chat")
    fork, loaded = chat.fork(), redpoll.Model(models / name).load_conversation(tmp_path / "chat")
    fork.fork().say("Something else", **OPTIONS)
    replies = [each.say("And another?", **OPTIONS) for each in (chat, fork, loaded)]
    assert replies[0] == replies[1] == replies[2]
    assert all(reply.cached_tokens > first.prompt_tokens // 2 for reply in replies)
    assert chat.messages == fork.messages == loaded.messages

    with pytest.raises(redpoll.Error, match="chat"):
        redpoll.Model(models / "rwkv6.bin").load_conversation(tmp_path / "chat")


def test_a_streamed_turn_is_added_when_it_ends(rwkv):
    chat, endless = rwkv.conversation(), {"stream": True, "max_tokens": 10**6, "logit_bias": {120: 1000}}
    text = "".join(chat.say("One", stream=True, **OPTIONS))
    assert chat.messages[-1] == {"role": "assistant", "content": text}

    next(chat.say("Dropped", **endless))
    with pytest.raises(ZeroDivisionError), chat.say("Failed", **endless):
        raise ZeroDivisionError
    with pytest.raises(redpoll.InvalidArgumentError):
        chat.say("Refused", top_p=2)
    assert len(chat.messages) == 2

    with chat.say("Closed", **endless) as stream:
        next(stream)
    assert chat.messages[-1]["content"] == stream.result().text != ""


def test_a_late_stream_overwrites_no_turn(rwkv):
    chat = rwkv.conversation()
    late = chat.say("Late", stream=True, **OPTIONS)
    chat.extend([{"role": "user", "content": "Early"}])
    with pytest.raises(redpoll.Error, match="changed"):
        list(late)
    assert chat.messages == [{"role": "user", "content": "Early"}]
    assert late.result() == rwkv.chat("Late", **OPTIONS)


def test_a_conversation_starts_after_a_state(rwkv):
    state = rwkv.new_state()
    state.eval(rwkv.tokenize("Some notes. "))
    options = {"max_tokens": 1, "temperature": 0, "logprobs": 0}
    reply = rwkv.conversation(after=state).say("Hi", **options)
    assert reply.logprobs == rwkv.generate("Some notes. User: Hi\n\nAssistant:", **options).logprobs


def test_old_turns_make_room(llama):
    chat = llama.conversation("Stay.")
    for _ in range(3):
        chat.say("x" * 900, max_tokens=2)
    assert chat.dropped_turns > 0 and chat.messages[0]["content"] == "Stay."


def test_a_tool_is_called_and_answered(rwkv):
    fields = {"type": "object", "properties": {"bird": {"enum": ["wren"]}}, "required": ["bird"]}
    tools = [
        {"name": "weigh", "description": "In grams", "parameters": fields | {"additionalProperties": False}}
    ]
    chat = rwkv.conversation()
    reply = chat.say(
        "How heavy?", tools=tools, tool_choice={"name": "weigh"}, parallel_tool_calls=False, seed=1
    )
    [call] = reply.tool_calls
    assert (reply.finish_reason, call.name, json.loads(call.arguments)) == (
        "tool_calls",
        "weigh",
        {"bird": "wren"},
    )

    chat.extend([{"role": "tool", "tool_call_id": call.id, "content": "9"}])
    messages = chat.messages
    assert messages[1]["tool_calls"] == [vars(call)]
    assert chat.say(tools=tools, **OPTIONS) == rwkv.chat(messages, tools=tools, **OPTIONS)
