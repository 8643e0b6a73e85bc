"""scripts/load.py, on real servers."""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PATIENCE, path_from


def load(*args):
    script = Path(__file__).parents[3] / "scripts" / "load.py"
    flags = ["--clients=3", "--tokens=5", "--prompt-words=4", "--rounds=2", "--json"]
    command = [sys.executable, script, *flags, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)


def test_servers_take_turns(rwkv, llama):
    urls = [f"{rwkv.url}/v1", f"{llama.url}/v1"]
    before = llama.metrics()
    results = [json.loads(line) for line in load(*urls).stdout.splitlines()]
    assert [result["url"] for result in results] == urls
    for result in results:
        assert result["generated_tokens"] == 15
        assert result["tokens_per_second"] > 0 and result["first_token_ms"] > 0
    # There is a round to warm up.
    assert llama.metrics()["generated_tokens_total"] - before["generated_tokens_total"] == 45


def test_the_share_of_a_benchmark(rwkv):
    bench = [path_from("REDPOLL_BIN"), "bench", rwkv.model, "--prompt=2", "--generate=2", "--json"]
    result = json.loads(load(f"{rwkv.url}/v1", "--bench", shlex.join(map(str, bench))).stdout)
    assert result["bench_share"] > 0

    fixed = shlex.join([sys.executable, "-c", """print('{"decode_tok_s": 50}')"""])
    result = json.loads(load(f"{rwkv.url}/v1", "--bench", fixed).stdout)
    assert result["bench_share"] == result["tokens_per_second"] / 50


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ('--extra={"top_p": 7}', "top_p"),
        ('--extra={"logit_bias": {"97": 100}, "stop": "a"}', "5 tokens was asked for"),
        ("--extra=[]", "--extra"),
        ("--bench=true", "--bench"),
    ],
)
def test_work_that_was_not_done_is_an_error(rwkv, flag, cause):
    result = load(f"{rwkv.url}/v1", flag)
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr


def test_a_silent_server_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = load(f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "--timeout=1")
    assert result.returncode == 1 and "more than 1 s" in result.stderr
