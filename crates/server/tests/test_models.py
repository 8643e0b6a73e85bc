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
        with pytest.raises(openai.NotFoundError) as caught:
            server.chat(model=name)
        assert caught.value.code == "model_not_found"
    assert error_of(server.call(CHAT, {"messages": HELLO}), 400)["param"] == "model"


def test_a_model_answers_to_the_name_that_pulled_it(serve, models):
    stored = {
        "SmolLM2:135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "qwen3:0.6b": "Qwen/Qwen3-0.6B-GGUF/Qwen3-0.6B-Q8_0.gguf",
        "Qwen/Qwen3-0.6B-GGUF:q4_k_m": "Qwen/Qwen3-0.6B-GGUF/Qwen3-0.6B-Q4_K_M.gguf",
    }
    server = serve(*[models / "rwkv7.bin"] * 2, *[f"--name={name}" for name in stored.values()])
    assert {name: server.chat(model=name).model for name in stored} == stored
    for name in "smollm2:360m", "Qwen/Qwen3-0.6B-GGUF", "Qwen/Qwen3-0.6B-GGUF:Q4_K", "HuggingFaceTB":
        error_of(server.call(CHAT, {"model": name, "messages": HELLO}), 404)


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


def test_a_model_on_disk_says_what_it_is_for_before_it_is_loaded(serve, models, tmp_path):
    store(tmp_path, "birds/chat", models / "llama")
    store(tmp_path, "birds/vectors", models / "bert-mean")
    server = serve(model=None, env={"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    kinds = {model.id: model.kind for model in server.client.models.list()}
    assert kinds == {"birds/chat": "chat", "birds/vectors": "embedding"}
    assert server.ollama.show("birds/vectors").capabilities == ["embedding"] and not loaded(server)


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
