"""A published program that uses both rwkv.cpp and the `rwkv` package, against the engine's own generation."""

import json
import sys
from pathlib import Path

import pytest

import redpoll
from support import run, skip

# A top-p this small is greedy for both libraries.
TURN = {"prompt": "Name a bird.", "max_length": 8, "top_p": 1e-9, "temperature": 1, "data": {}}
SAMPLED = TURN | {"restart": True, "top_p": 0.9}
OPTIONS = {"max_tokens": 8, "temperature": 0, "presence_penalty": 0.2, "frequency_penalty": 0.2}


@pytest.fixture(scope="module")
def world(models):
    return redpoll.Model(models / "world.bin")


@pytest.fixture
def wenda(fixtures, models, tmp_path):
    pages = [page for page in (fixtures / "../seeds").glob("*") if b"def chat_one" in page.read_bytes()]
    if not pages:
        skip("the published clients are not beside the fixtures")

    def replies(strategy, turns):
        driver, output = Path(__file__).with_name("wenda_driver.py"), tmp_path / "replies.json"
        log = run(sys.executable, driver, pages[0], models / "world.bin", strategy, json.dumps(turns), output)
        return json.loads(output.read_text()), log

    return replies


def test_its_rwkv_cpp_mode(wenda, world):
    replies, log = wenda("Q8_0->2", [TURN, TURN | {"prompt": "Another?"}, TURN | {"restart": True}, SAMPLED])
    assert "REDPOLL=" in log

    options, past = OPTIONS | {"penalty_decay": 1}, world.tokenize("User: Name a bird.\n\nAssistant:")
    first = world.generate(past, **options)
    second = world.generate(past + first.tokens + world.tokenize("User: Another?\n\nAssistant:"), **options)
    assert replies[:3] == [first.text, second.text, first.text]
    assert len(first.tokens) == 8 and replies[3] not in ("", first.text)


def test_its_rwkv_package_mode_with_guidance(wenda, world):
    guided = TURN | {"restart": True, "data": {"cfg_factor": 3, "cfg_ctx": "Name a fish."}}
    replies, log = wenda("cpu fp32", [TURN, TURN | {"prompt": "Another?"}, guided, SAMPLED])
    assert log.count("[match state]") == 1

    opening = world.tokenize(
        "User: hi\n\nAssistant: Hi. I am your assistant and I will provide expert full response in full details. "
        "Please feel free to ask any question and I will always answer it.\n\n"
    )
    options, past = (
        OPTIONS | {"penalty_decay": 0.996},
        opening + world.tokenize("User: Name a bird.\n\nAssistant:"),
    )
    first = world.generate(past, **options)
    # The state that it keeps has not read the reply's last token.
    second = world.generate(
        past + first.tokens[:-1] + world.tokenize("User: Another?\n\nAssistant:"), **options
    )
    steered = world.generate(
        past, cfg_scale=3, negative_prompt=opening + world.tokenize("Name a fish."), **options
    )
    assert replies[:3] == [each.text.strip() for each in (first, second, steered)]
    assert len({"", *replies}) == 5
