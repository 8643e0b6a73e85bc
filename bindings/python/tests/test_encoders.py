"""Embedding models and rerankers, against what `sentence-transformers` recorded."""

import json

import numpy as np
import pytest

import redpoll
from support import relative_error


def load(folder):
    return redpoll.Model(folder, threads=1), json.loads((folder / "recorded.json").read_text())


def test_an_embedding_model_pools_in_its_own_way(models):
    model, recorded = load(models / "bert-mean")
    vectors = model.embed(recorded["texts"], truncate=True)
    assert relative_error(vectors, recorded["results"]) < 2e-5
    assert np.array_equal(model.embed(recorded["texts"][1]), vectors[1])
    with pytest.raises(redpoll.ContextFullError, match="text 3"):
        model.embed(recorded["texts"])
    for call in (lambda: model.embed("a", pooling="last"), lambda: model.rerank("a", ["b"]), model.new_state):
        with pytest.raises(redpoll.InvalidArgumentError, match="embedding model"):
            call()


def test_a_reranker_scores_each_document(models):
    model, recorded = load(models / "bert-rerank")
    scores = model.rerank(recorded["query"], iter(recorded["texts"]), truncate=True)
    assert (scores.dtype, scores.shape, model.rerank("a", []).shape) == (np.float32, (4,), (0,))
    assert relative_error(scores, np.ravel(recorded["results"])) < 2e-5
    with pytest.raises(redpoll.ContextFullError, match="document 3"):
        model.rerank(recorded["query"], recorded["texts"])
    for query, documents, cause in [("a", "b", "documents"), ("a", [1], "documents"), (None, ["b"], "query")]:
        with pytest.raises(redpoll.InvalidArgumentError, match=cause):
            model.rerank(query, documents)


def test_a_language_model_can_cut_a_text_too(models):
    model = redpoll.Model(models / "llama", context=8, threads=1)
    assert np.array_equal(model.embed("a redpoll", truncate=True), model.embed("a redpol"))
