"""Many clients at once. These count steps and places, and never time anything."""

import json
import math
import os
import random
import resource
import select
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import openai
import pytest
from harness import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    ENDLESS,
    HELLO,
    PATIENCE,
    error_of,
    events,
    finish,
    wait_until,
)

NO_END = {"ignore_eos": True}
# Each chunk repeats the model's name, so a few hundred overfill the system's buffers.
LONG_NAME = "--name=" + "m" * 30_000


@pytest.mark.parametrize("kind", ["rwkv", "llama"])
@pytest.mark.parametrize("temperature", [0, 1.3])
def test_the_same_alone_in_a_batch_and_from_the_cache(serve, llama_copy, kind, temperature):
    model = llama_copy if kind == "llama" else "rwkv7.bin"

    def ask(server):
        messages = [{"role": "user", "content": "Tell me of finches. " * 8}]
        fields = {"temperature": temperature, "logprobs": True, "top_logprobs": 3}
        reply = server.chat(messages, NO_END, max_tokens=24, **fields)
        return reply.choices, reply.usage.prompt_tokens_details.cached_tokens

    alone, cached = ask(serve("--cache-size=0", model=model))
    assert cached == 0
    server = serve(model=model, threads=2)
    with ExitStack() as others:
        for index in range(15):
            body = {**ENDLESS, "prompt": chr(65 + index) * (1 + 7 * index)}
            others.enter_context(server.begin(COMPLETIONS, body))
        server.wait_for(choices_running=15)
        assert ask(server) == (alone, 0)
        assert server.metrics()["choices_running"] == 15
    again, cached = ask(server)
    assert again == alone and cached > 150


@pytest.mark.parametrize("trailer", [b"", b"\r\n"], ids=["exact", "spare line end"])
@pytest.mark.parametrize(
    "fields",
    [{}, {"stream": True}, {"n": 20}, {"prompt": "a" * 2_000_000}],
    ids=["whole", "streamed", "partly queued", "still reading"],
)
def test_a_client_that_leaves_frees_its_place(rwkv, fields, trailer):
    rwkv.wait_for_idle()
    before = rwkv.metrics()
    with rwkv.begin(COMPLETIONS, ENDLESS | fields, trailer):
        rwkv.wait_for(choices_running=min(fields.get("n", 1), 16))
    # One thread serves all of HTTP, so after this answer it has seen the disconnection.
    rwkv.call("/health")
    steps = rwkv.metrics()["batch_size_count"]
    cancelled = "choices_finished_total cancelled"
    rwkv.wait_for(**{cancelled: before.get(cancelled, 0) + fields.get("n", 1)})
    rwkv.wait_for_idle()
    assert rwkv.metrics()["batch_size_count"] - steps <= 2


def test_a_place_is_clean_after_a_cancel(serve):
    server = serve("--parallel=1", "--max-queue=1")
    expected = serve().chat(logprobs=True).choices
    with server.chat(extra=NO_END, stream=True, max_tokens=100_000) as stream:
        for _ in range(3):
            next(stream)
    assert server.chat(logprobs=True).choices == expected


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(serve):
    server = serve("--parallel=1", LONG_NAME)
    stalled = server.begin(COMPLETIONS, ENDLESS | {"max_tokens": 500, "stream": True})
    wait_until(lambda: server.metrics()["generated_tokens_total"])
    assert server.chat().choices
    assert server.metrics()["generated_tokens_total"] > 500
    status, body = finish(stalled)
    assert status == 200 and len(events(body)) == 500


def test_a_client_that_never_reads_is_dropped(serve):
    server = serve("--client-timeout=1", LONG_NAME)
    with server.begin(COMPLETIONS, ENDLESS | {"stream": True}):
        server.wait_for(**{"choices_finished_total cancelled": 1})


def test_a_long_prompt_holds_up_nobody(rwkv):
    rwkv.wait_for_idle()
    with rwkv.begin(COMPLETIONS, {"prompt": "b" * 2_000_000}):
        rwkv.wait_for(choices_running=1)
        assert len(list(rwkv.chat(extra=NO_END, stream=True))) == 13
        assert rwkv.metrics()["choices_running"] == 1


