"""The wheel, its types and its page in the documentation."""

import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import redpoll
from support import COMMAND, ROOT, run, run_examples, skip


def test_the_wheel_is_abi3_with_one_library():
    if "REDPOLL_TEST_WHEEL" not in os.environ:
        skip("REDPOLL_TEST_WHEEL is not set")
    wheel = Path(os.environ["REDPOLL_TEST_WHEEL"])
    assert "-cp310-abi3-" in wheel.name
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert all(name.startswith("redpoll/") for name in names)
    others = sorted(name for name in names if not name.endswith(".py"))
    assert others == ["redpoll/_native.abi3.so", "redpoll/_native.pyi", "redpoll/py.typed"]
    assert not Path(redpoll.__file__).is_relative_to(ROOT / "bindings")


def test_the_command():
    version = f"redpoll {importlib.metadata.version('redpoll')}\n"
    assert run(COMMAND, "--version") == run(sys.executable, "-m", "redpoll", "-V") == version
    assert version == f"redpoll {redpoll.__version__}\n"
    assert run(COMMAND, "tokenize", "--tokenizer", "world", input="User: hi") == "[24281,59,4571]\n"
    for arguments, status in [(["nonsense"], 2), (["info", b"absent-\xff.bin"], 1)]:
        result = subprocess.run([COMMAND, *arguments], capture_output=True)
        assert result.returncode == status and result.stderr.startswith(b"error: ")


def test_importing_it_loads_nothing_heavy():
    assert (
        run(sys.executable, "-c", "import redpoll, sys; print({'numpy', 'ray'} & set(sys.modules))")
        == "set()\n"
    )


def test_the_stubs_match_the_native_module(tmp_path):
    run(sys.executable, "-m", "mypy.stubtest", "redpoll._native", cwd=tmp_path)


def test_a_users_program_is_type_checked(tmp_path):
    (tmp_path / "program.py").write_text("""
import redpoll
from typing_extensions import assert_type

model = redpoll.Model("model.gguf", gpu_layers="all")
assert_type(model.generate("a", max_tokens=1), redpoll.Completion)
assert_type(model.generate([1, 2]), redpoll.Completion)
assert_type(model.generate(["a", "b"]), list[redpoll.Completion])
assert_type(model.chat([{"role": "user", "content": "a"}]), redpoll.Completion)
assert_type(model.chat(["a", "b"]), list[redpoll.Completion])
assert_type(next(model.conversation().say("a", stream=True)), redpoll.Piece)
# Strict mode reports each of these comments if it is not needed.
model.generate("a", temprature=1)  # type: ignore
model.generate("a", max_tokens="1")  # type: ignore
""")
    run(sys.executable, "-m", "mypy", "--strict", "program.py", cwd=tmp_path)


def test_the_examples_in_the_documentation(documented_files):
    names = run_examples("python.md")
    assert {"model", "chat", "state", "pipeline"} <= names.keys()
