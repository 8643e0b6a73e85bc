"""One table of requests gives the same tokens and the same errors through every front end."""

import json
from pathlib import Path

import pytest

import front_ends

TABLE = json.loads(Path(__file__).with_name("front_ends.json").read_text(encoding="utf-8"))


def request_of(row):
    options = TABLE["defaults"] | row.get("options", {})
    if "prompt" in row:
        return {"prompt": row["prompt"] * row.get("repeat", 1), "options": options}
    messages = [{"role": role, "content": row[role]} for role in ("system", "user") if role in row]
    return {"messages": messages, "options": options}


def comparable(result):
    """What must agree. The OpenAI API has no token ids, so the server's result has only their number."""
    common = {
        "text": result["text"] or "",
        "reasoning": result.get("reasoning") or "",
        "tool_calls": [(call["name"], call["arguments"]) for call in result.get("tool_calls") or []],
        "finish_reason": result["finish_reason"],
        "prompt_tokens": result["prompt_tokens"],
    }
    if "tokens" not in result:
        return common | {"token_count": result["token_count"]}
    logprobs = [(entry["token"], entry["text"], entry["logprob"]) for entry in result["logprobs"]]
    return common | {"token_count": len(result["tokens"]), "tokens": result["tokens"], "logprobs": logprobs}


class Case:
    """The rows for one model, and what Python makes of them."""

    def __init__(self, models, load):
        self.rows = [row for row in TABLE["requests"] if row["load"] == load]
        self.model = models / TABLE["loads"][load]["model"]
        self.load = TABLE["loads"][load]["options"] | {"threads": 1}
        self.expected = self.run(front_ends.python)

    def run(self, front_end):
        return front_end(self.model, self.load, [request_of(row) for row in self.rows])


@pytest.fixture(scope="module", params=TABLE["loads"])
def case(request, models):
    return Case(models, request.param)


def test_each_row_does_what_the_table_says(case):
    for row, result in zip(case.rows, case.expected, strict=True):
        if "error" in row:
            assert row["error"] in result["error"], row["name"]
        else:
            assert result.get("finish_reason") == row.get("finish_reason", "length"), (row["name"], result)
            assert bool(result["tool_calls"]) == (result["finish_reason"] == "tool_calls")


@pytest.mark.parametrize("name", ["command_line", "batch_file", "server", "c", "go"])
def test_a_front_end_agrees_with_python(case, name):
    results = case.run(getattr(front_ends, name))
    for row, result, expected in zip(case.rows, results, case.expected, strict=True):
        if "error" in row:
            assert expected["error"] in result.get("error", ""), row["name"]
        else:
            assert "error" not in result, (row["name"], result)
            found = comparable(result)
            assert found == {key: comparable(expected)[key] for key in found}, row["name"]


def test_a_negative_prompt_keeps_the_system_message(rwkv):
    system = {"role": "system", "content": "Be brief."}
    user = {"role": "user", "content": "Down"}

    def guided(negative):
        question = [system, {"role": "user", "content": "Up"}]
        return rwkv.chat(question, cfg_scale=2, negative_prompt=negative, **TABLE["defaults"])

    assert guided("Down") == guided([system, user]) != guided([user])
