"""The OpenAI API on Ray Serve.

Each replica runs Redpoll's own server on its loopback interface, and relays bytes to it. In front of them,
a gateway reads just enough of a request to tell which conversation it belongs to.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

import aiohttp
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from yarl import URL

from .. import _native
from .._types import Path
from ._recipe import Recipe
from ._sizing import size

Headers = list[tuple[str, str]]

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# They describe one connection, or are added by Ray's proxy. `Host` and `Origin` pass, for the server to check.
_NOT_RELAYED = {
    "connection",
    "content-length",
    "date",
    "expect",
    "keep-alive",
    "transfer-encoding",
    "upgrade",
}
# How much of a raw prompt names it. A longer start would tell more apart, but change as a short text grows.
_PROMPT_START = 256


def openai_app(
    model: Path,
    *,
    replicas: int | None = None,
    threads: int | None = None,
    load: Mapping[str, Any] | None = None,
    model_name: str | None = None,
    api_key: str | None = None,
    allowed_hosts: Sequence[str] = (),
    allowed_origins: Sequence[str] = (),
    max_body_bytes: int = 4 << 20,
    ray_options: Mapping[str, Any] | None = None,
) -> serve.Application:
    """An application for `ray.serve.run`, which keeps each conversation on the replica that has its state.

    Args:
        replicas: Copies of the model; by default one for each node.
        threads: Threads of each, and the CPUs that it reserves; by default its share of a node.
        load: Arguments of `Model`, such as `quant` and `max_batch`.
        model_name: What clients are told that the model is called; by default the last part of `model`.
        api_key: The bearer token that requests then need.
        allowed_hosts: Host names to answer to when there is no key, besides `localhost` and addresses.
        allowed_origins: Origins whose pages may call it.
        max_body_bytes: The largest request.
        ray_options: Options of the replicas' deployment, such as `ray_actor_options`.
    """
    sizing = size(replicas, threads)
    recipe = Recipe(model, {"threads": sizing.threads, **(load or {})})
    options = {
        "num_replicas": sizing.copies,
        # A full batch and as many waiting. Past that, another replica is quicker even without the state.
        "max_ongoing_requests": 2 * recipe.options.get("max_batch", 16),
        "request_router_config": RequestRouterConfig(request_router_class=_ROUTER),
        **(ray_options or {}),
    }
    options["ray_actor_options"] = {"num_cpus": sizing.cpus, **options.get("ray_actor_options", {})}
    if options.get("autoscaling_config"):
        del options["num_replicas"]
    server = {
        "model_name": model_name or os.path.basename(os.path.normpath(model)),
        "api_key": api_key,
        "allowed_hosts": allowed_hosts,
        "allowed_origins": allowed_origins,
        "max_body_bytes": max_body_bytes,
    }
    handle = serve.deployment(Replica, **options).bind(recipe, server)
    gateway = serve.deployment(Gateway, max_ongoing_requests=1024, ray_actor_options={"num_cpus": 0})
    return gateway.bind(handle, max_body_bytes)


def conversation_key(body: bytes) -> str | None:
    """What stays the same from each turn of a conversation to the next. The server judges bad requests."""
    try:
        request = json.loads(body)
        if request.get("prompt_cache_key"):
            start = request["prompt_cache_key"]
        elif "messages" in request:
            roles = [message["role"] for message in request["messages"]]
            start = request["messages"][: roles.index("user") + 1]
        else:
            start = request["prompt"][:_PROMPT_START]
        return hashlib.sha256(json.dumps(start, sort_keys=True).encode()).hexdigest()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


class Gateway:
    def __init__(self, replicas: Any, max_body_bytes: int) -> None:
        self._replicas = replicas.options(method_name="relay", stream=True)
        self._max_body_bytes = max_body_bytes

    async def __call__(self, request: Request) -> Response:
        body = await self._read(request)
        key = request.headers.get("x-session-id") or conversation_key(body)
        replicas = self._replicas.options(session_id=key) if key else self._replicas
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")) or "/"
        query = request.scope["query_string"].decode("latin-1")
        reply = replicas.remote(request.method, path, query, _relayed(request.headers.items()), body)
        try:
            status, headers = await anext(reply)
        except (RayError, serve.exceptions.RayServeException):
            error = {
                "message": "no replica answered; try again",
                "type": "server_error",
                "code": "replica_lost",
            }
            return JSONResponse({"error": {**error, "param": None}}, 503)
        except BaseException:
            reply.cancel()
            raise

        async def chunks() -> AsyncIterator[bytes]:
            try:
                async for chunk in reply:
                    yield chunk
            except BaseException:
                reply.cancel()
                raise

        return StreamingResponse(chunks(), status, dict(headers))

    async def _read(self, request: Request) -> bytes:
        """The body, or as much of it as the server needs in order to refuse it."""
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._max_body_bytes:
                break
        return bytes(body[: self._max_body_bytes + 1])


class Replica:
    async def __init__(self, recipe: Recipe, server: dict[str, Any]) -> None:  # type: ignore[misc]
        self._server = _native.Server(recipe.load()._native, **server)
        # A connection for each request: the server closes idle ones, and a POST cannot be tried again.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
        )

    async def relay(
        self, method: str, path: str, query: str, headers: Headers, body: bytes
    ) -> AsyncIterator[tuple[int, Headers] | bytes]:
        """Yields the status and headers, then the body. Cancelling closes the connection, and so the request."""
        url = URL.build(
            scheme="http", host="127.0.0.1", port=self._server.port(), path=path, query_string=query
        )
        async with self._session.request(
            method, url, headers=headers, data=body or None, allow_redirects=False
        ) as response:
            replica = serve.get_replica_context().replica_id.unique_id
            yield response.status, [*_relayed(response.headers.items()), ("x-redpoll-replica", replica)]
            async for chunk in response.content.iter_any():
                yield chunk

    async def check_health(self) -> None:
        """Ray replaces a replica whose server can no longer generate, as after losing its GPU."""
        async with self._session.get(f"http://127.0.0.1:{self._server.port()}/health") as response:
            if response.status != 200:
                raise RuntimeError(await response.text())

    async def __del__(self) -> None:
        if hasattr(self, "_session"):
            await self._session.close()


def _relayed(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(str(name), value) for name, value in headers if name.lower() not in _NOT_RELAYED]