def test_one_failure_affects_no_other(serve, llama_copy):
    path = llama_copy / "model.safetensors"
    data = bytearray(path.read_bytes())
    (size,) = struct.unpack_from("<Q", data)
    table = json.loads(data[8 : 8 + size])["model.embed_tokens.weight"]
    row = table["data_offsets"][0] + 4 * table["shape"][1] * ord("!")
    struct.pack_into("<f", data, 8 + size + row, math.nan)
    path.write_bytes(data)
    server = serve(model=llama_copy)

    sound = {**ENDLESS, "max_tokens": 1500, "seed": 1, "logit_bias": {ord("!"): -100}}
    expected = server.call(COMPLETIONS, sound).json["choices"]
    beside = server.begin(COMPLETIONS, sound)
    wait_until(lambda: server.metrics()["generated_tokens_total"] > 1500)
    assert "NaN" in error_of(server.call(COMPLETIONS, {"prompt": "a!"}), 500)["message"]
    assert "NaN" in error_of(server.call(EMBEDDINGS, {"input": "a!"}), 500)["message"]
    # This stream has begun by the time that the model reads its own "!".
    stream = server.complete(logit_bias={ord("!"): 100}, stream=True)
    assert next(stream).choices[0].text == "!"
    with pytest.raises(openai.APIError, match="NaN"):
        next(stream)
    assert json.loads(finish(beside)[1])["choices"] == expected
    assert server.metrics()["choices_finished_total error"] == 2
    assert server.call("/health").json == {"status": "ok"}


def test_a_full_queue(serve):
    server = serve("--parallel=2", "--max-queue=2")
    assert error_of(server.call(COMPLETIONS, {"prompt": "a", "n": 5}), 400)["param"] == "n"
    with server.begin(COMPLETIONS, ENDLESS | {"n": 3}):
        server.wait_for(choices_running=2, choices_waiting=1)
        # All of a request's choices must fit.
        error_of(server.call(COMPLETIONS, {"prompt": "a", "n": 2}), 429)
        last = server.begin(COMPLETIONS, {"prompt": "a", "max_tokens": 2})
        server.wait_for(choices_waiting=2)
        with pytest.raises(openai.RateLimitError) as caught:
            server.chat(stream=True)
        assert caught.value.response.headers["Retry-After"] == "1"
        error_of(server.call(EMBEDDINGS, {"input": "a"}), 429)
    assert finish(last)[0] == 200
    server.wait_for_idle()
    for _ in range(20):
        assert len(server.chat(n=4, max_tokens=1).choices) == 4


def test_connections_past_the_limit_wait(serve):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    server = serve("--client-timeout=600")

    def check_health(connection):
        connection.request("GET", "/health")
        assert json.load(connection.getresponse()) == {"status": "ok"}

    with ExitStack() as stack:
        # It is opened first, since `select` takes only low descriptors.
        late = stack.enter_context(socket.socket())
        held = [stack.enter_context(closing(server.connect())) for _ in range(1024)]
        for connection in held:
            check_health(connection)
        late.settimeout(PATIENCE)
        late.connect(("127.0.0.1", server.port))
        late.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        # One thread serves all of HTTP, so after these it would have answered.
        for connection in held[:20]:
            check_health(connection)
        assert select.select([late], [], [], 0)[0] == []
        held[0].close()
        assert finish(late)[0] == 200


def test_embeddings_that_wait_their_turn_leave_with_their_client(serve):
    server = serve()
    sockets = []
    for count in range(1, 6):
        sockets.append(server.begin(EMBEDDINGS, {"input": "a" * 1_000_000}))
        server.wait_for(embeddings_pending=count)
    sockets.pop().close()
    server.wait_for(embeddings_pending=4)
    # None of the others has been answered.
    assert select.select(sockets, [], [], 0)[0] == []
    for sock in sockets:
        sock.close()
    server.wait_for(embeddings_pending=0)


def test_metrics(serve):
    server = serve()
    replies = [server.complete("a" * 50, NO_END, n=n) for n in (1, 3)]
    server.call(CHAT, {})
    server.call("/a-clients-own-text")
    metrics = server.metrics()
    cached = replies[1].usage.prompt_tokens_details.cached_tokens
    expected = {
        "prompts_total": 2,
        "cache_hits_total": 1,
        "prompt_tokens_total": 100,
        "cached_tokens_total": cached,
        "generated_tokens_total": 48,
        "time_to_first_token_seconds_count": 4,
        "choices_finished_total length": 4,
        "choices_running": 0,
        "choices_waiting": 0,
        f"http_responses_total {COMPLETIONS} 200": 2,
        f"http_responses_total {CHAT} 400": 1,
        "http_responses_total other 404": 1,
    }
    assert {name: metrics[name] for name in expected} == expected
    assert cached == 49 and metrics["cache_bytes"] > 0
    assert metrics["batch_size_bucket 4.0"] - metrics["batch_size_bucket 2.0"] >= 10
    assert metrics["time_to_first_token_seconds_sum"] > 0


