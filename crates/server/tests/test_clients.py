"""The official packages, against each other."""

import json
from itertools import pairwise

import pytest
from clients import LOOPS
from harness import CHAT, HELLO, MESSAGES, RESPONSES
from scripted import ANSWER, CALLS, QUESTION, RESULTS

LETTERS = {str(byte): 50 for byte in b"abcdefghijklmnopqrstuvwxyz"}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_with_two_tools(agent, loop, stream):
    calls = []

    def weather(city: str) -> str:
        """Today's weather."""
        calls.append(("weather", {"city": city}))
        return RESULTS["weather"]

    def bus(stop: str) -> str:
        """The next bus."""
        calls.append(("bus", {"stop": stop}))
        return RESULTS["bus"]

    before = agent.metrics()
    assert loop(agent, QUESTION, [weather, bus], stream) == ANSWER
    assert calls == CALLS
    after = agent.metrics()
    assert after["prompts_total"] - before["prompts_total"] == 3
    assert after["cache_hits_total"] - before["cache_hits_total"] >= 2


GREEDY = {"temperature": 0, "logit_bias": LETTERS}


# Each takes the messages so far, and returns the text, the prompt's tokens, and those that were cached.
def through_chat(server, messages):
    reply = server.chat(messages, max_tokens=16, **GREEDY)
    usage = reply.usage
    return reply.choices[0].message.content, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def through_responses(server, messages):
    previous = getattr(server, "previous_id", None)
    reply = server.client.responses.create(
        model="any",
        instructions=messages[0]["content"],
        input=messages[-1]["content"],
        previous_response_id=previous,
        max_output_tokens=16,
        extra_body=GREEDY,
    )
    server.previous_id = reply.id
    return reply.output_text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def through_anthropic(server, messages):
    reply = server.anthropic.messages.create(
        model="any", system=messages[0]["content"], messages=messages[1:], max_tokens=16, extra_body=GREEDY
    )
    cached = reply.usage.cache_read_input_tokens
    return reply.content[0].text, reply.usage.input_tokens + cached, cached


def through_ollama(server, messages):
    before = server.metrics()["cached_tokens_total"]
    reply = server.ollama.chat("any", messages, options={"num_predict": 16, **GREEDY})
    return reply.message.content, reply.prompt_eval_count, server.metrics()["cached_tokens_total"] - before


@pytest.mark.parametrize("model", ["rwkv7.bin", "llama"])
def test_one_conversation_in_four_dialects(serve, model):
    def converse(ask):
        server, turns = serve(model=model), []
        messages = [{"role": "system", "content": "You know finches. " * 10}]
        for question in "Name one.", "Another?", "And a third?":
            messages.append({"role": "user", "content": question})
            turns.append(ask(server, messages))
            messages.append({"role": "assistant", "content": turns[-1][0]})
        return turns

    turns = converse(through_chat)
    assert len({text for text, _, _ in turns}) == 3
    for (_, before, _), (_, _, cached) in pairwise(turns):
        # All that was read or written is kept, but for the last token, which nothing has read yet. RWKV's
        # template puts a space before an earlier answer, so there only the messages are sure to match.
        assert cached >= (before + 15 if model == "llama" else before - len("Assistant:"))
    for ask in through_responses, through_anthropic, through_ollama:
        assert converse(ask) == turns, ask.__name__


def test_no_dialect_gives_a_500_for_a_damaged_request(agent):
    shape = {"type": "object", "properties": {"a": {"type": "integer"}}}
    function = {"name": "f", "description": "d", "parameters": shape}
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]}
    bodies = {
        RESPONSES: {
            "input": [*HELLO, call, {"type": "function_call_output", "call_id": "1", "output": "a"}],
            "tools": [{"type": "function", **function}],
            "text": {"format": {"type": "json_object"}},
        },
        MESSAGES: {
            "system": [{"type": "text", "text": "a"}],
            "messages": [
                *HELLO,
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result]},
            ],
            "tools": [{"name": "f", "input_schema": shape}],
            "tool_choice": {"type": "any"},
        },
        "/api/chat": {
            "messages": [
                {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
                {"role": "tool", "tool_name": "f", "content": "a"},
            ],
            "tools": [{"function": function}],
            "format": "json",
            "think": False,
        },
        CHAT: {
            "messages": HELLO,
            "tools": [{"function": function}],
            "tool_choice": {"function": {"name": "f"}},
        },
    }

    def places(value):
        keys = range(len(value)) if isinstance(value, list) else list(value)
        for key in keys:
            yield value, key
            if isinstance(value[key], list | dict):
                yield from places(value[key])

    for path, body in bodies.items():
        limit = {"options": {"num_predict": 1}, "stream": False} if path == "/api/chat" else {"max_tokens": 1}
        body, statuses = json.loads(json.dumps(body)), set()
        assert agent.call(path, body | limit).status == 200, path
        for parent, key in places(body):
            sound = parent[key]
            for parent[key] in None, -1, "", [], {}:
                statuses.add(agent.call(path, body | limit).status)
            parent[key] = sound
        assert statuses == {200, 400}, path
