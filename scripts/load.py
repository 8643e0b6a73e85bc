#!/usr/bin/env python3
"""Measures OpenAI-compatible servers under many streaming clients.

In a round, every client sends one request for a fixed number of tokens at the same
moment. The servers take rounds in turn, so that a noisy machine treats them alike, and
each figure is the median over the rounds. Every prompt is new, so no cache helps.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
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


async def body_lines(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    status, _, headers = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
    if status.split()[1] != b"200":
        raise Failure(f"{status!r}: {await reader.read(500)!r}")
    if b"transfer-encoding: chunked" not in headers.lower():
        raise Failure("the answer is not a stream")
    rest = b""
    while size := int(await reader.readline(), 16):
        *lines, rest = (rest + (await reader.readexactly(size + 2))[:-2]).split(b"\n")
        for line in lines:
            yield line


async def stream(url: str, request: dict[str, object]) -> Stream:
    """One event loop serves every client, to take little from a server on this machine."""
    parts, body = urlsplit(url), json.dumps(request).encode()
    head = (
        f"POST {parts.path.rstrip('/')}/completions HTTP/1.1\r\n"
        f"Host: {parts.netloc}\r\n"
        f"Authorization: Bearer {os.environ.get('REDPOLL_API_KEY', 'none')}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    sent, first_token, usage = time.perf_counter(), None, None
    is_tls = parts.scheme == "https"
    port = parts.port or (443 if is_tls else 80)
    reader, writer = await asyncio.open_connection(parts.hostname, port, ssl=is_tls)
    try:
        writer.write(head.encode() + body)
        async for line in body_lines(reader):
            if not line.startswith(b"data: {"):
                continue
            first_token = first_token or time.perf_counter()
            if b'"error"' in line or b'"completion_tokens"' in line:
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise Failure(event["error"])
                usage = event.get("usage") or usage
    finally:
        writer.close()
    if not first_token or not usage or usage["completion_tokens"] != request["max_tokens"]:
        raise Failure(f"{request['max_tokens']} tokens were asked for; usage is {usage}")
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    return Stream(sent, first_token, time.perf_counter(), *counts)


async def run_round(url: str, requests: list[dict[str, object]]) -> dict[str, float]:
    streams = await asyncio.gather(*(stream(url, request) for request in requests))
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
    }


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
    add("--json", action="store_true", help="print a line of JSON for each server")
    args = parser.parse_args()

    rounds: dict[str, list[dict[str, float]]] = {url: [] for url in args.urls}
    for url in rounds:
        if urlsplit(url).scheme not in ("http", "https"):
            parser.error(f"{url} does not start with http:// or https://")
    for _ in range(1 + args.rounds):
        requests = [new_request(args) for _ in range(args.clients)]
        for url, results in rounds.items():
            try:
                results.append(asyncio.run(run_round(url, requests)))
            except (Failure, OSError, EOFError, ValueError) as error:
                sys.exit(f"error: {url}: {error}")

    if not args.json:
        print("| Server | Tokens a second | Range | First token, ms | Slowest, ms |")
        print("|---|---|---|---|---|")
    for url, (_warm_up, *kept) in rounds.items():
        median = {name: statistics.median(r[name] for r in kept) for name in kept[0]}
        speeds = [r["tokens_per_second"] for r in kept]
        if args.json:
            print(json.dumps({"url": url, **median, "rounds": speeds}))
        else:
            print(
                f"| {url} | {median['tokens_per_second']:.1f} "
                f"| {min(speeds):.1f} to {max(speeds):.1f} "
                f"| {median['first_token_ms']:.0f} "
                f"| {median['slowest_first_token_ms']:.0f} |"
            )


if __name__ == "__main__":
    main()
