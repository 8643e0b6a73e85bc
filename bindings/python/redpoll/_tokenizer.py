"""Text to token ids and back."""

from __future__ import annotations

from collections.abc import Iterable

from . import _native
from ._types import Path


class Tokenizer:
    """`world` or `bytes`, which are built in, or else a tokenizer file or a folder with one."""

    def __init__(self, name: Path) -> None:
        self._native = _native.Tokenizer(name)

    @classmethod
    def _wrap(cls, native: _native.Tokenizer) -> Tokenizer:
        tokenizer = cls.__new__(cls)
        tokenizer._native = native
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Encodes plain text: there is no BOS, and the name of a control token is only its characters."""
        return self._native.encode(text, False)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of a whole sequence, with U+FFFD for invalid bytes. Control tokens have none."""
        return self._native.decode(list(tokens))

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token adds to a text. They need not be whole characters."""
        return self._native.token_bytes(token)

    @property
    def bos(self) -> int | None:
        """The token that starts a text."""
        return self._native.bos()

    @property
    def eos(self) -> list[int]:
        """Every token that ends a text or a turn, the usual one first."""
        return self._native.eos()
