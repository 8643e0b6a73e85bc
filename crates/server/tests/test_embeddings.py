import json
import math

import pytest
from harness import COMPLETIONS, EMBEDDINGS, ENDLESS, redpoll
from openai.types import CreateEmbeddingResponse

TEXTS = ["a finch", "a sparrow " * 40, "ß"]


def embed(server, texts, **fields):
    return server.client.embeddings.create(model="any", input=texts, **fields)


def vectors(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return [item.embedding for item in reply.data]


@pytest.mark.parametrize("pooling", ["mean", "last", "state"])
def test_vectors_are_those_of_the_command_line(rwkv, pooling):
    result = redpoll("embed", rwkv.model, "--pooling", pooling, stdin="\n".join(TEXTS))
    expected = [json.loads(line) for line in result.stdout.splitlines()]
    extra = {"extra_body": {"pooling": pooling}}
    assert vectors(embed(rwkv, TEXTS, encoding_format="float", **extra)) == expected
    # Unless it is told otherwise, the package asks for base64 and decodes it.
    for got, wanted in zip(vectors(embed(rwkv, TEXTS, **extra)), expected, strict=True):
        assert got == pytest.approx(wanted)


def test_every_form_of_input(either):
    reply = embed(either, TEXTS)
    first = vectors(reply)[0]
    assert math.hypot(*first) == pytest.approx(1)
    assert vectors(embed(either, TEXTS[0], dimensions=len(first))) == [first]
    CreateEmbeddingResponse.model_validate(either.call(EMBEDDINGS, {"input": "a"}).json)


def test_token_ids_and_usage(rwkv):
    tokens = [list(text.encode()) for text in TEXTS]
    reply = embed(rwkv, tokens)
    assert reply == embed(rwkv, TEXTS)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))
    assert vectors(embed(rwkv, tokens[0])) == vectors(reply)[:1]


def test_vectors_are_the_same_beside_a_stream(rwkv):
    alone = embed(rwkv, TEXTS)
    with rwkv.begin(COMPLETIONS, ENDLESS):
        rwkv.wait_for(choices_running=1)
        assert embed(rwkv, TEXTS) == alone


def test_a_long_one_holds_up_nobody_and_ends_with_its_client(rwkv):
    with rwkv.begin(EMBEDDINGS, {"input": "a" * 3_000_000}):
        rwkv.wait_for(embeddings_pending=1)
        assert rwkv.chat().choices and embed(rwkv, "a").data
        rwkv.wait_for(embeddings_pending=1)
    # The worker serves this only after it has looked at the long one again.
    rwkv.complete(extra={"ignore_eos": True})
    assert rwkv.metrics()["embeddings_pending"] == 0
