"""What one sequence remembers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _native
from ._types import Path

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ._model import Model


class State:
    """The tokens that one sequence has read. `Model.new_state` and `Model.load_state` make one."""

    def __init__(self, model: Model, native: _native.State) -> None:
        self._model = model
        self._native = native

    def eval(self, tokens: Iterable[int], *, all_logits: bool = False) -> NDArray[np.float32]:
        """Reads `tokens`, and returns the logits after the last, or a row for each.

        A call that fails leaves the state as it was.
        """
        logits = self._native.eval(self._model._native, list(tokens), all_logits)
        return logits.reshape(-1, self._model.info.vocab_size) if all_logits else logits

    @property
    def position(self) -> int:
        """Tokens read since the state was made."""
        return self._native.position()

    def fork(self) -> State:
        """An independent copy."""
        return State(self._model, self._native.copy())

    def to_numpy(self) -> NDArray[np.float32]:
        """A copy of an RWKV state, in librwkv's flat layout."""
        import numpy as np

        flat = np.empty(self._model.info.flat_state_len or 0, np.float32)
        self._native.export_flat(self._model._native, flat)
        return flat

    def save(self, path: Path) -> None:
        """Writes it to a file, which appears whole or not at all."""
        self._native.save(path)

    def __copy__(self) -> State:
        return self.fork()

    def __deepcopy__(self, memo: object) -> State:
        return self.fork()

    def __repr__(self) -> str:
        return f"<redpoll.State at position {self.position}>"
