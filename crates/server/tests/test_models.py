"""Several models in one server."""

import shutil
import socket

import openai
import pytest
from harness import CHAT, HELLO, error_of, redpoll


def loaded(server):
    return {model.id for model in server.client.models.list() if model.loaded}


def test_each_answers_to_its_name(serve, models, rwkv, llama):
    server = serve(models / "llama")
    assert [model.id for model in server.client.models.list()] == ["rwkv7.bin", "llama"]
    for name, alone in ("rwkv7.bin", rwkv), ("llama", llama), ("LLaMA:latest", llama), ("owner/llama", llama):
        reply, expected = server.chat(model=name, logprobs=True), alone.chat(logprobs=True)
        assert (reply.model, reply.choices) == (expected.model, expected.choices)
    for name in "gpt-4o", str(models / "rwkv6.bin"):
        with pytest.raises(openai.NotFoundError, match="model_not_found"):
            server.chat(model=name)
    assert error_of(server.call(CHAT, {"messages": HELLO}), 400)["param"] == "model"


def test_names_must_differ(serve, models):
    twice = [models / "llama"] * 2
    assert "--name" in redpoll("serve", *twice, "--port=0").stderr
    assert loaded(serve(twice[0], "--name=a", "--name=b", model="llama")) == {"a", "b"}


def test_the_least_recently_used_is_unloaded(serve, models):
    weights = serve(model="world.bin").ollama.list().models[0].size
    names = [f"--name={name}" for name in "abc"]
    flags = [*[models / "world.bin"] * 2, *names, f"--memory={int(2.9 * weights)}", "--cache-size=0"]
    server = serve(*flags, model="world.bin")
    expected = server.chat(model="a").choices
    for name, resident in ("b", "ab"), ("c", "bc"), ("b", "bc"), ("a", "ab"):
        assert server.chat(model=name).choices == expected
        assert loaded(server) == {model.name for model in server.ollama.ps().models} == set(resident)
        metrics = server.metrics()
        assert metrics["memory_bytes"] <= metrics["memory_limit_bytes"]


def store(home, name, source):
    """Puts a folder in a Hugging Face cache."""
    repository = home / "hub" / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    return shutil.copytree(source, repository / "snapshots" / ("a" * 40))


def test_with_no_model_it_offers_those_on_disk(serve, models, llama, tmp_path):
    store(tmp_path, "birds/one", models / "llama")
    (store(tmp_path, "birds/broken", models / "llama") / "model.safetensors").write_bytes(b"damaged")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.setblocking(False)
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        server = serve(model=None, env=env)
        assert [model.model for model in server.ollama.list().models] == ["birds/broken", "birds/one"]
        assert server.ollama.show("birds/one").capabilities and not loaded(server)
        assert server.chat(model="birds/one").choices == llama.chat().choices
        assert loaded(server) == {"birds/one"}

        request = {"messages": HELLO, "max_tokens": 1}
        error_of(server.call(CHAT, request | {"model": "birds/two"}), 404)
        store(tmp_path, "birds/two", models / "llama")
        assert server.call(CHAT, request | {"model": "birds/two"}).status == 200

        error = error_of(server.call(CHAT, request | {"model": "birds/broken"}), 500)
        assert str(tmp_path) not in error["message"]
        with pytest.raises(BlockingIOError):
            hub.accept()
