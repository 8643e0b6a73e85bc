import copy
import json

import numpy as np
import pytest

import redpoll
from support import read_safetensors, relative_error


@pytest.mark.parametrize("version", ["v4", "v5", "v6", "v7"])
def test_logits_and_state_equal_the_rwkv_package(fixtures, version):
    expected = read_safetensors(fixtures / f"pth/rwkv-{version}.expected.safetensors")
    model = redpoll.Model(fixtures / f"pth/rwkv-{version}.pth")
    state = model.new_state()
    logits = state.eval(expected["tokens"], all_logits=True)
    assert (logits.dtype, logits.shape) == (np.float32, expected["logits"].shape)
    assert relative_error(logits, expected["logits"]) < 1e-5
    assert relative_error(state.to_numpy(), expected["state"]) < 1e-5
    resumed = model.new_state(expected["state"])
    assert relative_error(state.eval([1]), resumed.eval([1])) < 1e-5


def test_logits_do_not_depend_on_how_tokens_are_cut(model):
    tokens = np.random.default_rng(0).integers(0, 256, 600)
    rows = model.new_state().eval(tokens, all_logits=True)
    state = model.new_state()
    for start, end in [(0, 1), (1, 257), (257, 600)]:
        assert np.array_equal(state.eval(tokens[start:end]), rows[end - 1])
        assert state.position == end


def test_forks_and_files_go_on_alike(model, tmp_path):
    state = model.new_state()
    state.eval([1, 2, 3])
    state.save(tmp_path / "状态")
    others = [state.fork(), copy.copy(state), copy.deepcopy(state), model.load_state(tmp_path / "状态")]
    expected = state.eval([4])
    assert all(np.array_equal(other.eval([4]), expected) for other in others)


def test_a_state_passes_through_numpy(rwkv, llama):
    state = rwkv.new_state()
    state.eval([1, 2, 3])
    flat = state.to_numpy()
    assert flat.shape == (rwkv.info.flat_state_len,)
    expected = state.eval([4])
    for given in (flat, flat.astype(np.float64), flat.repeat(2)[::2], flat.tolist()):
        assert np.array_equal(rwkv.new_state(given).eval([4]), expected)
    with pytest.raises(redpoll.InvalidArgumentError, match="only RWKV"):
        llama.new_state().to_numpy()


@pytest.mark.parametrize("length", [3, 600])
def test_a_refused_call_changes_nothing(model, length):
    state = model.new_state()
    with pytest.raises(redpoll.InvalidArgumentError, match="999"):
        state.eval([1] * length + [999])
    assert np.array_equal(state.eval([1]), model.new_state().eval([1]))


def test_embeddings(model):
    texts = ["a finch", "x" * 700, "a sparrow"]
    for pooling in ("mean", "last"):
        vectors = model.embed(texts, pooling=pooling)
        assert (vectors.dtype, vectors.shape) == (np.float32, (3, model.info.width))
        assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
        assert np.array_equal(vectors, [model.embed(text, pooling=pooling) for text in texts])
    assert not np.allclose(vectors, model.embed(texts))
    assert model.embed([]).shape == (0, model.info.width)


def test_the_state_is_an_embedding(rwkv):
    state = rwkv.new_state()
    state.eval([7, 8, 9])
    assert np.array_equal(rwkv.embed([7, 8, 9], pooling="state"), state.to_numpy())


def test_tokens_equal_the_rwkv_package(fixtures, models):
    model, world = redpoll.Model(models / "world.bin"), redpoll.Tokenizer("world")
    for case in json.loads((fixtures / "tokenizers/cases.json").read_text()):
        assert model.tokenize(case["text"]) == world.encode(case["text"]) == case["world"]
        assert model.detokenize(case["world"]) == case["text"]
        assert b"".join(map(world.token_bytes, case["world"])) == case["text"].encode()
    assert world.eos == [0]
