"""The `rwkv` package's strategy strings, as Redpoll's load options."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Literal, NamedTuple

from .._errors import InvalidArgumentError

_PART = re.compile(
    r"(?P<device>cpu|cuda(?::(?P<index>\d+))?|mps|dml) +(?P<float>fp32|fp16|bf16)(?P<int>i[834])?"
    r"(?: +\*(?P<layers>\d+)(?P<streams>\+)?)?"
)
# The smallest first. With `fp32` the weights stay as they are in the file, since widening adds nothing.
_TYPES = {"i3": "Q4_K", "i4": "Q4_K", "i8": "Q8_0", "fp16": "F16", "bf16": "BF16", "fp32": None}


class Placement(NamedTuple):
    quant: str | None
    gpu_layers: int | Literal["all"]


def read_strategy(strategy: str, count_layers: Callable[[], int]) -> Placement:
    """A model has one GPU here, and one weight type: the smallest that is named."""
    matches = [_PART.fullmatch(part.strip()) for part in strategy.split("->")]
    parts = [match for match in matches if match]
    if len(parts) < len(matches):
        raise InvalidArgumentError(
            f"{strategy!r} is not a strategy, such as 'cpu fp32' or 'cuda fp16i8 *10 -> cpu fp32'"
        )
    named = {part["int"] or part["float"] for part in parts}
    quant = next(dtype for name, dtype in _TYPES.items() if name in named)

    on_gpu = [part for part in parts if part["device"] != "cpu"]
    if not on_gpu:
        return Placement(quant, 0)
    if any(int(part["index"] or 0) for part in on_gpu):
        warnings.warn("a strategy's GPU numbers are not used: name one GPU in REDPOLL_GPU", stacklevel=3)
    streams = any(part["streams"] for part in parts)
    if len(on_gpu) == len(parts) and not streams:
        return Placement(quant, "all")

    # Parts with no count share what is left, or else the last part takes it. The head counts as a layer.
    # Layers that would be streamed to a GPU run on the CPU.
    counts = [int(part["layers"] or 0) for part in parts]
    takers = [index for index, part in enumerate(parts) if not part["layers"]] or [len(parts) - 1]
    if not streams and any(parts[index] in on_gpu for index in takers):
        left = max(count_layers() + 1 - sum(counts), 0)
        for served, index in enumerate(takers):
            share = left // (len(takers) - served)
            counts[index] += share
            left -= share
    return Placement(quant, sum(count for part, count in zip(parts, counts, strict=True) if part in on_gpu))
