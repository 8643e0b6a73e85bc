import os
import signal
import time

import numpy as np
import pyarrow as pa
import pytest
import ray

import redpoll.ray
from redpoll.ray._data import Embed, Generate
from redpoll.ray._recipe import Recipe
from redpoll.ray._sizing import fit


def test_killing_a_worker_loses_no_row_and_changes_none(models, rwkv, actors, tmp_path):
    rows = [{"id": number, "prompt": f"Story {number}: " + "é" * number} for number in range(96)]
    options = {"max_tokens": 200, "temperature": 1, "seed": 7, "ban": [0]}
    killed = tmp_path / "killed"

    def hold_back_the_last_rows(row):
        while row["id"] >= 88 and not killed.exists():
            time.sleep(0.05)
        return row

    dataset = ray.data.from_items(rows, override_num_blocks=24).map(hold_back_the_last_rows)
    job = redpoll.ray.generate(dataset, models / "rwkv7.bin", threads=1, actors=2, batch_size=4, **options)

    results, victim = [], None
    for row in job.iter_rows():
        results.append(row)
        if victim is None:
            victim, other = actors("MapWorker")
            os.kill(victim["Pid"], signal.SIGKILL)
            killed.touch()
    assert victim["Address"]["NodeID"] != other["Address"]["NodeID"]
    assert ray._private.state.actors(victim["ActorID"])["NumRestarts"] == 1

    results.sort(key=lambda row: row["id"])
    expected = rwkv.generate([row["prompt"] for row in rows], **options)
    assert [(row["id"], row["prompt"]) for row in results] == [(row["id"], row["prompt"]) for row in rows]
    assert [
        (row["completion"], list(row["tokens"]), row["finish_reason"], row["error"]) for row in results
    ] == [(one.text, one.tokens, one.finish_reason, None) for one in expected]


def test_embeddings_equal_those_of_one_process(models, llama):
    texts = [f"Text {number}" for number in range(30)] + [None, "x" * 3000]
    dataset = ray.data.from_items(
        [{"id": index, "text": text} for index, text in enumerate(texts)], override_num_blocks=4
    )
    rows = redpoll.ray.embed(dataset, models / "llama", pooling="last", batch_size=8).take_all()
    rows.sort(key=lambda row: row["id"])
    assert np.array_equal([row["embedding"] for row in rows[:30]], llama.embed(texts[:30], pooling="last"))
    assert [row["error"] is None for row in rows] == [True] * 30 + [False] * 2
    assert rows[-1]["embedding"] is None and "2048" in rows[-1]["error"]


# Starting actors takes seconds, so the rest call what an actor runs.


def test_a_long_text_is_cut_when_asked(models, llama):
    worker = Embed(Recipe(models / "llama", {"context": 4}), "text", "", "mean", True)
    [row] = worker(pa.table({"text": ["redpoll"]})).to_pylist()
    assert np.array_equal(row["embedding"], llama.embed("redp"))


def test_a_bad_row_stops_no_other(models, llama):
    options = {"max_tokens": 4, "seed": 1, "logprobs": 0}
    chats = [[{"role": "user", "content": "Hi"}], [{"role": "king", "content": "Hi"}], None]
    worker = Generate(Recipe(models / "llama", {}), "messages", "new_", True, options)
    good, wrong_role, missing = worker(pa.table({"messages": chats})).to_pylist()
    expected = llama.chat("Hi", **options)
    assert (good["new_completion"], good["new_error"]) == (expected.text, None)
    assert good["new_logprobs"] == [entry.logprob for entry in expected.logprobs]
    assert wrong_role["new_completion"] is None and "king" in wrong_role["new_error"] and missing["new_error"]


def test_a_row_that_fails_midway_gets_an_error(models):
    options = {"json_schema": {"const": "a"}, "ban": [ord("a")]}
    worker = Generate(Recipe(models / "rwkv7.bin", {}), "prompt", "", False, options)
    (row,) = worker(pa.table({"prompt": ["Hi"]})).to_pylist()
    assert row["completion"] is None and "no token" in row["error"]


def test_a_mistake_in_the_job_stops_it(models):
    recipe, table = Recipe(models / "rwkv7.bin", {}), pa.table({"text": ["a"], "error": ["b"]})
    for worker, cause in [
        (Generate(recipe, "text", "new_", False, {"top_p": 2}), "top_p"),
        (Generate(recipe, "prompt", "new_", False, {}), "no column 'prompt'"),
        (Embed(recipe, "text", "new_", "max"), "max"),
        (Embed(recipe, "text", "", "mean"), "'error' already"),
    ]:
        with pytest.raises(redpoll.InvalidArgumentError, match=cause):
            worker(table)


@pytest.mark.parametrize(
    ("copies", "threads", "cpus", "expected"),
    [
        (None, None, [16, 8], (2, 0, 7)),
        (None, None, [1], (1, 0, 0)),
        (4, None, [16, 16], (4, 8, 7)),
        (None, 4, [8, 8], (3, 4, 4)),
        (None, 4, [10, 10], (4, 4, 4)),
        (None, 4, [4], (1, 4, 3)),
    ],
)
def test_defaults_leave_a_cpu_for_reading(copies, threads, cpus, expected):
    assert fit(copies, threads, cpus) == expected
