"""Runs the README and the guides on real models, and checks the links between all pages."""

import os
import re
import shlex
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from support import COMMAND, ROOT, run, skip

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# For each page, a pattern that the output of each of its blocks must have.
OUTPUTS = {
    "README.md": ["Paris"],
    "docs/guides/first-steps.md": [
        "The capital of France is Paris",
        "Madrid",
        "Listening on",
        r'"content":"[^"]*Rome',
        r"SmolLM2-135M-Instruct .* MiB",
    ],
    "docs/guides/choosing.md": [r"architecture +llama", r"mean kl +(\d\.\d+e-3|1\.\d+e-2)"],
    "docs/guides/retrieval.md": [r"\A.*Redpolls eat", r"\ARedpolls eat"],
    "docs/guides/batch.md": [r"\A\Z", r"\Afr Paris\nit Rome\n\Z"],
    "docs/guides/programs.md": [r"Paris.*\n.*Rome", r"Madrid.*\n.*Tokyo.*\(\d\d tokens"],
    "docs/guides/moving.md": ["SmolLM2-135M-Instruct", "Listening on", r'"response":"[^"]*Rome'],
}


@contextmanager
def serving(command):
    """Yields the line in which a server gives its address, and then stops it as Ctrl-C does."""
    with subprocess.Popen(shlex.split(command), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline()
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 0
        finally:
            server.kill()


def outputs_of(page, capsys):
    """Runs a page's blocks in order. Only two things change: nothing is built, and a server takes a free port."""
    outputs, names, addresses = [], {}, {}
    with ExitStack() as servers:
        for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
            if language == "python":
                exec(code, names)
                outputs.append(capsys.readouterr().out)
            elif code.startswith("redpoll serve"):
                command, _, port = code.strip().partition(" --port ")
                line = servers.enter_context(serving(f"{command} --port 0"))
                assert line.startswith("Listening on"), code
                addresses[f"http://127.0.0.1:{port or 8000}"] = line.split()[-1]
                outputs.append(line)
            else:
                code = code.replace("cargo redpoll", "redpoll")
                code = re.sub(r"http://[\d.:]+", lambda address: addresses[address[0]], code)
                typed = "What is the capital of Spain?\n/bye\n"
                outputs.append(run("bash", "-euo", "pipefail", "-c", code, input=typed))
    return outputs


@pytest.mark.parametrize("page", OUTPUTS)
def test_a_page_runs_as_written(page, tmp_path, monkeypatch, capsys):
    if os.environ.get("REDPOLL_TEST_DOWNLOADS") != "1":
        skip("it downloads models, which REDPOLL_TEST_DOWNLOADS=1 allows")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(COMMAND.parent), prepend=os.pathsep)
    monkeypatch.setenv("REDPOLL_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")

    for pattern, output in zip(OUTPUTS[page], outputs_of(ROOT / page, capsys), strict=True):
        assert re.search(pattern, output), output


def test_every_guide_is_run():
    guides = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/guides/*.md")}
    # The server's tests run this one.
    assert guides - set(OUTPUTS) == {"docs/guides/agents.md"}


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {readme} - {target for target, _ in links(readme)} == set()
