"""A loaded model."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _native
from ._conversation import Conversation
from ._errors import InvalidArgumentError
from ._state import State
from ._stream import Stream
from ._tokenizer import Tokenizer
from ._types import Completion, Messages, ModelInfo, Options, Path, Pooling, Prompt

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray
    from typing_extensions import Unpack


class Model:
    """A language model. Any number of threads may use it, and their requests run in one batch.

    Args:
        name: A file, a folder, a short name, or `OWNER/REPO[:TYPE]` on the Hugging Face hub.
        gpu_layers: How many layers run on a GPU, or `"all"`. By default none, or all if `gpu` is given.
        lora: A LoRA file to merge, or a list of files and `(file, alpha)` pairs.
        role_names: The user's and the assistant's names. Messages are then written as `Name: text`.
        cache_dir: A folder that keeps the states of recent prompts over restarts.

    `docs/options.md` describes the other keywords. One that is `None` has its default.
    """

    def __init__(
        self,
        name: Path,
        *,
        quant: str | None = None,
        threads: int | None = None,
        gpu_layers: int | Literal["all"] | None = None,
        gpu: str | None = None,
        lora: Path | Sequence[Path | tuple[Path, float]] | None = None,
        tuned_state: Path | None = None,
        tokenizer: Path | None = None,
        role_names: tuple[str, str] | Mapping[str, str] | None = None,
        chat_template: str | None = None,
        context: int | None = None,
        memory: int | str | None = None,
        speculate: bool | None = None,
        draft: Path | None = None,
        max_batch: int = 16,
        cache_bytes: int | None = None,
        cache_dir: Path | None = None,
        cache_dir_bytes: int | None = None,
    ) -> None:
        if role_names is not None and not isinstance(role_names, Mapping):
            role_names = dict(zip(("user", "assistant"), role_names, strict=True))
        options = {
            "quant": quant,
            "threads": threads,
            "gpu_layers": gpu_layers,
            "gpu": gpu,
            "role_names": role_names,
            "chat_template": chat_template,
            "context": context,
            "memory": memory,
            "speculate": speculate,
            "draft": None if draft is None else os.fspath(draft),
            "max_batch": max_batch,
            "cache_bytes": cache_bytes,
            "cache_folder_bytes": cache_dir_bytes,
        }
        files = [lora] if isinstance(lora, str | os.PathLike) else lora or []
        loras = [item if isinstance(item, tuple) else (item, None) for item in files]
        self._name = os.fspath(name)
        self._native = _native.Model(name, options, loras, tuned_state, tokenizer, cache_dir)
        self.info = ModelInfo(**json.loads(self._native.info()))

    # A string is also an iterable of strings, but is never a batch.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def generate(self, prompt: Prompt, *, stream: Literal[True], **options: Unpack[Options]) -> Stream: ...
    @overload
    def generate(
        self, prompt: Iterable[Prompt], *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> list[Completion]: ...
    def generate(
        self, prompt: Prompt | Iterable[Prompt], *, stream: bool = False, **options: Unpack[Options]
    ) -> Completion | Stream | list[Completion]:
        """Continues raw text, or token ids. A list of those runs as one batch, and gives a list."""
        return self._run(prompt, False, stream, options)

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: str | Messages, *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: str | Messages, *, stream: Literal[True], **options: Unpack[Options]
    ) -> Stream: ...
    @overload
    def chat(
        self,
        messages: Iterable[str | Messages],
        *,
        stream: Literal[False] = False,
        **options: Unpack[Options],
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: str | Messages | Iterable[str | Messages],
        *,
        stream: bool = False,
        **options: Unpack[Options],
    ) -> Completion | Stream | list[Completion]:
        """Replies to messages, each a `role` and a `content`. A string is one message from the user.

        A list of such conversations runs as one batch, and gives a list.
        """
        return self._run(messages, True, stream, options)

    def _run(
        self, given: object, is_chat: bool, stream: bool, options: Options
    ) -> Completion | Stream | list[Completion]:
        prompts, is_batch = _split(given, Mapping if is_chat else Integral | Mapping)
        if not is_batch:
            reply = self._submit(prompts[0], is_chat, options)
            return reply if stream else reply.result()
        if stream:
            raise InvalidArgumentError(
                "a stream has one prompt; streams that are open together share a batch"
            )
        replies: list[Stream] = []
        try:
            for index, prompt in enumerate(prompts):
                try:
                    replies.append(self._submit(prompt, is_chat, options))
                except InvalidArgumentError as error:
                    raise type(error)(f"item {index} of the batch: {error}") from None
            return [reply.result() for reply in replies]
        except BaseException:
            for reply in replies:
                reply.cancel()
            raise

    def _submit(self, prompt: object, is_chat: bool, options: Options) -> Stream:
        if is_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return Stream(self._native.submit(prompt, is_chat, options))

    def embed(
        self, text: Prompt | Iterable[Prompt], *, pooling: Pooling = "mean", truncate: bool = False
    ) -> NDArray[np.float32]:
        """A vector for a text, or a row for each of a list. `truncate` cuts one that is too long.

        An embedding model pools as it was trained to. For other models, `mean` and `last` pool the final
        hidden states, and have length 1, and `state` is RWKV's whole state.
        """
        texts, is_batch = _split(text, Integral)
        vectors = self._native.embed(texts, pooling, truncate)
        return vectors if is_batch else vectors[0]

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """A reranker's score for each document, in their order: the higher, the better it answers `query`.

        `truncate` cuts a pair that is too long.
        """
        return self._native.rerank(query, documents, truncate)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. It is found on first use, so logits alone need none."""
        return Tokenizer._wrap(self._native.tokenizer())

    def tokenize(self, text: str) -> list[int]:
        """The tokens of plain text, with no BOS."""
        return self.tokenizer.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """The text of tokens."""
        return self.tokenizer.decode(tokens)

    def conversation(
        self, system: str | None = None, *, examples: Messages = (), after: State | None = None
    ) -> Conversation:
        """Starts a conversation. Its `system` message and `examples` are never undone, reset or dropped.

        With `after`, the turns are read after a copy of that state instead of the model's initial one.
        """
        opening = [*([{"role": "system", "content": system}] if system else []), *examples]
        return Conversation(
            self, _native.Conversation(self._native, opening, after._native if after else None)
        )

    def load_conversation(self, path: Path) -> Conversation:
        """Reads a file from `Conversation.save`. One that is damaged, or has other weights, is refused."""
        return Conversation(self, _native.Conversation.load(self._native, path))

    def new_state(self, flat: ArrayLike | None = None) -> State:
        """The state before any token, or the RWKV state that `flat` has in librwkv's layout."""
        native = _native.State(self._native)
        if flat is not None:
            import numpy as np

            native.import_flat(self._native, np.require(flat, np.float32, ["C", "A"]).reshape(-1))
        return State(self, native)

    def load_state(self, path: Path) -> State:
        """Reads a file from `State.save`. One that is damaged, or has other weights, is refused."""
        return State(self, _native.State.load(self._native, path))

    def __repr__(self) -> str:
        return (
            f"<redpoll.Model {self._name!r}: {self.info.architecture}, {self.info.parameters:,} parameters>"
        )


def _split(value: Any, part: type | UnionType) -> tuple[list[Any], bool]:
    """The inputs in `value`, and whether it is a batch. One input is a string, or a list of `part`s."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value], False
    items = list(value)
    return ([items], False) if items and isinstance(items[0], part) else (items, True)
