"""The `Llama2` class of llama2.cu's Python wrapper."""

from __future__ import annotations

from collections.abc import Iterator

from .._model import Model
from .._stream import Piece
from .._types import Path


class Llama2:
    """A Llama and its tokenizer. As in the original, `n_ctx` and `n_batch` are only stored."""

    def __init__(
        self, model_path: Path, tokenizer_path: Path = "tokenizer.bin", n_ctx: int = 0, n_batch: int = 0
    ) -> None:
        self.n_ctx, self.n_batch = n_ctx, n_batch
        self._model = Model(model_path, tokenizer=tokenizer_path)
        self._tokenizer = self._model.tokenizer
        self._bos = [] if self._tokenizer.bos is None else [self._tokenizer.bos]

    def tokenize(self, text: str, add_bos: bool = True, add_eos: bool = False) -> list[int]:
        bos, eos = self._bos if add_bos else [], self._tokenizer.eos[:1] if add_eos else []
        return [*bos, *self._tokenizer.encode(text), *eos]

    def __call__(
        self,
        prompt: str,
        max_tokens: int = 128,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.1,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
    ) -> Iterator[Piece]:
        """The pieces of the continuation, whatever `stream` is. Each is a string, and has its `logprobs`."""
        # Values out of range mean what they do in llama2.c, whose stories are separated by BOS.
        pieces = self._model.generate(
            self.tokenize(prompt),
            stream=True,
            max_tokens=self._model.info.context if max_tokens < 0 else max_tokens,
            temperature=max(temperature, 0.0),
            top_p=top_p if 0 < top_p < 1 else 1.0,
            min_p=min_p,
            typical_p=typical_p,
            logprobs=logprobs,
            frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
            repeat_penalty=repeat_penalty,
            top_k=max(top_k, 0),
            seed=42 if seed is None else seed % 2**64,
            stop_token=self._bos,
        )
        return map(_without_stray_bytes, pieces)


def _without_stray_bytes(piece: Piece) -> Piece:
    # llama2.c prints nothing for them.
    clean = Piece(piece.replace("\ufffd", ""))
    vars(clean).update(vars(piece))
    return clean
