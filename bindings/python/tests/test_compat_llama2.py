"""The `Llama2` class."""

import json

import numpy as np
import pytest

import redpoll
from redpoll.compat import Llama2
from support import softmax, write_llama2c, write_small_llama2c

NEUTRAL = {
    "temperature": 2.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "max_tokens": 60,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama2")
    write_small_llama2c(folder)
    return folder


@pytest.fixture(scope="module")
def llama2(folder):
    return Llama2(str(folder / "stories.bin"), str(folder / "tokenizer.bin"))


def allowed(logits, prompt, written, settings):
    """The tokens that the settings leave, from their definitions."""
    logits = logits.astype(np.float64)
    for token in set((prompt + written)[-64:]):
        logits[token] *= settings["repeat_penalty"] ** (-1 if logits[token] > 0 else 1)
    for token in set(written):
        logits[token] -= settings.get("presence_penalty", 0) + settings.get(
            "frequency_penalty", 0
        ) * written.count(token)
    if settings["temperature"] == 0:
        return [logits.argmax()]
    chances = softmax(logits / settings["temperature"])
    surprise, share = -np.log(chances), min(settings["top_p"], settings.get("typical_p", 1))
    order = np.argsort(abs(surprise - chances @ surprise) if "typical_p" in settings else surprise)
    order = order[: np.searchsorted(chances[order].cumsum(), share) + 1][: settings["top_k"] or None]
    return order[chances[order] >= settings["min_p"] * chances.max()]


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"temperature": 0}),
        ({}, {"top_k": 3}),
        ({}, {"top_p": 0.3}),
        ({}, {"min_p": 0.5}),
        ({}, {"typical_p": 0.2}),
        ({"temperature": 0}, {"repeat_penalty": 1.5}),
        ({"temperature": 0}, {"presence_penalty": 3.0}),
        ({"temperature": 0}, {"frequency_penalty": 0.7}),
    ],
)
def test_each_sampler_argument_is_applied(folder, llama2, base, change):
    model, prompt, settings = (
        redpoll.Model(folder / "stories.bin"),
        llama2.tokenize("Once"),
        NEUTRAL | base | change,
    )

    def obeys(arguments):
        tokens = [token for piece in llama2("Once", **arguments) for token in piece.tokens]
        rows = model.new_state().eval(prompt + tokens, all_logits=True)[len(prompt) - 1 :]
        return all(token in allowed(rows[i], prompt, tokens[:i], settings) for i, token in enumerate(tokens))

    assert obeys(settings)
    assert not obeys(NEUTRAL | base)


def test_seeds_lengths_and_logprobs(llama2):
    assert list(llama2("Once")) == list(llama2("Once", seed=42, stream=True)) != list(llama2("Once", seed=-1))
    pieces = list(llama2("Once", max_tokens=5, temperature=0, logprobs=3))
    assert [len(entry.top) for piece in pieces for entry in piece.logprobs] == [3] * 5


def test_text_and_tokens_equal_those_of_llama2c(fixtures, tmp_path):
    write_llama2c(tmp_path / "model.bin", 32_000)
    llama2 = Llama2(tmp_path / "model.bin", fixtures / "tokenizers/llama2-tokenizer.bin")
    for case in json.loads((fixtures / "llama/llama2c-greedy.json").read_text())["cases"]:
        pieces = llama2(case["prompt"], max_tokens=case["new_tokens"], temperature=0, repeat_penalty=1)
        assert "".join(pieces) == case["continuation"]
    assert llama2.tokenize("User: hi", add_eos=True) == [1, 4911, 29901, 7251, 2]
    # More tokens than the original's buffer has room for.
    assert llama2.tokenize("😀😀", add_bos=False) == [29871, *[byte + 3 for byte in "😀😀".encode()]]


def test_a_missing_file_fails_at_once(folder):
    with pytest.raises(redpoll.FileError, match="absent.bin"):
        Llama2(folder / "stories.bin", "absent.bin")
