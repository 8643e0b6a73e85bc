import json
import math
import random
import shutil
import struct
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("harness")

import scripted
from harness import Server, path_from, redpoll


def pytest_configure(config):
    # The openai package says this of /v1/completions, which evaluation needs.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="session")
def models():
    return path_from("REDPOLL_TEST_MODELS")


@pytest.fixture
def serve(models):
    """Starts servers that end with the test."""
    with ExitStack() as stack:

        def start(*flags, model="rwkv7.bin", **settings):
            server = Server(model and models / model, *flags, **settings)
            stack.callback(server.close)
            return server

        yield start


@pytest.fixture(scope="session")
def tuned_state(models, tmp_path_factory):
    """A random tuned state for rwkv7.bin."""
    info = json.loads(redpoll("info", models / "rwkv7.bin", "--json").stdout)
    shape = [info["heads"], *[info["width"] // info["heads"]] * 2]
    count, rng, header, data = math.prod(shape), random.Random(1), {}, b""
    for layer in range(info["layers"]):
        header[f"blocks.{layer}.att.time_state"] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [len(data), len(data) + 4 * count],
        }
        data += struct.pack(f"<{count}f", *(rng.gauss(0, 3) for _ in range(count)))
    header = json.dumps(header).encode()
    path = tmp_path_factory.mktemp("states") / "poet.st"
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


@pytest.fixture(scope="session")
def rwkv(models, tuned_state):
    """RWKV-7 with a token for each byte."""
    server = Server(models / "rwkv7.bin", f"--named-state=poet={tuned_state}")
    yield server
    server.close()


@pytest.fixture(scope="session")
def world(models):
    """RWKV-7 with a real vocabulary."""
    server = Server(models / "world.bin")
    yield server
    server.close()


@pytest.fixture(scope="session")
def llama(models):
    """A token for each byte, two control tokens, and a context of 2,048."""
    server = Server(models / "llama")
    yield server
    server.close()


@pytest.fixture(scope="session")
def agent_model(models, tmp_path_factory):
    return scripted.write(models / "llama", tmp_path_factory.mktemp("scripted") / "agent")


@pytest.fixture(scope="session")
def agent(agent_model):
    """Calls two tools in turn, and then answers."""
    server = Server(agent_model)
    yield server
    server.close()


@pytest.fixture(params=["rwkv", "llama"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def llama_copy(models, tmp_path):
    """The Llama, to be changed, with a context that no test fills."""
    folder = shutil.copytree(models / "llama", tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["max_position_embeddings"] = 65536
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def untemplated(serve, llama_copy):
    path = llama_copy / "tokenizer_config.json"
    config = json.loads(path.read_text())
    del config["chat_template"]
    path.write_text(json.dumps(config))
    return serve(model=llama_copy)
