"""Defaults, variables, loading and the log."""

import json
import re
import socket
from datetime import datetime

from harness import CHAT, HELLO, MESSAGES, PATIENCE, error_of, redpoll, wait_until

SYSTEM = {"role": "system", "content": "Be brief."}


def test_a_request_goes_over_the_defaults(serve, rwkv):
    server = serve("--system=Be brief.", "--temperature=2", "--top-p=1", "--max-tokens=20", "--thinking=on")
    defaults = {"temperature": 2, "top_p": 1, "max_tokens": 20, "extra": {"thinking": True}}
    assert server.chat(max_tokens=None).choices == rwkv.chat([SYSTEM, *HELLO], **defaults).choices
    own = {
        "messages": [SYSTEM | {"content": "Rhyme."}, *HELLO],
        "temperature": 0,
        "extra": {"thinking": False},
    }
    assert server.chat(**own).choices == rwkv.chat(**own).choices
    assert server.complete().choices == rwkv.complete(temperature=2, top_p=1).choices
    assert server.ollama.chat("any", HELLO).eval_count == 20


def test_role_names_and_context(serve):
    server = serve("--user-name=Alice", "--assistant-name=Bob", "--context=100")
    expected = server.complete("Alice: Hello\n\nBob:", max_tokens=1, logprobs=0, temperature=0).choices[0]
    choice = server.chat(max_tokens=1, logprobs=True, temperature=0).choices[0]
    assert [choice.logprobs.content[0].logprob] == expected.logprobs.token_logprobs
    response = server.call(CHAT, {"messages": [{"role": "user", "content": "a" * 100}]})
    assert error_of(response, 400)["code"] == "context_length_exceeded"


def test_each_flag_has_a_variable(serve, models):
    text = redpoll("serve", "--help", env={"REDPOLL_API_KEY": "sesame"}).stdout
    flags = set(re.findall(r"^ +(?:-\w, )?--([a-z-]+)", text, re.MULTILINE)) - {"help", "gpu"}
    assert len(flags) > 30 and "sesame" not in text
    assert [flag for flag in flags if f"REDPOLL_{flag.upper().replace('-', '_')}" not in text] == []

    env = {"REDPOLL_MODEL": str(models / "llama"), "REDPOLL_NAME": "finch", "REDPOLL_MAX_TOKENS": "3"}
    env |= {"REDPOLL_QUIET": "1", "REDPOLL_ALLOW_HOST": "a.example,b.example", "REDPOLL_PORT": "1"}
    server = serve(model=None, env=env)
    reply = server.call(CHAT, {"messages": HELLO, "ignore_eos": True}, headers={"Host": "b.example"}).json
    assert (reply["model"], reply["usage"]["completion_tokens"], server.log()) == ("finch", 3, "")


def test_the_port_answers_while_the_model_loads(serve, tmp_path):
    # A hub that never answers keeps it loading.
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        server = serve("birds/slow", model=None, env=env | {"HF_HUB_OFFLINE": "0"}, waits=False)
        for response in (
            server.call("/health"),
            server.call(CHAT, {"messages": HELLO}),
            server.call("/v1/models"),
        ):
            assert error_of(response, 503)["code"] == "loading" and response.headers["Retry-After"]
        assert server.call(MESSAGES, {}).json["error"]["type"] == "overloaded_error"
        assert server.call("/").status == 200
        server.process.terminate()
        server.process.wait(PATIENCE)


def test_the_log_as_json(serve):
    server = serve("--log-format=json")
    answered = server.call(CHAT, {"messages": HELLO, "max_tokens": 2, "ignore_eos": True})
    refused = server.call(CHAT, {"messages": HELLO, "top_p": 7})
    wait_until(lambda: "refused" in server.log())
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert all(datetime.strptime(line["timestamp"], "%Y-%m-%dT%H:%M:%S.%f%z") for line in lines)
    by_id = {line.get("request"): line for line in lines}
    first, second = (by_id[response.headers["X-Request-Id"]] for response in (answered, refused))
    assert {"route": CHAT, "reason": "length", "generated_tokens": 2}.items() <= first.items()
    assert {"status": 400, "code": "invalid_value", "cause": "the field `top_p`"}.items() <= second.items()
