"""Threads, processes and Ctrl-C."""

import contextlib
import http.server
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import redpoll
from support import COMMAND, run

ENDLESS = {"max_tokens": 10**9, "logit_bias": {120: 1000}}


def test_threads_share_a_model(model):
    def work(number):
        text, options = (
            f"Number {number} " * (1 + number),
            {"max_tokens": 16, "seed": number, "temperature": 1},
        )
        return [
            lambda: model.generate(text, **options),
            lambda: "".join(model.chat(text, stream=True, **options)),
            lambda: model.embed(text).tolist(),
            lambda: model.new_state().eval(model.tokenize(text)).tolist(),
            lambda: model.conversation().say(text, **options),
        ][number % 5]()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(40))) == [work(number) for number in range(40)]


def test_threads_take_turns_on_a_conversation_and_a_state(rwkv):
    chat, state = rwkv.conversation(), rwkv.new_state()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: chat.say(str(number), max_tokens=4), range(8)))
        list(pool.map(lambda _: state.eval([1] * 300), range(4)))
    assert sorted(message["content"] for message in chat.messages[::2]) == list("01234567")
    assert np.array_equal(state.eval([1]), rwkv.new_state().eval([1] * 1201))


def test_another_thread_cancels_a_stream(rwkv):
    stream = rwkv.generate("a", stream=True, **ENDLESS)
    threading.Timer(0.05, stream.cancel).start()
    assert stream.result().finish_reason == "cancelled"


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate("a", **ENDLESS),
        lambda model: model.generate(["a"] * 3, **ENDLESS),
        lambda model: next(model.generate("a" * 3_000_000, stream=True)),
        lambda model: model.conversation().say("a", **ENDLESS),
        lambda model: model.embed("a" * 3_000_000),
        lambda model: model.new_state().eval([1] * 500_000),
    ],
)
def test_ctrl_c_ends_a_call_and_frees_the_model(models, call):
    model = redpoll.Model(models / "rwkv7.bin", threads=1, max_batch=1)
    # Each call would take minutes, and the timer's thread runs only if the interpreter lock is released.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as interruption:
        call(model)
    assert model.generate("a", max_tokens=1).finish_reason == "length", interruption


@contextlib.contextmanager
def signalled_soon(handler):
    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)


def test_a_signal_handler_may_close_the_stream_that_it_interrupts(rwkv):
    stream = rwkv.generate("a" * 3_000_000, stream=True)
    with signalled_soon(stream.close):
        assert stream.result().finish_reason == "cancelled"


def test_a_signal_handler_may_read_the_state_that_it_interrupts_but_not_change_it(rwkv):
    state, seen = rwkv.new_state(), []

    def handler():
        seen.append(state.fork().position)
        state.eval([1])

    state.eval([1, 2, 3])
    with signalled_soon(handler), pytest.raises(redpoll.InvalidArgumentError, match="signal handler"):
        state.eval([1] * 500_000)
    assert (seen, state.position) == ([3], 3)


# The GGUF file is refused from its header at about the time that the signal arrives.
@pytest.mark.parametrize("file", ["model.pth", "model.gguf"])
def test_ctrl_c_stops_a_download(tmp_path, monkeypatch, file):
    size, ended = 1 << 30, threading.Event()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self, length=size):
            self.send_response(200)
            for header in [("Content-Length", length), ("ETag", "2" * 64), ("X-Repo-Commit", "3" * 40)]:
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            if self.path.startswith("/api/"):
                listing = json.dumps({"sha": "3" * 40, "siblings": [{"rfilename": file}]}).encode()
                self.do_HEAD(len(listing))
                self.wfile.write(listing)
                return
            self.do_HEAD()
            os.kill(os.getpid(), signal.SIGINT)
            try:
                while True:
                    self.wfile.write(bytes(1 << 16))
                    time.sleep(0.01)
            except OSError:
                ended.set()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        for name in [
            name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")
        ]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        with pytest.raises(KeyboardInterrupt):
            redpoll.Model("owner/repository")
        assert ended.wait(30)
        hub.shutdown()


def test_ctrl_c_ends_the_command_as_it_ends_the_binary(models):
    arguments = [
        "run",
        models / "rwkv7.bin",
        "a",
        "--raw",
        "--max-tokens",
        "1000000000",
        "--logit-bias",
        "120=1000",
    ]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([COMMAND, *arguments], **pipes) as command:
        assert command.stdout.read(1) == b"x"
        command.send_signal(signal.SIGINT)
        _, errors = command.communicate(timeout=30)
    assert (command.returncode, errors) == (-signal.SIGINT, b"")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_uses_its_parents_model(models):
    model, context = redpoll.Model(models / "rwkv7.bin", threads=2), multiprocessing.get_context("fork")
    expected, results = model.generate("a" * 100, max_tokens=8, seed=1), context.Queue()
    child = context.Process(target=lambda: results.put(model.generate("a" * 100, max_tokens=8, seed=1)))
    child.start()
    assert results.get(timeout=30) == expected
    child.join()


def test_the_interpreter_exits_while_a_daemon_thread_generates(models):
    program = f"""
import threading, time, redpoll
model = redpoll.Model({str(models / "rwkv7.bin")!r})
threading.Thread(target=lambda: model.generate("a", **{ENDLESS}), daemon=True).start()
time.sleep(0.15)
print("done")
"""
    assert run(sys.executable, "-c", program) == "done\n"
