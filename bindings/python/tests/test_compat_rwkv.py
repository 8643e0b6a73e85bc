"""The `rwkv` package."""

import copy
import pickle

import numpy as np
import pytest

import redpoll
from redpoll.compat import PIPELINE, PIPELINE_ARGS, RWKV
from redpoll.compat._strategy import read_strategy
from support import read_safetensors, relative_error

WORLD = "rwkv_vocab_v20230424"


@pytest.mark.parametrize("version", ["v4", "v5", "v6", "v6-tuned", "v7", "v7a"])
def test_forward_equals_the_package(fixtures, version):
    expected = read_safetensors(fixtures / f"pth/rwkv-{version}.expected.safetensors")
    model = RWKV(model=str(fixtures / f"pth/rwkv-{version}"), strategy="cpu fp32")
    tokens = expected["tokens"].tolist()
    first, state = model.forward(tokens[0], None)
    rest, same_list = model.forward(tokens[1:], state, full_output=True)
    assert same_list is state
    assert relative_error(np.vstack([first.detach().cpu().numpy(), rest]), expected["logits"]) < 1e-5

    # The fixture is in librwkv's order, which has each layer's last array first.
    count, heads = len(state) // model.args.n_layer, model.args.n_head
    layers = [state[start : start + count] for start in range(0, len(state), count)]
    flat = np.concatenate([part.ravel() for *front, last in layers for part in (last, *front)])
    assert relative_error(flat, expected["state"]) < 1e-5
    width = model.args.n_embd
    middle = [(width,)] * 3 if version == "v4" else [(heads, width // heads, width // heads)]
    assert [part.shape for part in layers[0]] == [(width,), *middle, (width,)]


@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_every_way_of_keeping_a_state(models, version):
    model = RWKV(models / f"rwkv{version}.bin", "cpu fp32")
    _, state = model.forward([1, 2, 3], model.generate_zero_state())
    kept = [
        list(state),
        copy.deepcopy(state),
        pickle.loads(pickle.dumps(state)),
        [part.clone() for part in state],
    ]
    expected, _ = model.forward([4], state)
    assert np.array_equal(expected, model.forward([1, 2, 3, 4], None)[0])
    assert all(np.array_equal(model.forward([4], other)[0], expected) for other in kept)


def test_edits_to_a_state_count(models):
    model = RWKV(models / "rwkv7.bin", "cpu fp32")

    def scale(state):
        state[1] *= 0.5

    def replace(state):
        state[1] = state[1] * 0.5

    def swap(state):
        state[0], state[2] = state[2], state[0]

    for edit in (scale, replace, swap):
        _, state = model.forward([1, 2, 3], None)
        edit(state)
        expected, _ = model.forward([4], copy.deepcopy(state))
        assert np.array_equal(model.forward([4], state)[0], expected)
        assert not np.allclose(expected, model.forward([1, 2, 3, 4], None)[0])
    for wrong in (state[1:], [state[1], *state[1:]]):
        with pytest.raises(redpoll.InvalidArgumentError, match="state"):
            model.forward([4], wrong)


@pytest.mark.parametrize(
    ("strategy", "placement"),
    [
        ("cpu fp32", (None, 0)),
        ("cpu bf16", ("BF16", 0)),
        ("cpu fp32i8", ("Q8_0", 0)),
        ("cuda fp16", ("F16", "all")),
        ("mps fp32", (None, "all")),
        ("cuda:0 fp16i4", ("Q4_K", "all")),
        ("cuda fp16i8 *10 -> cuda fp16", ("Q8_0", "all")),
        ("cuda fp16i8 *10->cpu fp32", ("Q8_0", 10)),
        ("cuda fp16 *10+", ("F16", 10)),
        ("cuda fp16i8 *0+ -> cpu fp32 *1", ("Q8_0", 0)),
        ("cuda fp16 -> cpu fp32 *1", ("F16", 24)),
        ("cuda fp16 -> cpu fp32", ("F16", 12)),
        ("cpu fp32 *5 -> cuda fp16 *1", ("F16", 20)),
    ],
)
def test_strategies_for_24_layers(strategy, placement):
    assert read_strategy(strategy, lambda: 24) == placement


def test_a_strategy_reaches_the_model(models):
    expected = redpoll.Model(models / "rwkv7.bin", quant="Q8_0").new_state().eval([1, 2])
    assert np.array_equal(RWKV(models / "rwkv7.bin", "cpu fp32i8").forward([1, 2], None)[0], expected)
    with pytest.warns(match="REDPOLL_GPU"):
        split = RWKV(models / "rwkv7.bin", "cuda:1 fp32i8 -> cpu fp32 *1")
    assert relative_error(split.forward([1, 2], None)[0], expected) < 0.05
    for strategy in ("", "cpu", "gpu fp16", "cpu fp32 ->", "cuda fp16 *x"):
        with pytest.raises(ValueError, match="not a strategy"):
            RWKV(models / "rwkv7.bin", strategy)
    with pytest.raises(redpoll.UnsupportedError, match="not an RWKV"):
        RWKV(models / "llama", "cpu fp32")


class Constant:
    """A model that always gives the same logits."""

    def __init__(self, logits):
        self.logits = np.full(300, -100, np.float32)
        for byte, logit in logits.items():
            self.logits[ord(byte) + 1] = logit

    def forward(self, tokens, state):
        return self.logits.copy(), state


@pytest.mark.parametrize(
    ("logits", "settings", "text"),
    [
        ({"a": 1, "b": 0.5}, {}, "aaaaaa"),
        ({"a": 1, "b": 0.5}, {"alpha_presence": 0.6}, "abaaaa"),
        ({"a": 1, "b": 0.5}, {"alpha_frequency": 0.4}, "aababa"),
        # With this decay the count of `a` never passes 1.11, so `b` stays behind.
        ({"a": 1, "b": 0.5}, {"alpha_frequency": 0.4, "alpha_decay": 0.1}, "aaaaaa"),
        ({"7": 1, "b": 0.5}, {"alpha_frequency": 0.4}, "777777"),
        ({"a": 1, "b": 0.5}, {"token_ban": [ord("a") + 1]}, "bbbbbb"),
        ({"a": 1, "b": 0.5}, {"alpha_frequency": 0.4, "token_stop": [ord("b") + 1]}, "aa"),
        ({"a": 1, "b": 0.9}, {"top_p": 1, "top_k": 1}, "aaaaaa"),
        ({"\xc3": 1, "\xa9": 0.9}, {"alpha_frequency": 0.4}, "ééé"),
    ],
)
def test_each_setting_of_generate(logits, settings, text):
    neutral, pieces = {"top_p": 0, "alpha_presence": 0, "alpha_frequency": 0, "alpha_decay": 1}, []
    args = PIPELINE_ARGS(**{**neutral, **settings})
    assert PIPELINE(Constant(logits), WORLD).generate("a", 6, args, pieces.append) == text
    assert pieces == list(text)


def test_generate_goes_on_from_a_state(models):
    model = RWKV(models / "world.bin", "cpu fp32")
    pipeline = PIPELINE(model, WORLD)
    _, state = model.forward(pipeline.encode("Once upon"), None)
    text = pipeline.generate(" a time", token_count=6, args=PIPELINE_ARGS(temperature=0), state=state)
    penalties = {"presence_penalty": 0.2, "frequency_penalty": 0.2, "penalty_decay": 0.996}
    prompt = pipeline.encode("Once upon a time")
    expected = redpoll.Model(models / "world.bin").generate(prompt, max_tokens=6, temperature=0, **penalties)
    assert text == expected.text
    assert np.array_equal(
        model.forward([1], state)[0], model.forward([*prompt, *expected.tokens[:-1], 1], None)[0]
    )
    assert pipeline.refine_context(" a \r\n\n\u3000b\n") == "\na\nb"
