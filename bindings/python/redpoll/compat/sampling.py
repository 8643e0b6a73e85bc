"""rwkv.cpp's sampler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _native
from ._tensor import as_floats


def sample_logits(
    out: Any, temperature: float = 1.0, top_p: float = 0.8, logit_bias: Mapping[int, float] | None = None
) -> int:
    """Draws a token, and leaves `out` as it is. A `temperature` of 0 is greedy; a `top_p` of 0 keeps all."""
    return _draw(_native.Sampler(temperature, top_p or 1.0, 0, list((logit_bias or {}).items())), out)


def _draw(sampler: _native.Sampler, logits: Any) -> int:
    # The originals use NumPy's global generator, so `numpy.random.seed` makes their draws repeatable.
    return sampler.sample(as_floats(logits).reshape(-1), int(np.random.randint(2**64, dtype=np.uint64)))
