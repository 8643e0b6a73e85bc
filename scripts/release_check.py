#!/usr/bin/env python3
"""Installs a release's archive and wheel in an empty folder, and checks that they give the same reply."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

IS_WINDOWS = os.name == "nt"

# The request that the example in docs/c.md makes.
REQUEST = ["Name a bird.", "--max-tokens=64", "--temperature=0"]

DOCUMENTS = [
    "include/llama2.h",
    "include/rwkv.h",
    "share/bash-completion/completions/redpoll",
    "share/doc/redpoll/NOTICE",
    "share/doc/redpoll/THIRD-PARTY",
    "share/man/man1/redpoll.1",
]


def output_of(*command: str | Path) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, encoding="utf-8", check=True
    )
    return done.stdout.strip()


def unpack(dist: Path, work: Path) -> Path:
    [archive] = dist.glob("*.zip" if IS_WINDOWS else "*.tar.gz")
    shutil.unpack_archive(archive, work / "archive")
    [prefix] = (work / "archive").iterdir()
    for name in DOCUMENTS:
        if not (prefix / name).stat().st_size:
            sys.exit(f"error: {name} is empty")
    for name in "redpoll_c", "rwkv", "llama2":
        [library] = prefix.glob(f"bin/{name}.dll" if IS_WINDOWS else f"lib/lib{name}.*")
        # Windows could not remove a library that this process had loaded.
        output_of(sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library)
    return prefix


def reply_from_c(prefix: Path, work: Path, model: str) -> str:
    page = (prefix / "share/doc/redpoll/docs/c.md").read_text(encoding="utf-8")
    (work / "app.c").write_text(re.findall(r"```c\n(.*?)```", page, re.DOTALL)[0], encoding="utf-8")
    flags = output_of("pkg-config", "--cflags", "--libs", prefix / "lib/pkgconfig/redpoll.pc")
    output_of("cc", work / "app.c", *shlex.split(flags), "-o", work / "app")
    return output_of(work / "app", model)


def reply_from_wheel(dist: Path, work: Path, model: str) -> str:
    [wheel] = dist.glob("*.whl")
    venv.create(work / "venv", with_pip=True, symlinks=not IS_WINDOWS)
    programs = work / "venv" / ("Scripts" if IS_WINDOWS else "bin")
    output_of(programs / "python", "-m", "pip", "install", "--quiet", "--no-compile", wheel)
    return output_of(programs / "redpoll", "run", model, *REQUEST)


def check(dist: Path, work: Path, model: str) -> None:
    prefix = unpack(dist, work)
    expected = output_of(prefix / "bin/redpoll", "run", model, *REQUEST)
    if not expected:
        sys.exit("error: the command gave no reply")
    replies = {"the wheel": reply_from_wheel(dist, work, model)}
    if not IS_WINDOWS:
        replies["the C library"] = reply_from_c(prefix, work, model)
    for source, reply in replies.items():
        if reply != expected:
            sys.exit(f"error: {source} gave {reply!a}, and the command {expected!a}")
    print(f"The command, {' and '.join(replies)} all gave {expected!a}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dist", type=Path, help="the folder that scripts/release.py filled")
    parser.add_argument("model", help="a chat model: its name on the hub, or its absolute path")
    arguments = parser.parse_args()
    dist = arguments.dist.resolve()
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        try:
            check(dist, Path(work), arguments.model)
        finally:
            os.chdir(dist)


if __name__ == "__main__":
    main()
