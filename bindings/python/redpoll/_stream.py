"""A reply, as it is written."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from . import _native
from ._types import Completion, Logprob, ToolCall, read_completion, read_logprob

if TYPE_CHECKING:
    from typing_extensions import Self


class Piece(str):
    """Whole characters of the answer. It is empty if it brings only something else.

    `tool_call` is a call that has begun, with no arguments yet, and `tool_arguments` is more of the latest one's.
    """

    reasoning: str
    tool_call: ToolCall | None
    tool_arguments: str
    tokens: list[int]
    logprobs: list[Logprob]

    @property
    def text(self) -> str:
        """The piece as a plain string."""
        return str(self)


class Stream(Iterator[Piece]):
    """An iterator whose pieces join to the completion. Dropping it cancels the request."""

    def __init__(self, native: _native.Stream, on_end: Callable[[], None] | None = None) -> None:
        self._native = native
        self._on_end = on_end
        self._completion: Completion | None = None
        self._ending = threading.RLock()

    def __next__(self) -> Piece:
        try:
            fields = self._native.read()
        except BaseException:
            self._abandon()
            raise
        if fields is None:
            self.result()
            raise StopIteration
        piece = Piece(fields["text"])
        piece.reasoning, piece.tokens = fields["reasoning"], fields["tokens"]
        piece.logprobs = [read_logprob(entry) for entry in fields["logprobs"]]
        call = fields["tool_call"]
        piece.tool_call = ToolCall(id=call[0], name=call[1], arguments="") if call else None
        piece.tool_arguments = fields["tool_arguments"]
        return piece

    def result(self) -> Completion:
        """Runs to the end, and returns everything, the pieces already read included."""
        with self._ending:
            if self._completion is None:
                try:
                    self._completion = read_completion(self._native.finish())
                except BaseException:
                    self._abandon()
                    raise
                on_end, self._on_end = self._on_end, None
                if on_end is not None:
                    on_end()
            return self._completion

    def cancel(self) -> None:
        """Has the stream end at the next step, with what it has. Any thread may call this."""
        self._native.cancel()

    def close(self) -> None:
        """Cancels the stream, and waits until it has ended."""
        self.cancel()
        self.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._abandon()

    def _abandon(self) -> None:
        # A traceback keeps the stream alive, and other requests would go on stepping it.
        self._on_end = None
        self.cancel()
