"""The `rwkv` package's tokenizing and sampling."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from .. import _native
from .._types import Path
from .sampling import _draw
from .tokenizer_util import CompatTokenizer


@dataclass
class PIPELINE_ARGS:
    """The settings of `PIPELINE.generate`. No result depends on `chunk_len`, which is not used."""

    temperature: float = 1.0
    top_p: float = 0.85
    top_k: int = 0
    alpha_frequency: float = 0.2
    alpha_presence: float = 0.2
    alpha_decay: float = 0.996
    token_ban: Sequence[int] = field(default_factory=list)
    token_stop: Sequence[int] = field(default_factory=list)
    chunk_len: int = 256


class PIPELINE:
    """A model and a tokenizer: `rwkv_vocab_v20230424`, `20B_tokenizer.json` or another file."""

    def __init__(self, model: Any, WORD_NAME: Path) -> None:
        self.model = model
        self.tokenizer = CompatTokenizer(WORD_NAME)

    def refine_context(self, context: str) -> str:
        """Strips each line, drops the empty ones, and starts with a newline."""
        return "\n" + "\n".join(filter(None, map(str.strip, context.split("\n"))))

    def encode(self, x: str) -> list[int]:
        return self.tokenizer.encode(x)

    def decode(self, x: Iterable[int]) -> str:
        return self.tokenizer.decode(x)

    def sample_logits(
        self, logits: Any, temperature: float = 1.0, top_p: float = 0.85, top_k: int = 0
    ) -> int:
        """Draws a token. A `temperature` or a `top_p` of 0 is greedy."""
        return _draw(_sampler(temperature, top_p, top_k, ()), logits)

    def generate(
        self,
        ctx: str,
        token_count: int = 100,
        args: PIPELINE_ARGS | None = None,
        callback: Callable[[str], object] | None = None,
        state: list[Any] | None = None,
    ) -> str:
        """Continues `ctx`, and passes each piece to `callback`. Only `args.token_stop` ends it early."""
        args = args or PIPELINE_ARGS()
        sampler = _sampler(args.temperature, args.top_p, args.top_k, args.token_ban)
        tokenizer, characters = self.tokenizer._native, codecs.getincrementaldecoder("utf-8")("replace")
        unread, pieces = self.encode(ctx), []
        for _ in range(token_count):
            logits, state = self.model.forward(unread, state)
            token = _draw(sampler, logits)
            if token in args.token_stop:
                break
            sampler.penalize(tokenizer, token, args.alpha_presence, args.alpha_frequency, args.alpha_decay)
            unread = [token]
            if piece := characters.decode(tokenizer.token_bytes(token)):
                pieces.append(piece)
                if callback:
                    callback(piece)
        return "".join(pieces)


def _sampler(temperature: float, top_p: float, top_k: int, bans: Iterable[int]) -> _native.Sampler:
    return _native.Sampler(temperature, top_p, max(int(top_k), 0), [(token, -inf) for token in bans])
