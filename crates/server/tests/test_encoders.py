"""Embedding models and rerankers, against what `sentence-transformers` gave for them."""

import json

import pytest
from harness import CHAT, COMPLETIONS, EMBEDDINGS, HELLO, MESSAGES, RESPONSES, Server, error_of

RERANK = "/v1/rerank"
EMBEDDER, RERANKER = "bert-mean", "bert-rerank"


@pytest.fixture(scope="module")
def server(models):
    server = Server(models / EMBEDDER, models / RERANKER, models / "llama")
    yield server
    server.close()


def recorded(models, name):
    """The last of its texts is longer than the context."""
    return json.loads((models / name / "recorded.json").read_text())


@pytest.fixture
def pairs(models):
    record = recorded(models, RERANKER)
    return {"model": RERANKER, "query": record["query"], "documents": record["texts"], "truncate": True}


def test_vectors_through_both_clients(server, models):
    record = recorded(models, EMBEDDER)
    texts, expected = record["texts"], [pytest.approx(vector, abs=1e-4) for vector in record["results"]]
    reply = server.client.embeddings.create(model=EMBEDDER, input=texts, extra_body={"truncate": True})
    assert [item.embedding for item in reply.data] == expected
    theirs = server.ollama.embed(EMBEDDER, texts)
    assert theirs.embeddings == expected and theirs.prompt_eval_count == reply.usage.prompt_tokens
    assert server.ollama.embeddings(EMBEDDER, texts[0]).embedding == theirs.embeddings[0]


def test_scores_come_best_first(server, models, pairs):
    expected = [pytest.approx(score, abs=1e-4) for (score,) in recorded(models, RERANKER)["results"]]
    reply = server.call(RERANK, pairs).json
    results = reply["results"]
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True) and set(results[0]) == {"index", "relevance_score"}
    assert [result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])] == expected
    assert reply["model"] == RERANKER and reply["usage"]["total_tokens"] > 0

    wrapped = [{"text": text} for text in pairs["documents"]]
    best = server.call("/v2/rerank", pairs | {"documents": wrapped, "top_n": 2, "return_documents": True})
    assert best.json["results"] == [result | {"document": wrapped[result["index"]]} for result in results[:2]]


def test_a_long_text_is_refused_unless_it_may_be_cut(server, models, pairs):
    texts = recorded(models, EMBEDDER)["texts"]
    for path, body, param in (
        (EMBEDDINGS, {"model": EMBEDDER, "input": texts}, "input"),
        (EMBEDDINGS, {"model": "llama", "input": "a" * 3000}, "input"),
        (RERANK, pairs | {"truncate": None}, "documents"),
    ):
        error = error_of(server.call(path, body), 400)
        assert (error["code"], error["param"]) == ("context_length_exceeded", param)
        assert server.call(path, body | {"truncate": True}).status == 200
    assert server.call("/api/embed", {"model": EMBEDDER, "input": texts, "truncate": False}).status == 400


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"query": None}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"documents": ["a", 1]}, "documents[1]"),
        ({"documents": ["a"] * 2000, "query": " " * 3000}, "query"),
        ({"top_n": -1}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_a_faulty_request_to_rerank(server, pairs, change, param):
    assert error_of(server.call(RERANK, pairs | change), 400)["param"] == param


def test_a_model_says_what_it_is_for(server, pairs):
    kinds = {model.id: model.kind for model in server.client.models.list()}
    assert kinds == {EMBEDDER: "embedding", RERANKER: "reranker", "llama": "chat"}
    assert server.ollama.show(EMBEDDER).capabilities == ["embedding"]
    for path, body, purpose in (
        (CHAT, {"model": EMBEDDER, "messages": HELLO}, "an embedding model"),
        (COMPLETIONS, {"model": RERANKER, "prompt": "a"}, "a reranker"),
        (RESPONSES, {"model": RERANKER, "input": "a"}, "a reranker"),
        (EMBEDDINGS, {"model": RERANKER, "input": "a"}, "a reranker"),
        (RERANK, pairs | {"model": EMBEDDER}, "an embedding model"),
        (RERANK, pairs | {"model": "llama"}, "a language model"),
    ):
        error = error_of(server.call(path, body), 400)
        assert error["param"] == "model" and purpose in error["message"]
    for path in MESSAGES, "/api/chat":
        response = server.call(path, {"model": EMBEDDER, "messages": HELLO})
        assert response.status == 400 and b"an embedding model" in response.data
