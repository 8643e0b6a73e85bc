"""The `rwkv` package's model."""

from __future__ import annotations

import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import InvalidArgumentError, UnsupportedError
from .._model import Model
from .._types import Path
from ._strategy import read_strategy
from ._tensor import Tensor, as_floats


class RWKV:
    """An RWKV model of any version. As in the package, `.pth` may be left off its name."""

    def __init__(
        self, model: Path, strategy: str, verbose: bool = True, convert_and_save_and_exit: str | None = None
    ) -> None:
        if convert_and_save_and_exit is not None:
            raise UnsupportedError("convert_and_save_and_exit is not supported: use `redpoll convert`")
        name = os.fspath(model)
        if not os.path.isfile(name) and os.path.isfile(f"{name}.pth"):
            name += ".pth"
        placement = read_strategy(strategy, lambda: _native.layer_count(name))
        self._model = Model(name, **placement._asdict())
        info = self._model.info
        if info.flat_state_len is None:
            raise UnsupportedError(f"{name} is not an RWKV model")

        self.version = float(info.architecture.removeprefix("rwkv").removesuffix("a"))
        self.n_embd, self.n_layer = info.width, info.layers
        self.args = SimpleNamespace(
            MODEL_NAME=name,
            strategy_string=strategy,
            n_embd=info.width,
            n_layer=info.layers,
            n_head=info.heads,
            vocab_size=info.vocab_size,
        )
        # Where each array of the package's state lies in librwkv's, which has the FFN's shift first.
        width, layer_len = info.width, info.flat_state_len // info.layers
        shapes: list[tuple[int, ...]] = [(width,)] * 3
        if self.version > 4:
            shapes = [(info.heads, width // info.heads, width // info.heads)]
        layer = [
            (width, (width,)),
            *(((2 + index) * width, shape) for index, shape in enumerate(shapes)),
            (0, (width,)),
        ]
        self._layout = [
            (index * layer_len + start, shape) for index in range(info.layers) for start, shape in layer
        ]
        self._flat_len = info.flat_state_len

    def forward(
        self, tokens: int | Iterable[int], state: list[Any] | None, full_output: bool = False
    ) -> tuple[Tensor, list[Any]]:
        """The logits after the last token or after each, and the state. A given list is updated in place."""
        working = self._model.new_state(None if state is None else self._join(state))
        logits = working.eval(tokens if isinstance(tokens, Iterable) else [tokens], all_logits=full_output)
        state = [] if state is None else state
        state[:] = self._split(working.to_numpy())
        return logits.view(Tensor), state

    __call__ = forward

    def generate_zero_state(self) -> list[Any]:
        return self._split(self._model.new_state().to_numpy())

    def _split(self, flat: NDArray[np.float32]) -> list[Any]:
        parts = [Tensor(shape, np.float32, flat.data, start * flat.itemsize) for start, shape in self._layout]
        for part, place in zip(parts, self._layout, strict=True):
            vars(part).update(whole=flat, place=place)
        return parts

    def _join(self, state: list[Any]) -> NDArray[np.float32]:
        if len(state) != len(self._layout):
            raise InvalidArgumentError(f"this model's state has {len(self._layout)} arrays, not {len(state)}")
        # Usually these are still the views that `_split` made, and megabytes need not be copied.
        whole: NDArray[np.float32] | None = getattr(state[0], "whole", None)
        pairs = list(zip(state, self._layout, strict=True))
        if whole is not None and all(
            getattr(part, "whole", None) is whole and part.place is place for part, place in pairs
        ):
            return whole
        flat = np.empty(self._flat_len, np.float32)
        for index, (part, (start, shape)) in enumerate(pairs):
            values = as_floats(part)
            if values.shape != shape:
                raise InvalidArgumentError(f"state[{index}] must have the shape {shape}, not {values.shape}")
            flat[start : start + values.size] = values.reshape(-1)
        return flat
