#!/usr/bin/env python3
"""Builds the release archive and the Python wheel for this machine. Needs Rust and maturin."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IS_WINDOWS = os.name == "nt"

PACKAGES = ["redpoll-cli", "redpoll-libredpoll_c", "redpoll-librwkv", "redpoll-libllama2"]
SELECTION = ["--locked", "--features=redpoll-cli/manuals", *(f"--package={name}" for name in PACKAGES)]
LIBRARIES = {"redpoll_c", "rwkv", "llama2"}

# The folder for each kind of file that a library's build gives. Windows looks for a DLL on the PATH.
LIBRARY_FOLDERS = {".so": "lib", ".dylib": "lib", ".lib": "lib", ".dll": "bin"}

# Where each shell looks, below a prefix such as /usr/local.
COMPLETIONS = {
    "bash": "share/bash-completion/completions/redpoll",
    "fish": "share/fish/vendor_completions.d/redpoll.fish",
    "powershell": "share/powershell/redpoll.ps1",
    "zsh": "share/zsh/site-functions/_redpoll",
}

PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..

Name: Redpoll
Description: Runs language models fast on ordinary computers
Version: {version}
Cflags: -I${{prefix}}/include
Libs: -L${{prefix}}/lib {link}
"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")


def copy_into(folder: Path, source: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, folder))


def add_binaries(prefix: Path, profile: str) -> Path:
    """Builds the command and the libraries, and gives the command's place in the prefix."""
    build = ["cargo", "build", f"--profile={profile}", "--message-format=json-render-diagnostics"]
    for line in output_of(*build, *SELECTION).splitlines():
        message = json.loads(line)
        if message["reason"] != "compiler-artifact":
            continue
        if message["executable"]:
            copy_into(prefix / "bin", Path(message["executable"]))
        elif message["target"]["name"] in LIBRARIES:
            for file in map(Path, message["filenames"]):
                if file.suffix in LIBRARY_FOLDERS:
                    copy_into(prefix / LIBRARY_FOLDERS[file.suffix], file)
    return prefix / "bin" / ("redpoll.exe" if IS_WINDOWS else "redpoll")


def add_headers(prefix: Path, version: str) -> None:
    shutil.copytree(ROOT / "include", prefix / "include")
    link = "-lredpoll_c.dll" if IS_WINDOWS else "-lredpoll_c -Wl,-rpath,${prefix}/lib"
    write(prefix / "lib/pkgconfig/redpoll.pc", PKG_CONFIG.format(version=version, link=link))


def add_manuals(prefix: Path, command: Path) -> None:
    pages = prefix / "share/man/man1"
    pages.mkdir(parents=True)
    output_of(command, "man", pages)
    for shell, path in COMPLETIONS.items():
        write(prefix / path, output_of(command, "completions", shell))

    documents = prefix / "share/doc/redpoll"
    shutil.copytree(ROOT / "docs", documents / "docs")
    for name in "README.md", "LICENSE", "NOTICE":
        copy_into(documents, ROOT / name)


def add_licences(prefix: Path, target: str) -> None:
    """The binaries contain other projects' crates, whose licences ask to be passed on with them."""
    listing = output_of("cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={target}")
    tree = output_of("cargo", "tree", *SELECTION, "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    sections = []
    for package in json.loads(listing)["packages"]:
        if package["source"] and (package["name"], f"v{package['version']}") in linked:
            sections.append(f"==== {package['name']} {package['version']}: {package['license']}\n")
            for file in sorted(Path(package["manifest_path"]).parent.iterdir()):
                if file.is_file() and file.name.upper().startswith(("LICEN", "COPYING", "NOTICE")):
                    sections.append(file.read_text(encoding="utf-8", errors="replace"))
    write(prefix / "share/doc/redpoll/THIRD-PARTY", "\n".join(sections))


def build_archive(work: Path, profile: str) -> Path:
    target = output_of("rustc", "--print=host-tuple").strip()
    version = output_of("cargo", "pkgid", "--package=redpoll-cli").strip().rpartition("@")[2]
    prefix = work / f"redpoll-{version}-{target}"
    command = add_binaries(prefix, profile)
    add_headers(prefix, version)
    add_manuals(prefix, command)
    add_licences(prefix, target)
    kind = "zip" if IS_WINDOWS else "gztar"
    return Path(shutil.make_archive(str(prefix), kind, work, prefix.name, owner="root", group="root"))


def build_wheel(work: Path, profile: str) -> Path:
    options = [f"--profile={profile}", f"--interpreter={sys.executable}", f"--out={work}"]
    output_of(sys.executable, "-m", "maturin", "build", *options)
    [wheel] = work.glob("*.whl")
    return wheel


def main() -> None:
    builders = {"archive": build_archive, "wheel": build_wheel}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="release", help="the cargo profile (default: release)")
    parser.add_argument("--out", type=Path, default=ROOT / "target/dist", help="default: target/dist")
    parser.add_argument("--only", choices=builders, help="build just this one")
    arguments = parser.parse_args()

    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name in [arguments.only] if arguments.only else builders:
        # A file gets its place only when it is whole.
        with tempfile.TemporaryDirectory(dir=out) as work:
            try:
                file = builders[name](Path(work), arguments.profile)
            except (OSError, subprocess.CalledProcessError) as error:
                sys.exit(f"error: cannot build the {name}: {error}")
            print(file.replace(out / file.name))


if __name__ == "__main__":
    main()
