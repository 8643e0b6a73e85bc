"""A conversation that remembers its turns, and the model's state after them."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _native
from ._errors import Error
from ._stream import Stream
from ._types import Completion, Messages, Options, Path

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._model import Model


class Conversation:
    """Turns with one model. `Model.conversation` and `Model.load_conversation` make one."""

    def __init__(self, model: Model, value: _native.Conversation) -> None:
        self._model = model
        # Immutable, so reading it needs no lock. Whoever replaces it holds the lock.
        self._value = value
        self._changing = threading.RLock()

    @overload
    def say(
        self, text: str | None = None, *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def say(
        self, text: str | None = None, *, stream: Literal[True], **options: Unpack[Options]
    ) -> Stream: ...
    def say(
        self, text: str | None = None, *, stream: bool = False, **options: Unpack[Options]
    ) -> Completion | Stream:
        """Adds a user's turn and the model's reply. After an exception, the conversation is as it was.

        With no `text`, the model replies to the messages as they stand, such as a tool's result.
        A streamed turn is added when the stream ends or is closed, and not if it is just dropped.
        """
        with self._changing:
            before = self._value
            native = before.say(self._model._native, text, options)

            def add_turn() -> None:
                with self._changing:
                    if self._value is not before:
                        raise Error("the conversation changed while a reply was streaming: fork it first")
                    self._value = native.take_conversation() or before

            reply = Stream(native, add_turn)
            return reply if stream else reply.result()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the opening and the turns. Replies are kept without their reasoning."""
        return list(json.loads(self._value.messages()))

    @property
    def dropped_turns(self) -> int:
        """How many of the oldest turns have been dropped to fit a Llama's context."""
        return self._value.dropped_turns()

    def extend(self, messages: Messages) -> None:
        """Adds messages, without generating anything."""
        with self._changing:
            self._value = self._value.extended(messages)

    def undo(self) -> str | None:
        """Removes the last user's turn and its reply, and returns that turn's text."""
        with self._changing:
            self._value, text = self._value.undone()
            return text

    def reset(self) -> None:
        """Goes back to the opening."""
        with self._changing:
            self._value = self._value.restarted()

    def fork(self) -> Conversation:
        """An independent conversation with the same past. No state is copied."""
        return Conversation(self._model, self._value)

    def save(self, path: Path) -> None:
        """Writes the turns and the model's state. The file appears whole or not at all."""
        self._value.save(path)

    def __copy__(self) -> Conversation:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Conversation:
        return self.fork()

    def __repr__(self) -> str:
        return f"<redpoll.Conversation of {len(self.messages)} messages>"
