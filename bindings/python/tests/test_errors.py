import math
import pickle

import numpy as np
import pytest

import redpoll
from redpoll import InvalidArgumentError

ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.generate("a", temperature=-1), "temperature"),
        (lambda model: model.generate("a", temperature=math.inf), "temperature"),
        (lambda model: model.generate("a", temperature=math.nan), "NaN"),
        (lambda model: model.generate("a", max_tokens=-1), "max_tokens"),
        (lambda model: model.generate("a", max_tokens="3"), "max_tokens"),
        (lambda model: model.generate("a", seed=2**200), "64 bits"),
        (lambda model: model.generate("a", stop=ENDLESS), "nested"),
        (lambda model: model.generate("a", stop=object()), "object"),
        (lambda model: model.generate("a", cfg_scale=2), "negative_prompt"),
        (lambda model: model.generate(b"a"), "bytes"),
        (lambda model: model.generate(None), "prompt"),
        (lambda model: model.generate("\ud800"), "surrogate"),
        (lambda model: model.generate([1, 999]), "999"),
        (lambda model: model.generate(["a", [999]]), "item 1"),
        (lambda model: model.generate(["a", "b"], stream=True), "stream"),
        (lambda model: model.generate([{"role": "user", "content": "a"}]), "chat"),
        (lambda model: model.chat([{"role": "king", "content": "a"}]), "king"),
        (lambda model: model.chat([{"role": "user"}]), "content"),
        (lambda model: model.chat([[1, 2]]), "messages"),
        (lambda model: model.embed("a", pooling="max"), "max"),
        (lambda model: model.detokenize([-1]), "-1"),
        (lambda model: model.new_state().eval([]), "no tokens"),
        (lambda model: model.new_state(np.zeros(3)), "flat state"),
    ],
)
def test_a_bad_argument_is_named(model, call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call(model)


@pytest.mark.parametrize(
    "option",
    [{"quant": "Q9"}, {"threads": -1}, {"gpu_layers": -1}, {"gpu_layers": "most"}, {"cache_bytes": -1}],
)
def test_a_bad_load_option_is_named(models, option):
    with pytest.raises(InvalidArgumentError, match=str(*option.values())):
        redpoll.Model(models / "rwkv7.bin", **option)


def test_each_kind_of_failure_has_its_class(models, llama, tmp_path, monkeypatch):
    with pytest.raises(redpoll.FileError, match="absent.bin") as failure:
        redpoll.Model(tmp_path / "absent.bin")
    assert isinstance(failure.value, OSError)
    for option in ("lora", "tuned_state"):
        with pytest.raises(redpoll.FileError, match="absent.pth"):
            redpoll.Model(models / "rwkv7.bin", **{option: tmp_path / "absent.pth"})

    (tmp_path / "cut.bin").write_bytes((models / "rwkv7.bin").read_bytes()[:1000])
    with pytest.raises(redpoll.BadFileError, match="cut.bin"):
        redpoll.Model(tmp_path / "cut.bin")
    with pytest.raises(redpoll.ContextFullError, match="2048"):
        llama.generate(["a", "a" * 3000])

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(redpoll.DownloadError) as failure:
        redpoll.Model("nobody/nothing")
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (type(copy), str(copy)) == (redpoll.DownloadError, str(failure.value))


def test_a_state_of_another_model_is_refused(rwkv, llama):
    with pytest.raises(InvalidArgumentError, match="another model"):
        llama.conversation(after=rwkv.new_state())
