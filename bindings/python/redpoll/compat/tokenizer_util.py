"""rwkv.cpp's choice of tokenizer."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterable

from .. import _native
from .._errors import InvalidArgumentError
from .._types import Path

_WORLD_NAMES = ("world", "rwkv_vocab_v20230424")
_PILE_FILE = "20B_tokenizer.json"


class CompatTokenizer:
    """Calling it decodes: some of `get_tokenizer`'s callers expect that function, and some a tokenizer."""

    def __init__(self, name: Path) -> None:
        # The `tokenizers` package reads the names of control tokens in a text. World's tokenizers do not.
        self._controls = name not in _WORLD_NAMES
        if name in _WORLD_NAMES:
            self._native = _native.Tokenizer("world")
        elif name in ("20B", _PILE_FILE):
            self._native = (
                _native.Tokenizer(_PILE_FILE) if os.path.exists(_PILE_FILE) else _native.Tokenizer.pile()
            )
        else:
            self._native = _native.Tokenizer(name)

    def encode(self, text: str) -> list[int]:
        return self._native.encode(text, self._controls)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._native.decode(list(tokens))

    __call__ = decode


def get_tokenizer(
    tokenizer_name: Path = "20B", n_vocab: int | None = None
) -> tuple[CompatTokenizer, Callable[[str], list[int]]]:
    """The decoder and the encoder of `world`, `20B` or a file. `auto` chooses by `n_vocab`."""
    if tokenizer_name == "auto":
        if n_vocab not in (50_277, 65_536):
            raise InvalidArgumentError(f"no known tokenizer has {n_vocab} tokens")
        tokenizer_name = "world" if n_vocab == 65_536 else "20B"
    tokenizer = CompatTokenizer(tokenizer_name)
    return tokenizer, tokenizer.encode


def add_tokenizer_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tokenizer", nargs="?", default="auto", help="auto, world, 20B, or a tokenizer's file"
    )
