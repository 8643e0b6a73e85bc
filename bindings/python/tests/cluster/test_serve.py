import json
import os
import re
import signal
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from ray import serve

import redpoll.ray
from redpoll.ray._serve import conversation_key

URL = "http://127.0.0.1:8000/birds"
OPTIONS = {"max_tokens": 8, "temperature": 1, "seed": 3}
# Two million tokens, which take far longer than any wait here.
ENDLESS = {"model": "rwkv7.bin", "prompt": "a", "max_tokens": 131_072, "n": 16, "logit_bias": {"120": 100}}


@pytest.fixture(scope="module")
def client(models):
    app = redpoll.ray.openai_app(
        models / "rwkv7.bin", api_key="secret", ray_options={"max_replicas_per_node": 1}
    )
    serve.run(app, name="birds", route_prefix="/birds")
    yield openai.OpenAI(base_url=f"{URL}/v1", api_key="secret", max_retries=0, timeout=60)
    serve.delete("birds")


def fetch(path, body=None, **headers):
    headers = {"Authorization": "Bearer secret", "Content-Type": "application/json", **headers}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(URL + path, body, headers), timeout=60
        ) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def running(session):
    """The requests that a session's replica is generating."""
    _, metrics = fetch("/metrics", **{"x-session-id": session})
    return float(re.search(r"^redpoll_\w*running\w* (\S+)", metrics, re.MULTILINE)[1])


def test_replies_equal_those_of_one_process(client, rwkv, actors):
    assert len({replica["Address"]["NodeID"] for replica in actors("birds:Replica")}) == 2
    assert [model.id for model in client.models.list()] == ["rwkv7.bin"]
    request = {"model": "rwkv7.bin", "messages": [{"role": "user", "content": "Grüße"}], **OPTIONS}
    expected = rwkv.chat("Grüße", **OPTIONS).text
    assert client.chat.completions.create(**request).choices[0].message.content == expected
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    completion = client.completions.create(model="rwkv7.bin", prompt="Once", **OPTIONS)
    assert completion.choices[0].text == rwkv.generate("Once", **OPTIONS).text
    vector = client.embeddings.create(model="rwkv7.bin", input="a finch").data[0].embedding
    assert np.array_equal(np.float32(vector), rwkv.embed("a finch"))


def test_a_conversation_stays_with_its_state(client):
    def converse(number):
        messages, replicas, read = [{"role": "system", "content": "Be brief."}], set(), 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"{number}: question {turn}, at some length. " * 3})
            response = client.chat.completions.with_raw_response.create(
                model="rwkv7.bin", messages=messages, **OPTIONS
            )
            reply = response.parse()
            # All of the last prompt is cached, but for the opening of its reply.
            assert reply.usage.prompt_tokens_details.cached_tokens >= read - len("\n\nAssistant:")
            read = reply.usage.prompt_tokens
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            replicas.add(response.headers["x-redpoll-replica"])
        [replica] = replicas
        return replica

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(converse, range(24)))) == 2


def test_leaving_cancels_a_request(client):
    session = {"extra_headers": {"x-session-id": "leaver"}}
    with client.completions.create(**ENDLESS, stream=True, **session) as stream:
        assert next(stream).choices[0].text.startswith("x")
        assert running("leaver") > 0
    wait_until(lambda: running("leaver") == 0)

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.completions.create, **ENDLESS, timeout=2, **session)
        wait_until(lambda: running("leaver") > 0)
        assert isinstance(waiting.exception(), openai.APITimeoutError)
    wait_until(lambda: running("leaver") == 0)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v1/models", None, {"Authorization": "Bearer wrong"}, 401),
        ("/v1/models", None, {"Origin": "https://example.com"}, 403),
        ("/v1/nothing?a=%20", None, {}, 404),
        ("/v1/completions", b"{", {}, 400),
        ("/v1/chat/completions", b'{"messages": [1]}', {}, 400),
        pytest.param("/v1/completions", b" " * (5 << 20), {}, 413, id="too-large"),
    ],
)
def test_the_servers_refusals_come_through(client, path, body, headers, status):
    answer = fetch(path, body, **headers)
    assert answer[0] == status and json.loads(answer[1])["error"]["message"]


def test_a_conversation_outlives_its_replica(client, rwkv, actors):
    request = {"model": "rwkv7.bin", "messages": [{"role": "user", "content": "Hi"}], **OPTIONS}
    home = client.chat.completions.with_raw_response.create(**request).headers["x-redpoll-replica"]
    [victim] = [replica for replica in actors("birds:Replica") if replica["Name"].endswith(home)]
    os.kill(victim["Pid"], signal.SIGKILL)
    response = client.with_options(max_retries=2).chat.completions.with_raw_response.create(**request)
    assert response.headers["x-redpoll-replica"] != home
    assert response.parse().choices[0].message.content == rwkv.chat("Hi", **OPTIONS).text


def test_what_names_a_conversation():
    def key(**request):
        return conversation_key(json.dumps(request).encode())

    system, user = {"role": "system", "content": "s"}, {"role": "user", "content": "u"}
    assert key(messages=[system, user]) == key(messages=[system, user, user], seed=1) != key(messages=[user])
    assert key(prompt="a" * 300) == key(prompt="a" * 300 + "b") != key(prompt="b" * 300)
    assert (
        key(prompt="a", prompt_cache_key="k") == key(messages=[user], prompt_cache_key="k") != key(prompt="a")
    )
    for body in (
        b"",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        b'{"input": "a"}',
        b'{"messages": []}',
        b'{"prompt": 1}',
    ):
        assert conversation_key(body) is None
