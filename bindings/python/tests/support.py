"""What the suites share."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[3]
COMMAND = Path(sys.executable).with_name("redpoll")


def skip(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"cannot be skipped in CI: {reason}")
    pytest.skip(reason)


def folder_in(variable):
    if not os.path.isdir(os.environ.get(variable, "")):
        skip(f"{variable} does not name a folder")
    return Path(os.environ[variable]).resolve()


def run(*command, **settings):
    """The output of a command that must succeed."""
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_safetensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = {name: entry for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"}
    return {
        name: np.frombuffer(
            data[start:][slice(*entry["data_offsets"])], {"F32": "<f4", "I32": "<i4"}[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in entries.items()
    }


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return float(np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected))


def softmax(logits):
    weights = np.exp(np.asarray(logits, np.float64) - np.max(logits))
    return weights / weights.sum()


def run_examples(page):
    """Runs a page's Python examples in order, and returns the names that they defined."""
    path, names = ROOT / "docs" / page, {}
    text = path.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        # The blank lines make a traceback's numbers those of the page.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], path, "exec"), names)
    return names


def write_llama2c(path, vocab_size):
    """A llama2.c model with random weights. With 32,000 tokens it is the one behind the recorded texts."""
    width, hidden, layers, heads, kv_heads, context = 64, 172, 3, 8, 4, 128
    keys, random = width // heads * kv_heads, np.random.RandomState(0)
    # Each kind of tensor in the file's order: its shape, and its gain, or None for a norm.
    kinds = [
        ((vocab_size, width), 2.4),
        ((layers, width), None),
        ((layers, width, width), 1.5),
        ((layers, keys, width), 1.5),
        ((layers, keys, width), 1),
        ((layers, width, width), 1),
        ((layers, width), None),
        ((layers, hidden, width), 1),
        ((layers, width, hidden), 1),
        ((layers, hidden, width), 1),
        ((width,), None),
        ((vocab_size, width), 4),
    ]
    tensors = [
        random.uniform(0.8, 1.2, shape) if gain is None else random.normal(0, gain / shape[-1] ** 0.5, shape)
        for shape, gain in kinds
    ]
    tensors.insert(-1, np.zeros(context * width // heads))
    header = np.array([width, hidden, layers, heads, kv_heads, -vocab_size, context], "<i4")
    path.write_bytes(header.tobytes() + b"".join(tensor.astype("<f4").tobytes() for tensor in tensors))


def write_small_llama2c(folder):
    """`stories.bin`, and a `tokenizer.bin` of the special tokens, the bytes and some words."""
    tokens = ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256)), " "]
    tokens += [f" w{number}" for number in range(1000 - len(tokens))]
    entries = (bytes(4) + len(token).to_bytes(4, "little") + token.encode() for token in tokens)
    (folder / "tokenizer.bin").write_bytes((8).to_bytes(4, "little") + b"".join(entries))
    write_llama2c(folder / "stories.bin", len(tokens))
