"""Runs wenda's RWKV plug-in with other imports, and writes its replies as JSON.

The arguments are the plug-in, a model, a strategy, a JSON list of turns and the file to write.
"""

import json
import os
import re
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

IMPORTS = {
    r"from (llms\.rwkvcpp|rwkv)\.\w+ import": "from redpoll.compat import",
    # It uses the name only in annotations, for `torch.Tensor`.
    "import torch": "import redpoll.compat as torch",
    "import tokenizers": "pass",
    r"from plugins\.common import settings": "pass",
}


def main(plugin, model, strategy, turns, output):
    # The file starts with its name.
    source = Path(plugin).read_text(encoding="utf-8").split("\n", 1)[1]
    for old, new in IMPORTS.items():
        source = re.sub(rf"(?m)^( *){old}", rf"\1{new}", source)
    unset = dict.fromkeys(["presence_penalty", "count_penalty", "state_source_device"])
    names = {
        "settings": SimpleNamespace(
            llm=SimpleNamespace(path=model, strategy=strategy, historymode="state", **unset)
        )
    }
    exec(compile(source, plugin, "exec"), names)

    names["load_model"]()
    history, replies = [], []
    for turn in json.loads(turns):
        if turn.pop("restart", False):
            history = []
        *_, reply = names["chat_one"](history=names["chat_init"](history), **turn)
        history += [{"role": "user", "content": turn["prompt"]}, {"role": "AI", "content": reply}]
        replies.append(reply)
    assert "torch" not in sys.modules
    Path(output).write_text(json.dumps(replies))
    sys.stdout.flush()


# The plug-in starts a thread that never ends.
try:
    main(*sys.argv[1:])
except BaseException:
    traceback.print_exc()
    os._exit(1)
os._exit(0)
