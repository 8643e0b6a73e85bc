"""rwkv.cpp's wrapper of its C library, in both its older and its newer form."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_void_p
from typing import Any

from .. import _native
from .._errors import Error
from .._types import Path

QUANTIZED_FORMAT_NAMES = ("Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q8_0")
P_FLOAT = ctypes.POINTER(ctypes.c_float)
P_INT = ctypes.POINTER(ctypes.c_int32)

_BUFFERS = [c_void_p, c_void_p, c_void_p]
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "rwkv_init_from_file": (c_void_p, [c_char_p, c_uint32]),
    "rwkv_gpu_offload_layers": (c_bool, [c_void_p, c_uint32]),
    "rwkv_eval": (c_bool, [c_void_p, c_uint32, *_BUFFERS]),
    "rwkv_eval_sequence": (c_bool, [c_void_p, c_void_p, c_size_t, *_BUFFERS]),
    "rwkv_eval_sequence_in_chunks": (c_bool, [c_void_p, c_void_p, c_size_t, c_size_t, *_BUFFERS]),
    "rwkv_get_n_vocab": (c_size_t, [c_void_p]),
    "rwkv_get_n_embed": (c_size_t, [c_void_p]),
    "rwkv_get_n_layer": (c_size_t, [c_void_p]),
    "rwkv_get_state_buffer_element_count": (c_uint32, [c_void_p]),
    "rwkv_get_logits_buffer_element_count": (c_uint32, [c_void_p]),
    "rwkv_free": (None, [c_void_p]),
    "rwkv_quantize_model_file": (c_bool, [c_char_p, c_char_p, c_char_p]),
    "rwkv_get_system_info_string": (c_char_p, []),
}


class LibraryError(Error, AssertionError, ValueError):
    """rwkv.cpp's older wrappers raise `AssertionError` and its newer ones `ValueError`, so this is both."""


class RWKVContext:
    """A `struct rwkv_context *`."""

    def __init__(self, ptr: int | None) -> None:
        self.ptr = ptr


class RWKVSharedLibrary:
    """The C functions of the librwkv at a path. Buffers are passed as addresses, which nothing checks."""

    def __init__(self, shared_library_path: Path) -> None:
        self.library = ctypes.CDLL(os.fspath(shared_library_path))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self.library, name)
            function.restype, function.argtypes = result, arguments

    def _call(self, name: str, *arguments: object) -> Any:
        result = getattr(self.library, name)(*arguments)
        if not result:
            raise LibraryError(f"{name} failed; the cause is on stderr")
        return result

    def rwkv_init_from_file(
        self, model_file_path: Path, thread_count: int, offload_layers: int = 0
    ) -> RWKVContext:
        ctx = RWKVContext(self._call("rwkv_init_from_file", os.fsencode(model_file_path), _u32(thread_count)))
        try:
            if offload_layers:
                self.rwkv_gpu_offload_layers(ctx, offload_layers)
        except BaseException:
            self.rwkv_free(ctx)
            raise
        return ctx

    def rwkv_gpu_offload_layers(self, ctx: RWKVContext, gpu_layers_count: int) -> None:
        self._call("rwkv_gpu_offload_layers", ctx.ptr, _u32(gpu_layers_count))

    def rwkv_eval(
        self,
        ctx: RWKVContext,
        token: int,
        state_in_address: int | None,
        state_out_address: int | None,
        logits_out_address: int | None,
    ) -> None:
        self._call("rwkv_eval", ctx.ptr, _u32(token), state_in_address, state_out_address, logits_out_address)

    def rwkv_eval_sequence(
        self,
        ctx: RWKVContext,
        tokens: Sequence[int],
        state_in_address: int | None,
        state_out_address: int | None,
        logits_out_address: int | None,
    ) -> None:
        buffers = state_in_address, state_out_address, logits_out_address
        self._call("rwkv_eval_sequence", ctx.ptr, _u32s(tokens), len(tokens), *buffers)

    def rwkv_eval_sequence_in_chunks(
        self,
        ctx: RWKVContext,
        tokens: Sequence[int],
        chunk_size: int,
        state_in_address: int | None,
        state_out_address: int | None,
        logits_out_address: int | None,
    ) -> None:
        buffers = state_in_address, state_out_address, logits_out_address
        self._call(
            "rwkv_eval_sequence_in_chunks", ctx.ptr, _u32s(tokens), len(tokens), _u32(chunk_size), *buffers
        )

    def rwkv_get_n_vocab(self, ctx: RWKVContext) -> int:
        return int(self.library.rwkv_get_n_vocab(ctx.ptr))

    def rwkv_get_n_embed(self, ctx: RWKVContext) -> int:
        return int(self.library.rwkv_get_n_embed(ctx.ptr))

    def rwkv_get_n_layer(self, ctx: RWKVContext) -> int:
        return int(self.library.rwkv_get_n_layer(ctx.ptr))

    def rwkv_get_state_buffer_element_count(self, ctx: RWKVContext) -> int:
        return int(self.library.rwkv_get_state_buffer_element_count(ctx.ptr))

    def rwkv_get_logits_buffer_element_count(self, ctx: RWKVContext) -> int:
        return int(self.library.rwkv_get_logits_buffer_element_count(ctx.ptr))

    def rwkv_free(self, ctx: RWKVContext) -> None:
        ptr, ctx.ptr = ctx.ptr, None
        self.library.rwkv_free(ptr)

    def rwkv_quantize_model_file(
        self, model_file_path_in: Path, model_file_path_out: Path, format_name: str
    ) -> None:
        if format_name not in QUANTIZED_FORMAT_NAMES:
            raise LibraryError(
                f"the format must be one of {', '.join(QUANTIZED_FORMAT_NAMES)}, not {format_name!r}"
            )
        paths = os.fsencode(model_file_path_in), os.fsencode(model_file_path_out)
        self._call("rwkv_quantize_model_file", *paths, format_name.encode())

    def rwkv_get_system_info_string(self) -> str:
        return str(self.library.rwkv_get_system_info_string().decode())


def load_rwkv_shared_library() -> RWKVSharedLibrary:
    """The librwkv in this package, which is the same file as its native module."""
    return RWKVSharedLibrary(_native.__file__)


def _u32(value: int) -> int:
    # ctypes would wrap it around, perhaps to a valid token.
    if not 0 <= value < 2**32:
        raise LibraryError(f"{value} is out of range")
    return int(value)


def _u32s(values: Sequence[int]) -> ctypes.Array[c_uint32]:
    return (c_uint32 * len(values))(*map(_u32, values))
