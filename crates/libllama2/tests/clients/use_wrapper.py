"""Drives the library through its ctypes wrapper.

The arguments are a model, a tokenizer and a JSON list of calls. It prints their results as JSON.
"""

import json
import sys

from wrapper import Llama2

model, tokenizer, calls = sys.argv[1:]
llama = Llama2(model, tokenizer)
results = []
for call in json.loads(calls):
    if "text" in call:
        results.append(llama.tokenize(**call))
    else:
        # An iterator that is dropped midway must leave no trace.
        next(llama("Something else", stream=True))
        results.append("".join(llama(**call)))
print(json.dumps(results))

missing = Llama2("absent.bin", tokenizer)
assert missing.tokenize("text") == []
try:
    next(missing("text"))
except RuntimeError:
    pass
else:
    sys.exit("a model that did not load has generated")
