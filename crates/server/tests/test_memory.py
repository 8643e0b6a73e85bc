"""What clients can make the server hold. It counts that, refuses what is past the budget, and goes on."""

import select
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from harness import CHAT, COMPLETIONS, EMBEDDINGS, ENDLESS, HELLO, error_of, finish, wait_until

MIB = 1 << 20
SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture
def small(serve):
    return serve("--memory=64MiB", "--cache-size=0")


def counted(server):
    return server.metrics()["memory_bytes"]


def upload(server, size):
    """Sends all but the last byte of a body."""
    sock = server.socket()
    with suppress(ConnectionError):
        sock.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {size}\r\n\r\n".encode() + b" " * (size - 1))
    return sock


def test_a_body_counts_while_it_arrives(small):
    before = counted(small)
    with upload(small, 3 * MIB):
        wait_until(lambda: counted(small) >= before + 3 * MIB - 1)
    wait_until(lambda: counted(small) == before)


def test_unfinished_uploads_are_bounded_and_keep_nobody_out(serve):
    server = serve("--max-body=1")
    before = counted(server)
    with ExitStack() as stack:
        sockets = [stack.enter_context(upload(server, MIB)) for _ in range(60)]
        wait_until(lambda: len(select.select(sockets, [], [], 0)[0]) >= 20)
        assert counted(server) - before <= 40 * MIB
        assert server.call(COMPLETIONS, SHORT).status == 200
        status, body = finish(select.select(sockets, [], [], 0)[0][0])
        assert status == 429 and b"uploads_full" in body


def test_a_body_that_would_be_huge_once_parsed(small):
    nested = {"rows": [[[[[[[[[0]]]]]]]]] * 50_000}
    error = error_of(small.call(CHAT, {"messages": HELLO, "metadata": nested}), 400)
    assert error["code"] == "memory_limit" and "64" in error["message"]
    assert small.call(COMPLETIONS, SHORT | {"metadata": {"flat": "a" * MIB}}).status == 200


def test_a_reply_that_would_be_huge(small):
    scored = {"messages": HELLO, "n": 16, "max_tokens": 5000, "logprobs": True, "top_logprobs": 20}
    states = {"input": ["a"] * 2000, "pooling": "state"}
    for path, body in (CHAT, scored | {"ignore_eos": True}), (EMBEDDINGS, states):
        assert error_of(small.call(path, body), 400)["code"] == "memory_limit"
        assert small.call(COMPLETIONS, SHORT).status == 200


def test_an_unread_reply_counts_until_its_client_leaves(serve):
    server = serve("--cache-size=0")
    body = {"input": ["a"] * 250, "pooling": "state"}
    size = len(server.call(EMBEDDINGS, body).data)
    assert size > 8 * MIB
    before = wait_until(lambda: (now := counted(server)) == counted(server) and now)
    with server.begin(EMBEDDINGS, body) as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
        assert counted(server) >= before + size
    wait_until(lambda: counted(server) <= before)


def test_an_unread_stream_fails_alone(serve):
    server = serve("--memory=16MiB", "--cache-size=0", "--client-timeout=300")
    with server.begin(COMPLETIONS, ENDLESS | {"n": 16, "logprobs": 20, "stream": True}) as sock:
        wait_until(lambda: server.metrics()["generated_tokens_total"])
        server.wait_for_idle()
        assert server.metrics()["generated_tokens_total"] < 100_000
        assert server.call(COMPLETIONS, SHORT).status == 200
        assert 3 * MIB < counted(server) < 12 * MIB
        assert b'"code":"memory_limit"' in finish(sock)[1][-500:]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_many_heavy_requests_under_an_address_space_limit(serve):
    server = serve(model="llama", address_space=2 << 30)
    nested = {"messages": HELLO, "max_tokens": 1, "metadata": {"rows": [[[[[[[[[0]]]]]]]]] * 200_000}}
    overlong = {"messages": [{"role": "user", "content": "3.14159 " * 500_000}]}
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda body: server.call(CHAT, body).status, [nested, overlong] * 4))
    assert set(statuses) <= {200, 400, 429} and 200 not in statuses[1::2]
    assert server.call(COMPLETIONS, SHORT).status == 200
