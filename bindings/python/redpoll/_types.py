"""What goes into a request, and what comes out."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypedDict

Path: TypeAlias = str | os.PathLike[str]
Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = Sequence[Mapping[str, Any]]
Pooling: TypeAlias = Literal["mean", "last", "state"]


class Options(TypedDict, total=False):
    """The keyword arguments of a request. One that is left out or `None` has the model's default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repeat_penalty: float | None
    repeat_window: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_decay: float | None
    seed: int | None
    thinking: bool | None
    thinking_budget: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    logit_bias: Mapping[int, float] | None
    ban: Sequence[int] | None
    stop: str | Sequence[str] | None
    stop_token: Sequence[int] | None
    cfg_scale: float | None
    negative_prompt: Prompt | Messages | None
    json_schema: Mapping[str, Any] | str | None
    json_object: bool | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    allowed_tools: Sequence[str] | None
    ignore_eos: bool | None
    continue_final_message: bool | None
    template_variables: Mapping[str, Any] | None


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability, and those of the likeliest tokens in its place, the likeliest first.

    `text` is the token's, and `top_text` has that of each in `top`. A part of a character is U+FFFD.
    """

    token: int
    logprob: float
    top: list[tuple[int, float]]
    text: str = field(default="", compare=False)
    top_text: list[str] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. `arguments` is JSON text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Completion:
    """Everything that a request generated. Timings and cache hits do not count towards equality."""

    text: str
    tokens: list[int]
    finish_reason: Literal["stop", "length", "cancelled", "tool_calls"]
    prompt_tokens: int
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[Logprob] = field(repr=False)
    prompt_logprobs: list[Logprob] = field(repr=False)
    cached_tokens: int = field(compare=False)
    prompt_seconds: float = field(compare=False, repr=False)
    generation_seconds: float = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ModelInfo:
    """What a model is, and where it runs."""

    architecture: str
    format: str
    vocab_size: int
    width: int
    layers: int
    heads: int
    context: int | None
    flat_state_len: int | None
    parameters: int
    weight_bytes: dict[str, int]
    kernels: str
    gpu_layers: int
    gpu_head: bool
    gpu: str | None


def read_completion(text: str) -> Completion:
    fields = json.loads(text)
    return Completion(
        text=fields["text"],
        tokens=fields["tokens"],
        finish_reason=fields["finish_reason"],
        prompt_tokens=fields["prompt_tokens"],
        reasoning=fields.get("reasoning", ""),
        tool_calls=[ToolCall(**call) for call in fields.get("tool_calls", [])],
        logprobs=[read_logprob(entry) for entry in fields.get("logprobs", [])],
        prompt_logprobs=[read_logprob(entry) for entry in fields.get("prompt_logprobs", [])],
        cached_tokens=fields["cached_tokens"],
        prompt_seconds=fields["prompt_seconds"],
        generation_seconds=fields["generation_seconds"],
    )


def read_logprob(entry: Mapping[str, Any]) -> Logprob:
    def pair(entry: Mapping[str, Any]) -> tuple[int, float]:
        return entry["token"], -math.inf if entry["logprob"] is None else entry["logprob"]

    top = entry["top"]
    return Logprob(
        *pair(entry), [pair(other) for other in top], entry["text"], [other["text"] for other in top]
    )
