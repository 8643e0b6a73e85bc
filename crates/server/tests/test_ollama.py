"""Ollama's API."""

import json
from contextlib import closing
from http.client import HTTPConnection

import ollama
import pytest
from harness import HELLO

LETTERS = {str(byte): 50 for byte in b"abcdefghijklmnopqrstuvwxyz"}
OPTIONS = {"num_predict": 12, "seed": 1, "logit_bias": LETTERS}


def test_generate_applies_the_template_unless_it_is_raw(either):
    def generate(**fields):
        whole = either.ollama.generate("any", "Hello", options=OPTIONS, **fields)
        parts = list(either.ollama.generate("any", "Hello", options=OPTIONS, stream=True, **fields))
        assert "".join(part.response for part in parts) == whole.response
        assert [part.done for part in parts] == [False] * 12 + [True]
        assert (
            (whole.done_reason, whole.eval_count)
            == (parts[-1].done_reason, parts[-1].eval_count)
            == ("length", 12)
        )
        return whole.response

    system = {"role": "system", "content": "Be brief."}
    assert (
        generate(system="Be brief.")
        == either.chat([system, *HELLO], logit_bias=LETTERS).choices[0].message.content
    )
    assert generate(raw=True) == either.complete(logit_bias=LETTERS).choices[0].text


def test_it_streams_unless_told_not_to(rwkv):
    response = rwkv.call("/api/chat", {"messages": HELLO, "options": OPTIONS})
    assert response.headers["Content-Type"] == "application/x-ndjson"
    assert len([json.loads(line) for line in response.data.splitlines()]) == 13


def test_thinking_log_probabilities_and_formats(rwkv):
    expected = rwkv.chat(logit_bias=LETTERS, logprobs=True, top_logprobs=2, extra={"thinking": True}).choices[
        0
    ]
    reply = rwkv.ollama.chat("any", HELLO, options=OPTIONS, think=True, logprobs=True, top_logprobs=2)
    assert reply.message.thinking == expected.message.reasoning_content
    for got, wanted in zip(reply.logprobs, expected.logprobs.content, strict=True):
        assert (got.token, got.logprob, len(got.top_logprobs)) == (wanted.token, wanted.logprob, 2)
    assert rwkv.ollama.chat("any", HELLO, format={"enum": ["finch"]}).message.content == '"finch"'


def test_options_about_loading_change_nothing(rwkv):
    usual = {"num_ctx": 8192, "num_gpu": 1, "mirostat": 0, "mirostat_tau": 5.0, "tfs_z": 1.0, "stop": None}
    reply = rwkv.ollama.chat("any", HELLO, options=OPTIONS | usual, keep_alive="5m", format="")
    assert reply.message == rwkv.ollama.chat("any", HELLO, options=OPTIONS).message


def test_a_result_answers_the_call_that_it_names(serve, tmp_path):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>"
    )
    template += "{% endfor %}{% if m.role == 'tool' %}{% for c in messages[0].tool_calls or [] %}"
    template += (
        "{% if c.id == m.tool_call_id and m.content == 'for ' ~ c.function.name %}{{ '!' * 500 }}{% endif %}"
    )
    template += "{% endfor %}{% endif %}{{ m.content or '' }}<|im_end|>{% endfor %}{{ tools | tojson }}"
    (tmp_path / "pairs.jinja").write_text(template)
    server = serve("--chat-template", tmp_path / "pairs.jinja", model="llama")
    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_name": name, "content": f"for {name}"} for name in "ba"]
    reply = server.ollama.chat("any", [{"role": "assistant", "tool_calls": calls}, *results], options=OPTIONS)
    assert reply.prompt_eval_count > 1000


def test_embeddings(llama):
    expected = llama.client.embeddings.create(model="m", input=["a", "bc"], encoding_format="float")
    reply = llama.ollama.embed("any", ["a", "bc"])
    assert reply.embeddings == [item.embedding for item in expected.data]
    assert reply.prompt_eval_count == expected.usage.prompt_tokens
    assert llama.ollama.embeddings("any", "a").embedding == reply.embeddings[0]


def test_models(llama):
    (listed,) = llama.ollama.list().models
    assert (listed.model, listed.details.family, listed.details.quantization_level) == (
        "llama",
        "llama",
        "F32",
    )
    assert [(model.name, model.context_length) for model in llama.ollama.ps().models] == [("llama", 2048)]
    shown = llama.ollama.show("llama:latest")
    assert shown.modelinfo["llama.context_length"] == 2048 and "tools" in shown.capabilities
    assert llama.ollama.generate("llama").done_reason == llama.ollama.chat("llama").done_reason == "load"
    assert llama.call("/api/version").json["version"]


@pytest.mark.parametrize("path", ["/api/pull", "/api/nowhere", "/api/tags"])
def test_a_refusal_before_the_body_says_that_the_connection_ends(llama, path):
    with closing(HTTPConnection("127.0.0.1", llama.port, timeout=30)) as connection:
        connection.request("POST", path, headers={"Content-Length": "2"})
        response = connection.getresponse()
        assert response.status in (403, 404, 405) and response.getheader("Connection") == "close"


def test_refusals(llama):
    client = llama.ollama
    for change in client.pull, client.push, client.delete, client.create:
        with pytest.raises(ollama.ResponseError, match=r"^no request can.*403"):
            change("llama")
    for field, value in {
        "suffix": "end",
        "template": "{{ .Prompt }}",
        "context": [1],
        "images": [b"a"],
    }.items():
        with pytest.raises(ollama.ResponseError, match=f"^`{field}`.*400"):
            client.generate("llama", "Hello", **{field: value})
    for name, value in {"mirostat": 2, "temperature": -1, "num_predict": "many", "unheard_of": 1}.items():
        with pytest.raises(ollama.ResponseError, match=f"^`{name}`.*400"):
            client.chat("llama", HELLO, options={name: value})