def test_sigterm_lets_requests_finish(serve):
    server = serve("--parallel=2")
    idle = server.connect()
    idle.request("GET", "/health")
    idle.getresponse().read()
    # Until this one leaves, the others cannot start.
    blocker = server.begin(COMPLETIONS, ENDLESS | {"n": 2})
    server.wait_for(choices_running=2)
    running = server.begin(COMPLETIONS, ENDLESS | {"max_tokens": 50, "stream": True})
    queued = server.begin(COMPLETIONS, ENDLESS | {"max_tokens": 50})
    server.wait_for(choices_waiting=2)
    server.process.send_signal(signal.SIGTERM)
    assert idle.sock.recv(1) == b""
    idle.close()

    def refuses():
        try:
            server.socket().close()
        except ConnectionError:
            return True

    wait_until(refuses)
    assert server.process.poll() is None
    blocker.close()
    assert len(events(finish(running)[1])) == 50
    assert json.loads(finish(queued)[1])["usage"]["completion_tokens"] == 50
    assert server.process.wait(PATIENCE) == 0


def test_a_log_that_nobody_reads_stops_nothing(serve):
    unread, full = os.pipe()
    os.set_blocking(full, False)
    with suppress(BlockingIOError):
        while True:
            os.write(full, b"." * 4096)
    os.set_blocking(full, True)
    server = serve(stderr=full)
    assert server.chat().choices and server.chat().choices
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 0
    os.close(unread)
    os.close(full)


def test_a_second_signal_stops_at_once(serve):
    server = serve()
    with server.begin(COMPLETIONS, ENDLESS | {"n": 16}):
        server.wait_for(choices_running=16)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "stopping" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 1


def test_the_cache_folder_outlives_the_server(serve, tmp_path):
    for expected in 0, 199:
        server = serve("--cache-dir", tmp_path)
        usage = server.complete("a" * 200).usage
        assert usage.prompt_tokens_details.cached_tokens == expected
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_memory_is_flat_over_5000_mixed_requests(serve):
    server = serve("--cache-size=1", "--quiet")

    def send(seed):
        rng = random.Random(seed)
        text = rng.randbytes(rng.randint(1, 12)).hex()
        messages = [{"role": "user", "content": text}]
        plain = {"prompt": text, "max_tokens": 2}
        chat = {"messages": messages, "max_tokens": 2}
        shape = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}
        tools = [{"type": "function", "function": {"name": f"f{text}"}}]
        path, body, status = rng.choice(
            [
                (CHAT, chat | {"stream": True}, 200),
                (CHAT, chat | {"n": 2, "logprobs": True}, 200),
                (CHAT, chat | rng.choice([{"response_format": shape}] * 4 + [{"tools": tools}]), 200),
                (COMPLETIONS, plain | {"echo": True, "logprobs": 0}, 200),
                (COMPLETIONS, plain | {"cfg_scale": 2, "negative_prompt": "a"}, 200),
                (EMBEDDINGS, {"input": text}, 200),
                (CHAT, {"messages": HELLO, "top_p": 7}, 400),
                (COMPLETIONS, ENDLESS | {"prompt": text}, "leave"),
                (COMPLETIONS, ENDLESS | {"prompt": text, "stream": True}, "read and leave"),
            ]
        )
        if isinstance(status, int):
            assert server.call(path, body).status == status
            return
        with server.begin(path, body) as sock, sock.makefile("rb") as lines:
            assert status == "leave" or any(line.startswith(b"data") for line in lines)

    def resident_kib_after(seeds):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(send, seeds))
        server.wait_for_idle()
        return server.resident_kib()

    warm, end = resident_kib_after(range(1500)), resident_kib_after(range(1500, 5000))
    print(f"resident: {warm} KiB after 1,500 requests, {end} KiB after 5,000")
    # A leak of 600 bytes for each request would show.
    assert end - warm < 2048
    metrics = server.metrics()
    assert 0 < metrics["cache_bytes"] <= 1 << 20
    assert metrics["choices_finished_total cancelled"] > 500
    # No place has leaked: every one of them can still be taken.
    with ExitStack() as stack:
        for n in 128, 128, 16:
            stack.enter_context(server.begin(COMPLETIONS, ENDLESS | {"n": n}))
        server.wait_for(choices_running=16, choices_waiting=256)
