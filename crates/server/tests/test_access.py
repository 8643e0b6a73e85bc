"""Who may call, how much they may send, and what the server gives away."""

import json

import anthropic
import ollama
import openai
import pytest
from harness import CHAT, COMPLETIONS, HELLO, MESSAGES, PATIENCE, RESPONSES, error_of, finish, redpoll

BODY = {"prompt": "a", "max_tokens": 1}
SITE = "https://site.example"


def test_it_listens_on_loopback_unless_told_otherwise(rwkv):
    assert rwkv.greeting == f"Listening on http://127.0.0.1:{rwkv.port}"
    assert "WARN" not in rwkv.log()


def test_it_warns_when_exposed_without_a_key(serve):
    assert "--api-key" in serve("--host=0.0.0.0").log()
    assert "WARN" not in serve("--host=0.0.0.0", "--api-key=k").log()


@pytest.mark.parametrize(("flags", "env"), [(["--api-key=sesame"], {}), ([], {"REDPOLL_API_KEY": "sesame"})])
def test_the_key(serve, flags, env):
    server = serve(*flags, env=env)
    with pytest.raises(openai.AuthenticationError):
        server.chat()
    for path in CHAT, COMPLETIONS, "/v1/embeddings", "/v1/models", "/v1/models/a", "/metrics":
        response = server.call(path, None if "/m" in path else BODY)
        error_of(response, 401)
        assert response.headers["WWW-Authenticate"] == "Bearer"
    for wrong in "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame":
        error_of(server.call(COMPLETIONS, BODY, headers={"Authorization": wrong}), 401)
    assert server.call("/health").status == server.call("/").status == 200
    server.client.api_key = "sesame"
    assert server.chat().choices
    # With a key, a proxy may pass on any host name.
    headers = {"Authorization": "bearer sesame", "Host": "llm.example"}
    assert server.call(COMPLETIONS, BODY, headers=headers).status == 200


POSTS = [
    RESPONSES,
    f"{RESPONSES}/input_tokens",
    MESSAGES,
    f"{MESSAGES}/count_tokens",
    "/tokenize",
    "/detokenize",
]
POSTS += [f"/api/{name}" for name in ("chat", "generate", "embed", "embeddings", "show")]
GETS = [f"{RESPONSES}/resp_1", "/api/tags", "/api/ps", "/api/version"]


def test_every_dialect_has_the_same_guards(serve):
    server = serve("--api-key=sesame", "--max-body=1")
    key = {"X-Api-Key": "sesame"}
    for path in POSTS + GETS:
        body = BODY if path in POSTS else None
        assert server.call(path, body).status == 401, path
        assert server.call(path, body, headers={"X-Api-Key": "sesam"}).status == 401, path
        assert server.call(path, body, headers=key | {"Origin": SITE}).status == 403, path
        assert server.call(path, body, headers=key).status in (200, 400, 404), path
    for path in POSTS:
        assert server.call(path, b" " * (2**20 + 1), headers=key).status == 413, path

    with pytest.raises(anthropic.AuthenticationError) as caught:
        server.anthropic.messages.create(model="m", messages=HELLO, max_tokens=1)
    assert caught.value.body["error"]["type"] == "authentication_error"
    server.anthropic.api_key = "sesame"
    assert server.anthropic.messages.create(model="m", messages=HELLO, max_tokens=1).usage.output_tokens == 1
    with pytest.raises(ollama.ResponseError, match=r"^the API key is missing.*401"):
        server.ollama.list()


@pytest.mark.parametrize("origin", [SITE, "null", "http://127.0.0.1:1", "http://localhost"])
def test_other_origins_are_refused(rwkv, origin):
    simple = {"Origin": origin, "Content-Type": "text/plain"}
    preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for response in [
        rwkv.call(COMPLETIONS, BODY, headers=simple),
        rwkv.call(COMPLETIONS, method="OPTIONS", headers=preflight),
    ]:
        assert error_of(response, 403)["code"] == "origin_not_allowed"
        assert "Access-Control-Allow-Origin" not in response.headers


def test_its_own_origin_is_let_in(rwkv):
    behind_a_proxy = {"Origin": SITE, "Sec-Fetch-Site": "same-origin"}
    for headers in {"Origin": rwkv.url}, behind_a_proxy:
        assert rwkv.call(COMPLETIONS, BODY, headers=headers).status == 200


