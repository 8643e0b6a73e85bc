"""Generation and embedding over a Ray Data dataset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from .._errors import BadFileError, InvalidArgumentError
from .._stream import Stream
from .._types import Completion, Options, Path, Pooling
from ._recipe import Recipe
from ._sizing import size

if TYPE_CHECKING:
    from ray.data import Dataset
    from typing_extensions import TypedDict, Unpack

    class Job(TypedDict, total=False):
        column: str
        prefix: str
        actors: int | None
        threads: int | None
        batch_size: int
        load: Mapping[str, Any] | None
        ray_options: Mapping[str, Any] | None

    class GenerationJob(Job, Options, total=False):
        pass


_JOB_NAMES = ("column", "prefix", "actors", "threads", "batch_size", "load", "ray_options")


def generate(dataset: Dataset, model: Path, **settings: Unpack[GenerationJob]) -> Dataset:
    """Continues the raw text or token ids of each row, as `Model.generate` does.

    Adds the columns `completion`, `reasoning`, `tokens`, `finish_reason` and `error`. The keyword arguments
    are those of a request, and:

    Args:
        column: The input; `prompt` by default.
        prefix: Goes before the names of the new columns.
        actors: Copies of the model; by default one for each node.
        threads: Threads of each, and the CPUs that it reserves; by default its share of a node.
        batch_size: Rows that an actor takes at once.
        load: Arguments of `Model`, such as `quant`.
        ray_options: Arguments of `Dataset.map_batches`, such as `num_gpus`.
    """
    return _generate(dataset, model, dict(settings), is_chat=False)


def chat(dataset: Dataset, model: Path, **settings: Unpack[GenerationJob]) -> Dataset:
    """As `generate`, but replies to each row's messages. A string is one message from the user."""
    return _generate(dataset, model, dict(settings), is_chat=True)


def embed(
    dataset: Dataset,
    model: Path,
    *,
    pooling: Pooling = "mean",
    truncate: bool = False,
    **settings: Unpack[Job],
) -> Dataset:
    """Adds the columns `embedding` and `error`. The input is `text` by default; see `generate` for the rest."""
    job: dict[str, Any] = {"column": "text", **settings}
    return _map(dataset, model, Embed, (pooling, truncate), **job)


def _generate(dataset: Dataset, model: Path, settings: dict[str, Any], *, is_chat: bool) -> Dataset:
    job = {name: settings.pop(name) for name in _JOB_NAMES if name in settings}
    return _map(dataset, model, Generate, (is_chat, settings), **job)


def _map(
    dataset: Dataset,
    model: Path,
    worker: type[Worker],
    arguments: tuple[Any, ...],
    *,
    column: str = "prompt",
    prefix: str = "",
    actors: int | None = None,
    threads: int | None = None,
    batch_size: int = 64,
    load: Mapping[str, Any] | None = None,
    ray_options: Mapping[str, Any] | None = None,
) -> Dataset:
    from ray.data import ActorPoolStrategy

    sizing = size(actors, threads)
    settings = {
        "batch_size": batch_size,
        "compute": ActorPoolStrategy(size=sizing.copies),
        "num_cpus": sizing.cpus,
        **(ray_options or {}),
    }
    constructor = (Recipe(model, {"threads": sizing.threads, **(load or {})}), column, prefix, *arguments)
    return dataset.map_batches(worker, fn_constructor_args=constructor, batch_format="pyarrow", **settings)


class Worker:
    """Adds columns to batches. A row that the model cannot take gets an `error`, and stops no other."""

    def __init__(self, recipe: Recipe, column: str, prefix: str) -> None:
        self.model = recipe.load()
        self.column, self.prefix = column, prefix

    def __call__(self, batch: pa.Table) -> pa.Table:
        if self.column not in batch.column_names:
            raise InvalidArgumentError(
                f"there is no column {self.column!r}, only {', '.join(batch.column_names)}"
            )
        for name, values in self.columns(batch[self.column].to_pylist()).items():
            if self.prefix + name in batch.column_names:
                raise InvalidArgumentError(f"there is a column {self.prefix + name!r} already: pass a prefix")
            batch = batch.append_column(self.prefix + name, values)
        return batch

    def columns(self, inputs: list[Any]) -> dict[str, pa.Array]:
        raise NotImplementedError


class Generate(Worker):
    def __init__(self, recipe: Recipe, column: str, prefix: str, is_chat: bool, options: Options) -> None:
        super().__init__(recipe, column, prefix)
        self.is_chat, self.options = is_chat, options

    def columns(self, inputs: list[Any]) -> dict[str, pa.Array]:
        # Wrong options would fail every row, so they stop the job instead.
        self._submit("a").cancel()
        replies = [self._try_submit(prompt) for prompt in inputs]
        results = [_try_result(reply) if isinstance(reply, Stream) else reply for reply in replies]

        def column(read: Any, dtype: pa.DataType) -> pa.Array:
            return pa.array(
                [read(result) if isinstance(result, Completion) else None for result in results], dtype
            )

        columns = {
            "completion": column(lambda result: result.text, pa.string()),
            "reasoning": column(lambda result: result.reasoning, pa.string()),
            "tokens": column(lambda result: result.tokens, pa.list_(pa.int32())),
            "finish_reason": column(lambda result: result.finish_reason, pa.string()),
        }
        for name in ("logprobs", "prompt_logprobs"):
            if self.options.get(name) is not None:
                columns[name] = column(
                    lambda result, name=name: [entry.logprob for entry in getattr(result, name)],
                    pa.list_(pa.float64()),
                )
        if self.options.get("tools"):
            call = pa.struct([(name, pa.string()) for name in ("id", "name", "arguments")])
            columns["tool_calls"] = column(lambda result: [*map(asdict, result.tool_calls)], pa.list_(call))
        return {**columns, "error": _errors(results)}

    def _submit(self, prompt: Any) -> Stream:
        return self.model._submit(prompt, self.is_chat, self.options)

    def _try_submit(self, prompt: Any) -> Stream | InvalidArgumentError:
        try:
            return self._submit(prompt)
        except InvalidArgumentError as error:
            return error


class Embed(Worker):
    def __init__(
        self, recipe: Recipe, column: str, prefix: str, pooling: Pooling, truncate: bool = False
    ) -> None:
        super().__init__(recipe, column, prefix)
        self.pooling, self.truncate = pooling, truncate

    def columns(self, inputs: list[Any]) -> dict[str, pa.Array]:
        # A wrong pooling would fail every row, so it stops the job instead.
        self.model.embed([], pooling=self.pooling)
        results = self._embed(inputs)
        vectors = [None if isinstance(result, Exception) else result for result in results]
        return {"embedding": pa.array(vectors, pa.large_list(pa.float32())), "error": _errors(results)}

    def _embed(self, texts: list[Any]) -> list[Any]:
        try:
            return list(self.model._native.embed(texts, self.pooling, self.truncate))
        except InvalidArgumentError as error:
            # Texts are checked before any is read, so halving finds the bad ones cheaply.
            half = len(texts) // 2
            return self._embed(texts[:half]) + self._embed(texts[half:]) if half else [error]


def _try_result(reply: Stream) -> Completion | Exception:
    """A row can also fail midway, as at a schema's dead end or at NaN logits. A device's failure is no row's."""
    try:
        return reply.result()
    except (InvalidArgumentError, BadFileError) as error:
        return error


def _errors(results: Sequence[object]) -> pa.Array:
    return pa.array(
        [str(result) if isinstance(result, Exception) else None for result in results], pa.string()
    )
