"""rwkv.cpp's model class."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._types import Path
from ._tensor import Tensor, as_array
from .rwkv_cpp_shared_library import LibraryError, RWKVContext, RWKVSharedLibrary


class RWKVModel:
    """An RWKV model whose caller holds the states. Buffers are NumPy arrays or PyTorch's CPU tensors.

    Each `eval` returns the logits and the state, in `logits_out` and `state_out` if those are given. New
    ones are always NumPy arrays, whatever `use_numpy` says.
    """

    _ctx: RWKVContext | None = None

    def __init__(
        self,
        shared_library: RWKVSharedLibrary,
        model_path: Path,
        thread_count: int = 0,
        gpu_layer_count: int = 0,
        *,
        gpu_layers_count: int | None = None,
    ) -> None:
        # Another thread must not free the context in the middle of a call.
        self._in_use = threading.RLock()
        self._library = library = shared_library
        layers = gpu_layer_count if gpu_layers_count is None else gpu_layers_count
        self._ctx = ctx = library.rwkv_init_from_file(model_path, thread_count, layers)
        self.n_vocab = library.rwkv_get_n_vocab(ctx)
        self.n_embed = library.rwkv_get_n_embed(ctx)
        self.n_layer = library.rwkv_get_n_layer(ctx)
        self._state_len = library.rwkv_get_state_buffer_element_count(ctx)

    def eval(
        self,
        token: int,
        state_in: Any,
        state_out: Any = None,
        logits_out: Any = None,
        use_numpy: bool = False,
    ) -> tuple[Any, Any]:
        return self.eval_sequence([token], state_in, state_out, logits_out)

    def eval_sequence(
        self,
        tokens: Sequence[int],
        state_in: Any,
        state_out: Any = None,
        logits_out: Any = None,
        use_numpy: bool = False,
    ) -> tuple[Any, Any]:
        if state_out is None:
            state_out = Tensor(self._state_len, np.float32)
        if logits_out is None:
            logits_out = Tensor(self.n_vocab, np.float32)
        addresses = (
            None if state_in is None else _address("state_in", state_in, self._state_len, writes=False),
            _address("state_out", state_out, self._state_len, writes=True),
            _address("logits_out", logits_out, self.n_vocab, writes=True),
        )
        with self._in_use:
            self._library.rwkv_eval_sequence(self._context(), tokens, *addresses)
        return logits_out, state_out

    def eval_sequence_in_chunks(
        self,
        tokens: Sequence[int],
        state_in: Any,
        state_out: Any = None,
        logits_out: Any = None,
        chunk_size: int = 16,
        use_numpy: bool = False,
    ) -> tuple[Any, Any]:
        """The engine chooses its own chunks, and no result depends on them."""
        if chunk_size <= 0:
            raise LibraryError(f"chunk_size cannot be {chunk_size}")
        return self.eval_sequence(tokens, state_in, state_out, logits_out)

    def gpu_offload_layers(self, layer_count: int) -> None:
        with self._in_use:
            self._library.rwkv_gpu_offload_layers(self._context(), layer_count)

    def free(self) -> None:
        with self._in_use:
            ctx, self._ctx = self._context(), None
            self._library.rwkv_free(ctx)

    def __del__(self) -> None:
        if self._ctx is not None:
            self.free()

    def _context(self) -> RWKVContext:
        if self._ctx is None:
            raise LibraryError("the model has been freed")
        return self._ctx


def _address(name: str, buffer: Any, length: int, *, writes: bool) -> int:
    array = as_array(buffer)
    fits = isinstance(array, np.ndarray) and array.dtype == np.float32 and array.shape == (length,)
    if not (fits and array.flags.c_contiguous):
        raise LibraryError(f"{name} must be a contiguous float32 array of shape ({length},)")
    if writes and not array.flags.writeable:
        raise LibraryError(f"{name} is read-only")
    return int(array.ctypes.data)
