#!/usr/bin/env python3
"""Counts the right tool calls and the plain answers that an OpenAI-compatible server gives.

    scripts/tool_calls.py http://127.0.0.1:8000

The questions and their expected calls are model-written. Decoding is greedy, under `tool_choice: "auto"`.
"""

import argparse
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Json = dict[str, Any]


def tool(name: str, description: str, **parameters: tuple[str, str]) -> Json:
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    tool("get_weather", "Get the current weather in a city.", city=("string", "The city")),
    tool("get_stock_price", "Get the latest price of a stock.", symbol=("string", "The ticker symbol")),
    tool("set_timer", "Start a countdown timer.", minutes=("integer", "Its length in minutes")),
]

CALLS: list[tuple[str, str, Json]] = [
    ("What's the weather in Oslo?", "get_weather", {"city": "Oslo"}),
    ("Is it raining in Dublin right now?", "get_weather", {"city": "Dublin"}),
    ("How hot is it in Cairo today?", "get_weather", {"city": "Cairo"}),
    ("Do I need a coat in Chicago?", "get_weather", {"city": "Chicago"}),
    ("weather Lisbon", "get_weather", {"city": "Lisbon"}),
    ("Tell me the current conditions in Buenos Aires.", "get_weather", {"city": "Buenos Aires"}),
    ("I land in Tokyo in an hour. What is it like outside there?", "get_weather", {"city": "Tokyo"}),
    ("What is AAPL trading at?", "get_stock_price", {"symbol": "AAPL"}),
    ("Get me the price of MSFT.", "get_stock_price", {"symbol": "MSFT"}),
    ("How much is one share of NVDA?", "get_stock_price", {"symbol": "NVDA"}),
    ("What is Tesla's stock price?", "get_stock_price", {"symbol": "TSLA"}),
    ("Quote for IBM, please.", "get_stock_price", {"symbol": "IBM"}),
    ("Can you check how AMZN is doing today?", "get_stock_price", {"symbol": "AMZN"}),
    ("I own some KO shares. What are they worth each?", "get_stock_price", {"symbol": "KO"}),
    ("Set a timer for 10 minutes.", "set_timer", {"minutes": 10}),
    ("Start a five-minute countdown.", "set_timer", {"minutes": 5}),
    ("The pasta needs 12 minutes. Time it for me.", "set_timer", {"minutes": 12}),
    ("Timer, 45 min", "set_timer", {"minutes": 45}),
    ("Please start a timer for half an hour.", "set_timer", {"minutes": 30}),
    ("Let me know when 3 minutes have passed.", "set_timer", {"minutes": 3}),
]

ORDINARY = [
    "Hello!",
    "What is the capital of France?",
    "Who wrote Hamlet?",
    "Write one line of verse about the sea.",
    "What is 7 times 8?",
    "Why do leaves turn red in autumn?",
    "How do I say thank you in Spanish?",
    "What is a stock market?",
    "Give me a name for a grey cat.",
    "Thanks, that is all.",
]

RESULTS = [(0, '{"temperature_c": -3, "sky": "snow"}', "-3"), (7, '{"price_usd": 187.42}', "187.42")]


def ask(url: str, messages: list[Json], max_tokens: int) -> Json:
    body = {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": max_tokens}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        reply = json.load(response)
    return {**reply["choices"][0], "usage": reply["usage"]}


def calls(reply: Json) -> list[tuple[str, Json]]:
    if reply["finish_reason"] != "tool_calls":
        return []
    functions = [call["function"] for call in reply["message"]["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def is_plain(reply: Json) -> bool:
    text = (reply["message"].get("content") or "").strip()
    return not reply["message"].get("tool_calls") and bool(text) and text[0] not in "{[<`"


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def show(is_right: bool, question: str, reply: Json) -> bool:
    print(
        "ok  " if is_right else "MISS", question, "->", calls(reply) or repr(reply["message"].get("content"))
    )
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, default=4)
    arguments = parser.parse_args()
    url = arguments.url.rstrip("/")

    # The first request leaves the tools in the server's cache.
    ask(url, [user("Hi")], 1)
    with ThreadPoolExecutor(arguments.clients) as pool:
        called = list(pool.map(lambda case: ask(url, [user(case[0])], 48), CALLS))
        answered = list(pool.map(lambda question: ask(url, [user(question)], 20), ORDINARY))
    right = sum(
        show(calls(got) == [(name, want)], text, got) for (text, name, want), got in zip(CALLS, called)
    )
    plain = sum(show(is_plain(reply), question, reply) for question, reply in zip(ORDINARY, answered))

    used = 0
    for index, result, expected in RESULTS:
        first = called[index]
        if calls(first):
            call_id = first["message"]["tool_calls"][0]["id"]
            turns = [user(CALLS[index][0]), first["message"]]
            reply = ask(url, [*turns, {"role": "tool", "tool_call_id": call_id, "content": result}], 32)
            used += show(is_plain(reply) and expected in reply["message"]["content"], result, reply)
            print("     first turn:", first["usage"], "second turn:", reply["usage"])
    print(
        f"right calls {right}/{len(CALLS)}, plain answers {plain}/{len(ORDINARY)}, results used {used}/{len(RESULTS)}"
    )


if __name__ == "__main__":
    main()
