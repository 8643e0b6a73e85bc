"""A Llama with hand-set weights, which calls two tools in turn and then answers.

Its head gives each token's successor. Where the script branches, its one attention head averages over the
prompt, and so tells whether a result's marker is in it: `%` for the weather, and `#` for the bus. The model
gets to its answer only if both results have reached it.
"""

import json
import shutil
import struct
from itertools import pairwise

QUESTION = "How do I get to the fjord?"
CALLS = [("weather", {"city": "Oslo"}), ("bus", {"stop": "Majorstuen"})]
RESULTS = {"weather": "Rain: 80%", "bus": "Line #12"}
ANSWER = "Take a coat and the twelve."

OPEN, NAME, CLOSE, END = "<tool_call>", '\n{"name": "', "</tool_call>", "<|im_end|>"
WEATHER = ['weather", "arguments": {"city": "Os', 'lo"}}\n']
BUS = ['bus", "arguments": {"stop": "Major', 'stuen"}}\n']
REPLY = ["Take a coat", " and the twelve."]
WORDS = [OPEN, NAME, CLOSE, *WEATHER, *BUS, *REPLY]
# None stands for every token that is not in the script.
PATHS = [[None, OPEN, NAME, *WEATHER, CLOSE, END], [NAME, *BUS, CLOSE], [None, *REPLY, END]]
# The token that each marker calls for, in place of the one before it in PATHS.
BRANCHES = {"%": BUS[0], "#": REPLY[0]}

TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}\
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or '' }}\
{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

WIDTH = 32


def matrix(rows):
    return [[0.0] * WIDTH for _ in range(rows)]


def weights():
    ids = {END: 257} | {word: 258 + index for index, word in enumerate(WORDS)}
    channels = {None: 0} | {word: 1 + index for index, word in enumerate(WORDS)}
    embedding, head = matrix(258 + len(WORDS)), matrix(258 + len(WORDS))
    words = {id: word for word, id in ids.items()}
    for id, row in enumerate(embedding):
        row[channels.get(words.get(id), 0)] = 1
    for path in PATHS:
        for before, after in pairwise(path):
            head[ids[after]][channels[before]] = 99 if after in BRANCHES.values() else 100

    value, output = matrix(WIDTH), matrix(WIDTH)
    for index, (marker, word) in enumerate(BRANCHES.items()):
        mark, seen = 30 + index, 28 + index
        embedding[ord(marker)][mark] = 1
        value[index][mark] = 1
        # The average is 4 / the prompt's length, so this adds 2 to 40 for prompts of 4,000 to 200 tokens.
        output[seen][index] = 100
        head[ids[word]][seen] = 20

    layer = {
        f"{name}_proj": matrix(WIDTH)
        for name in ("self_attn.q", "self_attn.k", "mlp.gate", "mlp.up", "mlp.down")
    }
    layer |= {"self_attn.v_proj": value, "self_attn.o_proj": output}
    layer |= {f"{name}_layernorm": [1.0] * WIDTH for name in ("input", "post_attention")}
    named = {"model.embed_tokens": embedding, "model.norm": [1.0] * WIDTH, "lm_head": head}
    named |= {f"model.layers.0.{name}": values for name, values in layer.items()}
    return {f"{name}.weight": values for name, values in named.items()}


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        is_matrix = isinstance(values[0], list)
        flat = [value for row in values for value in row] if is_matrix else values
        shape = [len(values), len(values[0])] if is_matrix else [len(values)]
        header[name] = {
            "dtype": "F32",
            "shape": shape,
            "data_offsets": [len(data), len(data) + 4 * len(flat)],
        }
        data += struct.pack(f"<{len(flat)}f", *flat)
    header = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write(llama, folder):
    """Makes it from the folder of the tests' Llama, which has a token for each byte."""
    shutil.copytree(llama, folder)
    write_safetensors(folder / "model.safetensors", weights())
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": 258 + len(WORDS)}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    edit(folder / "config.json", max_position_embeddings=4096, **sizes, **counts)
    edit(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    added += [added[0] | {"id": 258 + i, "content": word, "special": False} for i, word in enumerate(WORDS)]
    edit(folder / "tokenizer.json", added_tokens=added)
    return folder
