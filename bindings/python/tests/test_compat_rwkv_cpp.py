"""rwkv.cpp's Python files."""

import json
import math
import re
import sys

import numpy as np
import pytest

import redpoll
from redpoll.compat import RWKVModel, get_tokenizer, load_rwkv_shared_library, sample_logits
from support import ROOT, read_safetensors, relative_error, run

library = load_rwkv_shared_library()


def test_the_library_in_the_wheel_has_every_function_of_the_header():
    names = set(re.findall(r"\b(rwkv_\w+)\(", (ROOT / "include/rwkv.h").read_text()))
    assert len(names) > 20 and [name for name in names if not hasattr(library.library, name)] == []
    assert "REDPOLL=" in library.rwkv_get_system_info_string()


@pytest.mark.parametrize("name", ["5v2-730K", "7v0-834K"])
def test_results_equal_those_of_rwkv_cpp(fixtures, name):
    expected = read_safetensors(fixtures / f"ggmf/tiny-rwkv-{name}-FP32.expected.safetensors")
    model = RWKVModel(library, str(fixtures / f"ggmf/tiny-rwkv-{name}-FP32.bin"), 1, gpu_layers_count=4)
    logits = state = None
    for token in expected["tokens"]:
        logits, state = model.eval(token, state, state, logits)
    assert relative_error(logits, expected["logits"][-1]) < 1e-4
    assert relative_error(state, expected["state"]) < 1e-4
    for method in (model.eval_sequence, model.eval_sequence_in_chunks):
        assert relative_error(method(expected["tokens"].tolist(), None, use_numpy=True)[0], logits) < 1e-5
    assert (model.n_vocab, model.n_embed * model.n_layer > 0) == (256, True)


def test_the_wrapper_takes_addresses_and_quantizes(models, tmp_path):
    library.rwkv_quantize_model_file(str(models / "rwkv7.bin"), str(tmp_path / "模型.bin"), "Q5_1")
    ctx = library.rwkv_init_from_file(str(tmp_path / "模型.bin"), 2)
    state = np.zeros(library.rwkv_get_state_buffer_element_count(ctx), np.float32)
    logits = np.zeros(library.rwkv_get_logits_buffer_element_count(ctx), np.float32)
    library.rwkv_eval(ctx, 1, None, state.ctypes.data, logits.ctypes.data)
    library.rwkv_eval_sequence(ctx, [2], state.ctypes.data, state.ctypes.data, None)
    library.rwkv_eval_sequence_in_chunks(ctx, [3, 4], 1, state.ctypes.data, None, logits.ctypes.data)
    library.rwkv_free(ctx)
    library.rwkv_free(ctx)
    model = redpoll.Model(tmp_path / "模型.bin")
    assert "Q5_1" in model.info.weight_bytes
    assert np.array_equal(logits, model.new_state().eval([1, 2, 3, 4]))


def test_failures_are_both_kinds_that_callers_catch(models):
    model = RWKVModel(library, models / "rwkv7.bin")
    logits, state = model.eval(1, None)
    frozen = state.copy()
    frozen.flags.writeable = False
    for call in [
        lambda: RWKVModel(library, "absent.bin"),
        lambda: library.rwkv_quantize_model_file("a", "b", "Q9"),
        lambda: model.eval(256, None),
        lambda: model.eval(-1, None),
        lambda: model.eval(2**32, None),
        lambda: model.eval_sequence([], None),
        lambda: model.eval(1, state[1:]),
        lambda: model.eval(1, state.astype(np.float64)),
        lambda: model.eval(1, state.repeat(2)[::2]),
        lambda: model.eval(1, state, frozen),
        lambda: model.eval(1, state, state, logits.tolist()),
        lambda: (model.free(), model.eval(1, None)),
    ]:
        with pytest.raises(ValueError) as failure:
            call()
        assert isinstance(failure.value, AssertionError)


def test_calls_are_made_without_assertions_too(models):
    program = "from redpoll.compat import *; import sys; "
    program += "print(RWKVModel(load_rwkv_shared_library(), sys.argv[1]).eval(1, None)[0].argmax())"
    expected = redpoll.Model(models / "rwkv7.bin").new_state().eval([1]).argmax()
    assert int(run(sys.executable, "-O", "-c", program, models / "rwkv7.bin")) == expected


@pytest.mark.parametrize(
    ("arguments", "weights"),
    [
        ({"top_p": 0}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_p": 0.7}, [0.5, 0.3, 0, 0]),
        # Temperature comes after top-p: before it, the third token would be cut.
        ({"top_p": 0.9, "temperature": 0.5}, [0.25, 0.09, 0.0225, 0]),
        ({"top_p": 1, "logit_bias": {0: -math.inf, 3: math.log(9)}}, [0, 0.3, 0.15, 0.45]),
        ({"temperature": 0}, [1, 0, 0, 0]),
    ],
)
def test_draws_have_the_right_frequencies(arguments, weights):
    np.random.seed(0)
    logits = np.array([*np.log([0.5, 0.3, 0.15, 0.05]), -math.inf], np.float32)
    before = logits.copy()
    counts = np.bincount([sample_logits(logits, **arguments) for _ in range(2000)], minlength=5)
    expected = np.array([*weights, 0]) / sum(weights)
    assert np.all(abs(counts / 2000 - expected) <= 4 * np.sqrt(expected * (1 - expected) / 2000))
    assert np.array_equal(logits, before)


def test_numpys_seed_repeats_the_draws():
    def draws(seed):
        np.random.seed(seed)
        return [sample_logits(np.zeros(1000), top_p=1) for _ in range(5)]

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize(
    "arguments",
    [([],), ([0, math.nan],), ([0, math.inf],), ([-math.inf],), ([0], -1), ([0], 1, 2), ([0], 1, 1, {1: 0})],
)
def test_bad_logits_and_settings_are_refused(arguments):
    with pytest.raises(redpoll.InvalidArgumentError):
        sample_logits(*arguments)


def test_both_forms_of_get_tokenizer(fixtures, monkeypatch):
    monkeypatch.chdir(fixtures / "tokenizers")
    cases = json.loads((fixtures / "tokenizers/cases.json").read_text())
    tokenizer, encode = get_tokenizer("world")
    decode, same_encode = get_tokenizer("auto", 65536)
    for case in cases:
        assert encode(case["text"]) == same_encode(case["text"]) == case["world"]
        assert tokenizer.decode(case["world"]) == decode(case["world"]) == case["text"]
    assert "\ufffd" in decode(encode("🦢")[:1])

    _, encode = get_tokenizer("auto", 50277)
    assert [encode(case["text"]) for case in cases] == [case["20b"] for case in cases]
    assert encode("<|endoftext|>") == [0]
    with pytest.raises(ValueError, match="1234"):
        get_tokenizer("auto", 1234)
