"""Arrays for programs that were written for PyTorch's tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Tensor(np.ndarray[Any, np.dtype[np.float32]]):
    """A NumPy array with the few methods that such programs call on logits and states."""

    def numpy(self) -> NDArray[np.float32]:
        return self.view(np.ndarray)

    def clone(self) -> Tensor:
        return self.copy()

    def to(self, *_: object, **__: object) -> Tensor:
        """It stays where and what it is."""
        return self

    cpu = detach = float = to


def as_array(tensor: Any) -> Any:
    """NumPy's view of a tensor, whether ours or PyTorch's. Anything else stays as it is."""
    return tensor.detach().numpy() if hasattr(tensor, "detach") else tensor


def as_floats(values: Any) -> NDArray[np.float32]:
    """Contiguous floats, copied only if need be."""
    if hasattr(values, "detach"):
        values = as_array(values.float().cpu())
    floats: NDArray[np.float32] = np.require(values, np.float32, ["C", "A"])
    return floats
