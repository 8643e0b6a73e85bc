"""Runs the commands of docs/guides/agents.md, with the scripted model and a free port."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from harness import PATIENCE
from scripted import ANSWER

GUIDE = Path(__file__).parents[3] / "docs/guides/agents.md"


def test_the_guide(serve, agent_model):
    start, program, check = re.findall(r"```\w+\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    command, subcommand, _model, *flags, port_flag, port = shlex.split(start)
    assert (command, subcommand, port_flag) == ("redpoll", "serve", "--port")
    server = serve(*flags, model=agent_model)

    def run(*command):
        command = [part.replace(f"127.0.0.1:{port}", f"127.0.0.1:{server.port}") for part in command]
        env = os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        return subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE, env=env, check=True
        ).stdout

    assert run(sys.executable, "-c", program) == f"{ANSWER}\n"
    assert int(run("sh", "-c", check).split()[1]) > 0
