#!/usr/bin/env python3
"""Measures OpenAI-compatible servers under many streaming clients.

In a round, every client sends one request for a fixed number of tokens at the same
moment. The servers take rounds in turn, so that a noisy machine treats them alike, and
each figure is the median over the rounds. Every prompt is new, so no cache helps.
"""

import argparse
import asyncio
import io
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from socket import socket
from typing import cast
from urllib.parse import urlsplit

# Each is one token in the usual vocabularies.
WORDS = (
    "air bird book city day door field fire hand home house land light line moon "
    "night rain river road room sea ship snow song star stone sun time tree water"
)


class Failure(Exception):
    """A server did not do the work that it was asked for."""


@dataclass
class Stream:
    sent: float
    first_token: float
    ended: float
    prompt_tokens: int
    generated_tokens: int


class Recorder(asyncio.Protocol):
    """Takes each piece of an answer as it comes, and notes when the first event did."""

    def __init__(self) -> None:
        self.answer = bytearray()
        self.first_token: float | None = None
        self.ended: asyncio.Future[float] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.answer += data
        if self.first_token is None and b"data: {" in self.answer:
            self.first_token = time.perf_counter()

    def connection_lost(self, _error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(time.perf_counter())

    def makefile(self, _mode: str) -> io.BytesIO:
        """All that `HTTPResponse` needs of a socket."""
        return io.BytesIO(self.answer)

    def usage(self) -> dict[str, int] | None:
        response = HTTPResponse(cast("socket", self))
        response.begin()
        if response.status != 200:
            raise Failure(f"status {response.status}: {response.read(500)!r}")
        usage = None
        for line in response.read().split(b"\n"):
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise Failure(event["error"])
                usage = event.get("usage") or usage
        return usage


async def stream(url: str, request: dict[str, object]) -> tuple[float, Recorder]:
    """When the request was sent, and its whole answer."""
    parts, body = urlsplit(url), json.dumps(request).encode()
    head = (
        f"POST {parts.path.rstrip('/')}/completions HTTP/1.1\r\n"
        f"Host: {parts.netloc}\r\nConnection: close\r\n"
        f"Authorization: Bearer {os.environ.get('REDPOLL_API_KEY', 'none')}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    sent, is_tls = time.perf_counter(), parts.scheme == "https"
    transport, recorder = await asyncio.get_running_loop().create_connection(
        Recorder, parts.hostname or "", parts.port or (443 if is_tls else 80), ssl=is_tls
    )
    try:
        transport.write(head.encode() + body)
        await recorder.ended
    finally:
        transport.close()
    return sent, recorder


def parsed(sent: float, recorder: Recorder, tokens: object) -> Stream:
    usage = recorder.usage()
    if not recorder.first_token or not usage or usage["completion_tokens"] != tokens:
        raise Failure(f"a stream of {tokens} tokens was asked for; usage is {usage}")
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    return Stream(sent, recorder.first_token, recorder.ended.result(), *counts)


async def run_round(url: str, requests: list[dict[str, object]]) -> dict[str, float]:
    """Answers are parsed after the round, to take little from a server on this machine."""
    answers = await asyncio.gather(*(stream(url, request) for request in requests))
    streams = [
        parsed(*answer, request["max_tokens"]) for answer, request in zip(answers, requests, strict=True)
    ]
    seconds = max(s.ended for s in streams) - min(s.sent for s in streams)
    waits = [1000 * (s.first_token - s.sent) for s in streams]
    generated = sum(s.generated_tokens for s in streams)
    return {
        "tokens_per_second": generated / seconds,
        "first_token_ms": statistics.median(waits),
        "slowest_first_token_ms": max(waits),
        "prompt_tokens": sum(s.prompt_tokens for s in streams),
        "generated_tokens": generated,
    }


def new_request(args: argparse.Namespace) -> dict[str, object]:
    return {
        "model": args.model,
        "prompt": " ".join(random.choices(WORDS.split(), k=args.prompt_words)),
        "max_tokens": args.tokens,
        "temperature": args.temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **args.extra,
    }


def bench_speed(command: str) -> float:
    try:
        return float(json.loads(subprocess.check_output(shlex.split(command)))["decode_tok_s"])
    except (OSError, subprocess.CalledProcessError, ValueError, KeyError) as error:
        sys.exit(f"error: --bench needs a command like `redpoll bench MODEL --json`: {error}")


def report(rounds: dict[str, list[dict[str, float]]], ceilings: list[float], as_json: bool) -> None:
    if not as_json:
        print("| Server | Tokens a second | Range | First token, ms | Slowest, ms |")
        print("|---|---|---|---|---|")
        if ceilings:
            middle = statistics.median(ceilings)
            print(f"| bench | {middle:.1f} | {min(ceilings):.1f} to {max(ceilings):.1f} | | |")
    for url, results in rounds.items():
        median = {name: statistics.median(r[name] for r in results) for name in results[0]}
        speeds, share = [r["tokens_per_second"] for r in results], ""
        if ceilings:
            median["bench_share"] = median["tokens_per_second"] / statistics.median(ceilings)
            share = f" ({median['bench_share']:.0%})"
        if as_json:
            print(json.dumps({"url": url, **median, "rounds": speeds}))
        else:
            print(
                f"| {url} | {median['tokens_per_second']:.1f}{share} "
                f"| {min(speeds):.1f} to {max(speeds):.1f} "
                f"| {median['first_token_ms']:.0f} "
                f"| {median['slowest_first_token_ms']:.0f} |"
            )


def json_object(text: str) -> dict[str, object]:
    if not isinstance(fields := json.loads(text), dict):
        raise TypeError(text)
    return fields


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("urls", nargs="+", metavar="URL", help="such as http://127.0.0.1:8000/v1")
    add("--clients", type=positive, default=16, help="requests at once (16)")
    add("--tokens", type=positive, default=128, help="generated for each (128)")
    add("--prompt-words", type=positive, default=8, help="in each prompt (8)")
    add("--rounds", type=positive, default=5, help="after one to warm up (5)")
    add("--temperature", type=float, default=0, help="0 is greedy (0)")
    add("--model", default="model", help="the name to ask for")
    add("--extra", type=json_object, default={}, metavar="JSON", help="more fields of a request")
    add("--bench", metavar="COMMAND", help="a `redpoll bench --json` to run after each round")
    add("--timeout", type=positive, default=600, help="seconds that a round may take (600)")
    add("--json", action="store_true", help="print a line of JSON for each server")
    args = parser.parse_args()

    rounds: dict[str, list[dict[str, float]]] = {url: [] for url in args.urls}
    for url in rounds:
        if urlsplit(url).scheme not in ("http", "https"):
            parser.error(f"{url} does not start with http:// or https://")
    ceilings: list[float] = []
    for _ in range(1 + args.rounds):
        requests = [new_request(args) for _ in range(args.clients)]
        for url, results in rounds.items():
            try:
                results.append(asyncio.run(asyncio.wait_for(run_round(url, requests), args.timeout)))
            except asyncio.TimeoutError:
                sys.exit(f"error: {url}: a round took more than {args.timeout} s")
            except (Failure, OSError, HTTPException, ValueError) as error:
                sys.exit(f"error: {url}: {error}")
        if args.bench:
            ceilings.append(bench_speed(args.bench))
    report({url: results[1:] for url, results in rounds.items()}, ceilings[1:], args.json)


if __name__ == "__main__":
    main()
