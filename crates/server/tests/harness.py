"""Starts the real `redpoll serve`, and talks to it."""

import http.client
import json
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
EMBEDDINGS, RESPONSES, MESSAGES = "/v1/embeddings", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]

# A request that outlasts any test. It must go to a model with no short context to fill.
ENDLESS = {"prompt": "a", "max_tokens": 131072, "ignore_eos": True}

# Only a hang takes this long.
PATIENCE = 60


def missing(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is missing, and CI may skip nothing")
    pytest.skip(f"SKIPPED: {what} is missing (see docs/testing.md)")


def path_from(variable):
    return Path(os.environ.get(variable) or missing(variable))


def redpoll(*args, stdin="", env=None):
    return subprocess.run(
        [path_from("REDPOLL_BIN"), *map(str, args)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE,
        env={**os.environ, **(env or {})},
        check=False,
    )


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def events(stream):
    """The JSON events of a whole stream."""
    *lines, last = [line for line in stream.split(b"\n\n") if line.startswith(b"data")]
    assert last == b"data: [DONE]"
    return [json.loads(line.removeprefix(b"data: ")) for line in lines]


def named_events(stream):
    """The events of a whole stream whose events have names, which each must repeat as its `type`."""
    found = []
    for block in stream.decode().removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


class Server:
    def __init__(self, model, *flags, threads=1, env=None, stderr=None, address_space=None, waits=True):
        """With no `model`, it offers those on disk."""
        self.model = model
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed with the server)
        inherited = {k: v for k, v in os.environ.items() if k != "REDPOLL_API_KEY"}

        def limit():
            resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))

        command = [path_from("REDPOLL_BIN"), "serve", *([model] if model else []), "--port=0"]
        self.process = subprocess.Popen(
            [*command, f"--threads={threads}", *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=stderr or self._log,
            text=True,
            env={**inherited, **(env or {})},
            preexec_fn=limit if address_space else None,  # noqa: PLW1509 (it takes no lock)
        )
        if waits:
            self.greeting = self.process.stdout.readline().strip()
            assert self.greeting.startswith("Listening on http://"), self.log()
            self.port = int(self.greeting.rsplit(":", 1)[1])
        else:
            self.port = int(wait_until(lambda: re.search(r"address=\S+:(\d+)\n", self.log()))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE
        )

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=PATIENCE)

    @cached_property
    def ollama(self):
        return ollama.Client(self.url, timeout=PATIENCE)

    def close(self):
        self.client.close()
        self.process.kill()
        self.process.communicate()
        log = self.log()
        self._log.close()
        assert "panicked" not in log

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def resident_kib(self):
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)]))

    def chat(self, messages=HELLO, extra=None, **fields):
        fields = {"model": "any", "max_tokens": 12, "seed": 1, **fields}
        create = self.client.chat.completions.create
        return create(messages=messages, extra_body=extra, **fields)

    def complete(self, prompt="Hello", extra=None, **fields):
        fields = {"model": "any", "max_tokens": 12, "seed": 1, **fields}
        return self.client.completions.create(prompt=prompt, extra_body=extra, **fields)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def call(self, path, body=None, method=None, headers=None):
        connection = self.connect()
        try:
            method = method or ("GET" if body is None else "POST")
            body = None if body is None else encoded(body)
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            data = response.read()
        finally:
            connection.close()
        is_json = response.headers["Content-Type"] == "application/json"
        return SimpleNamespace(
            status=response.status,
            headers=response.headers,
            data=data,
            json=json.loads(data) if is_json else None,
        )

    def socket(self):
        """A connection with a small window, so that not reading soon blocks the server."""
        sock = socket.socket()
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        sock.connect(("127.0.0.1", self.port))
        return sock

    def begin(self, path, body, trailer=b""):
        """Sends a request, and returns its socket with nothing read."""
        sock, body = self.socket(), encoded(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        sock.sendall(f"{head}\r\n\r\n".encode() + body + trailer)
        return sock

    def metrics(self):
        """Each sample by its name and the values of its labels."""
        families = text_string_to_metric_families(self.call("/metrics").data.decode())
        return {
            " ".join([s.name.removeprefix("redpoll_"), *s.labels.values()]): s.value
            for family in families
            for s in family.samples
        }

    def wait_for(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items())

    def wait_for_idle(self):
        self.wait_for(choices_running=0, choices_waiting=0, embeddings_pending=0)


def finish(sock):
    """The status and the body of the answer on a socket."""
    with sock, http.client.HTTPResponse(sock) as response:
        response.begin()
        return response.status, response.read()


def error_of(response, status):
    assert response.status == status, response.data
    error = response.json["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["message"] and error["type"] and error["code"]
    return error
