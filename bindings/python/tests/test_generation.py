import inspect
import json
import math
import os

import numpy as np
import pytest

import redpoll
from support import COMMAND, run, skip, softmax

PROMPTS = ["Once upon a time", "a", "Grüße aus 東京", "x" * 300]


def test_greedy_text_follows_the_logits(model):
    state, prompt = model.new_state(), model.tokenize("Once upon a time")
    completion = model.generate(prompt, max_tokens=12, temperature=0, logprobs=2)
    logits = state.eval(prompt)
    for token, entry in zip(completion.tokens, completion.logprobs, strict=True):
        assert token == entry.token == logits.argmax()
        assert [other for other, _ in entry.top] == list(np.argsort(-logits)[:2])
        assert entry.logprob == pytest.approx(math.log(softmax(logits)[token]), abs=1e-4)
        logits = state.eval([token])
    assert (len(completion.tokens), completion.finish_reason) == (12, "length")
    assert str(completion) == completion.text == model.detokenize(completion.tokens)
    assert completion.prompt_tokens == len(prompt)


@pytest.mark.parametrize("name", ["rwkv7.bin", "llama"])
def test_it_writes_what_the_command_writes(models, name):
    model = redpoll.Model(str(models / name), quant="q8_0", threads=2)
    assert "Q8_0" in model.info.weight_bytes
    flags = ["--quant", "Q8_0", "--json", "--max-tokens", 16, "--temperature", 1, "--seed", 5]
    for method, mode in [(model.generate, ["--raw"]), (model.chat, [])]:
        expected = json.loads(run(COMMAND, "run", models / name, "Hello", *flags, *mode, input=""))
        completion = method("Hello", max_tokens=16, temperature=1, seed=5)
        assert (completion.text, completion.tokens) == (expected["text"], expected["tokens"])


def test_a_prompt_is_scored(model):
    tokens = [5, 6, 7, 8]
    scores = model.generate(tokens, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    rows = model.new_state().eval(tokens[:-1], all_logits=True)
    assert [score.token for score in scores] == tokens[1:]
    expected = [math.log(softmax(row)[token]) for row, token in zip(rows, tokens[1:], strict=True)]
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=1e-4)


def test_a_batch_equals_its_items_alone(model):
    options = {"max_tokens": 10, "temperature": 1, "seed": 3}
    prompts = [*PROMPTS * 5, [1, 2, 3], np.array([4, 5])]
    assert model.generate(prompts, **options) == [model.generate(prompt, **options) for prompt in prompts]
    chats = ["Hi", [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]]
    assert model.chat(iter(chats), **options) == [model.chat(chat, **options) for chat in chats]
    assert model.generate([]) == []


def test_open_streams_advance_together(rwkv):
    short, long = (rwkv.generate("a", stream=True, max_tokens=count, ban=[0]) for count in (20, 10**6))
    short.result()
    long.close()
    assert 20 <= len(long.result().tokens) <= 22
    assert long.result().finish_reason == "cancelled"


@pytest.mark.parametrize("seed", range(8))
def test_pieces_join_to_the_completion(model, seed):
    options = {"max_tokens": 40, "temperature": 1.5, "top_p": 1, "seed": seed, "logprobs": 1, "stop": "e"}
    stream = model.chat("Hello", stream=True, **options)
    pieces = list(stream)
    whole = model.chat("Hello", **options)
    assert stream.result() == whole
    assert "".join(pieces) == "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.tokens] == whole.tokens
    assert [entry for piece in pieces for entry in piece.logprobs] == whole.logprobs
    assert list(stream) == []


def test_reasoning_is_kept_apart(rwkv):
    stream = rwkv.chat("Why?", stream=True, thinking_budget=6, max_tokens=30, seed=1, ban=[0])
    pieces = list(stream)
    assert "".join(piece.reasoning for piece in pieces) == stream.result().reasoning != ""
    assert "".join(pieces) == stream.result().text


def test_a_dropped_stream_frees_its_place(models):
    model = redpoll.Model(models / "rwkv7.bin", max_batch=1)
    next(model.generate("a", stream=True, max_tokens=10**9, ban=[0]))
    assert len(model.generate("b", max_tokens=2, ban=[0]).tokens) == 2


def test_numpy_values_and_infinite_biases_are_understood(rwkv):
    first = rwkv.generate("a", max_tokens=np.int64(1), temperature=np.float32(0)).tokens[0]
    banned = rwkv.generate("a", max_tokens=1, temperature=0, logit_bias={np.int32(first): -math.inf})
    assert banned == rwkv.generate("a", max_tokens=1, temperature=0, ban=np.array([first]), seed=None)
    assert banned.tokens != [first]


def test_the_typed_options_are_those_of_the_engine(rwkv):
    with pytest.raises(redpoll.InvalidArgumentError, match="temprature") as refusal:
        rwkv.generate("a", temprature=1)
    known = str(refusal.value).partition("the names are ")[2].split(", ")
    assert set(known) == set(inspect.get_annotations(redpoll.Options))


def test_output_follows_a_schema(model):
    fields = {"bird": {"enum": ["finch", "redpoll"]}, "sings": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for seed in range(3):
        reply = json.loads(model.chat("Name a bird.", json_schema=schema, seed=seed, max_tokens=400).text)
        assert list(reply) == ["bird", "sings"]
        assert reply["bird"] in ("finch", "redpoll") and isinstance(reply["sings"], bool)


def test_a_follow_up_hits_the_cache_unless_it_is_off(models):
    messages = [{"role": "user", "content": "A long question. " * 8}]
    for cache_bytes, hits in [(None, True), (0, False)]:
        model = redpoll.Model(models / "rwkv7.bin", cache_bytes=cache_bytes)
        first, second = (model.chat(messages, max_tokens=4, seed=1) for _ in range(2))
        assert first == second and (second.cached_tokens > 100) == hits


def test_the_cache_folder_outlives_the_model(models, tmp_path):
    def cached_tokens():
        return (
            redpoll.Model(models / "rwkv7.bin", cache_dir=tmp_path)
            .generate("x" * 600, max_tokens=1)
            .cached_tokens
        )

    assert [cached_tokens(), cached_tokens() > 0] == [0, True]


def test_role_names_reach_the_prompt(models, rwkv):
    renamed = redpoll.Model(models / "rwkv7.bin", role_names=("Q", "A"))
    saved = rwkv.chat("Hi", max_tokens=1).prompt_tokens - renamed.chat("Hi", max_tokens=1).prompt_tokens
    assert saved == len("UserAssistant") - len("QA")


def test_a_hub_name_gives_the_answers_of_transformers(fixtures):
    if os.environ.get("REDPOLL_TEST_DOWNLOADS") != "1":
        skip("REDPOLL_TEST_DOWNLOADS is not 1")
    case = json.loads((fixtures / "llama/smollm2-135m-greedy.json").read_text())[0]
    reply = redpoll.Model("HuggingFaceTB/SmolLM2-135M-Instruct").chat(case["prompt"], temperature=0)
    assert (reply.text, reply.tokens, reply.finish_reason) == (case["text"], case["tokens"], "stop")