@pytest.mark.parametrize("allowed", [SITE, "*"])
def test_an_allowed_origin(serve, allowed):
    server = serve(f"--allow-origin={allowed}", "--api-key=k")
    asked = {"Origin": SITE, "Access-Control-Request-Headers": "authorization"}
    preflight = server.call(CHAT, method="OPTIONS", headers=asked)
    assert preflight.status == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    # A page must be able to read errors too.
    refusal = server.call(CHAT, {}, headers={"Origin": SITE})
    assert refusal.status == 401
    for response in preflight, refusal:
        assert response.headers["Access-Control-Allow-Origin"] == SITE
    lookalike = server.call("/health", headers={"Origin": SITE + ".example"})
    assert lookalike.status == (200 if allowed == "*" else 403)


def test_a_rebound_name_is_refused(serve):
    server = serve("--allow-host=llm.example")
    for host in "site.example", "localhost.site.example:80", "127.0.0.1.site.example":
        headers = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
        response = server.call(COMPLETIONS, BODY, headers=headers)
        assert error_of(response, 403)["code"] == "host_not_allowed"
    for host in "LocalHost:1", "[::1]:8000", "127.0.0.1", "llm.example:443":
        assert server.call(COMPLETIONS, BODY, headers={"Host": host}).status == 200


def test_no_request_reaches_a_file_or_learns_a_path(rwkv, models, tuned_state):
    for path in "/../Cargo.toml", "/%2e%2e/Cargo.toml", "/page/chat.js", f"/v1/models/{rwkv.model}":
        error_of(rwkv.call(path), 404)
    error_of(rwkv.call(COMPLETIONS, BODY | {"state": str(tuned_state)}), 400)
    expected = rwkv.chat(logprobs=True).choices
    for path in models / "llama", tuned_state:
        assert rwkv.chat(model=str(path), logprobs=True).choices == expected
    for path in "/v1/models", "/metrics", "/health":
        assert str(models).encode() not in rwkv.call(path).data


def test_prompts_stay_out_of_the_log(serve):
    server = serve("--api-key=secret")
    server.client.api_key, key = "secret", {"Authorization": "Bearer secret"}
    server.chat([{"role": "user", "content": "secret"}], user="secret", model="secret")
    server.complete("secret", logit_bias={ord("Z"): 100}, echo=True)
    server.client.embeddings.create(model="secret", input="secret")
    for body in {"messages": [{"role": "secret"}]}, {"messages": HELLO, "secret": 1}, b'{"secret':
        error_of(server.call(CHAT, body, headers=key), 400)
    error_of(server.call("/secret?secret"), 404)
    server.process.terminate()
    server.process.wait(PATIENCE)
    log = server.log()
    assert "secret" not in log and "ZZ" not in log
    assert log.count("generated_tokens=") == 2 and log.count("status=400") == 3


def test_the_size_of_a_body(serve):
    server = serve("--max-body=1")
    exact = json.dumps(BODY).encode().ljust(1 << 20)
    assert server.call(COMPLETIONS, exact).status == 200
    # The client gets its answer even though it writes everything first.
    for body in exact + b" ", exact * 20:
        assert error_of(server.call(COMPLETIONS, body), 413)["code"] == "body_too_large"
    chunked = server.connect()
    chunked.request("POST", COMPLETIONS, iter([exact, b" "]))
    assert chunked.getresponse().status == 413
    chunked.close()
    # A declared size is refused before any of the body is sent.
    sock = server.socket()
    sock.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {10**15}\r\n\r\n".encode())
    assert finish(sock)[0] == 413


def test_slow_clients_time_out(serve):
    server = serve("--client-timeout=1")
    with server.socket() as silent, server.socket() as headless:
        headless.sendall(b"GET /health HTTP/1.1\r\nHost: loc")
        bodiless = server.socket()
        bodiless.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: 9\r\n\r\n{{".encode())
        assert server.chat().choices
        status, body = finish(bodiless)
        assert (status, json.loads(body)["error"]["code"]) == (408, "body_timeout")
        assert silent.recv(1) == headless.recv(1) == b""


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--api-key=", "API key"),
        ("--allow-origin=site.example", "not an origin"),
        ("--allow-origin=https://site.example/", "not an origin"),
        ("--allow-host=site.example:80", "not a host name"),
        ("--parallel=0", "from 1 to 1024"),
        ("--client-timeout=0", "timeout"),
        ("--host=somewhere", "IP address"),
        ("--named-state=poet", "a name and a file"),
        ("--named-state=poet=absent.pth", "absent.pth"),
    ],
)
def test_bad_flags(models, flag, message):
    result = redpoll("serve", models / "rwkv7.bin", "--port=0", flag)
    assert result.returncode in (1, 2) and message in result.stderr


def test_a_port_that_is_taken(rwkv):
    result = redpoll("serve", rwkv.model, "--port", rwkv.port)
    assert result.returncode == 1
    assert f"cannot listen on 127.0.0.1:{rwkv.port}" in result.stderr
