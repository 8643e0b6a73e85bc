import signal

import pytest

import redpoll
from support import folder_in, write_small_llama2c


@pytest.fixture(scope="session")
def models():
    return folder_in("REDPOLL_TEST_MODELS")


@pytest.fixture(scope="session")
def fixtures():
    return folder_in("REDPOLL_FIXTURES")


@pytest.fixture(scope="session")
def rwkv(models):
    """A token is a byte, and 0 ends a text."""
    return redpoll.Model(models / "rwkv7.bin", threads=1)


@pytest.fixture(scope="session")
def llama(models):
    return redpoll.Model(models / "llama", threads=1)


@pytest.fixture(params=["rwkv", "llama"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def documented_files(models, tmp_path, monkeypatch):
    """A working folder in which the names in the documentation lead to small generated models."""
    for name, model in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
        "sentence-transformers/all-MiniLM-L6-v2": "bert-mean",
        "cross-encoder/ms-marco-MiniLM-L6-v2": "bert-rerank",
        "rwkv7-world.pth": "world.bin",
        "rwkv7-world.bin": "world.bin",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(models / model)
    write_small_llama2c(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_not_ignored():
    """A shell starts its background jobs with SIGINT ignored, which their children inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
