"""Drives the library through rwkv.cpp's ctypes wrapper. The argument is the folder of its test models."""

import sys
from array import array
from pathlib import Path

import wrapper

models = Path(sys.argv[1])
library = wrapper.load_rwkv_shared_library()
assert "REDPOLL=" in library.rwkv_get_system_info_string()


def logits_after(model, tokens):
    ctx = library.rwkv_init_from_file(str(model), 2)
    library.rwkv_gpu_offload_layers(ctx, 4)
    state = array("f", [0]) * library.rwkv_get_state_buffer_element_count(ctx)
    logits = array("f", [0]) * library.rwkv_get_logits_buffer_element_count(ctx)
    state_at, logits_at = state.buffer_info()[0], logits.buffer_info()[0]
    for index, token in enumerate(tokens):
        library.rwkv_eval(ctx, token, state_at if index else None, state_at, logits_at)
    library.rwkv_free(ctx)
    return logits


def failure(call, *arguments):
    try:
        call(*arguments)
    except AssertionError as error:
        return str(error)
    return ""


for name in ["4v0-660K", "5v1-730K", "5v2-730K", "7v0-834K"]:
    model = models / f"tiny-rwkv-{name}-FP32.bin"
    expected = array("f", (models / f"expected-logits-{name}.bin").read_bytes())
    actual = logits_after(model, b'"in')
    assert len(actual) == len(expected) == 256
    assert all(abs(a - b) < 1e-4 for a, b in zip(actual, expected)), name

    library.rwkv_quantize_model_file(str(model), "模型.bin", "Q5_0")
    theirs = models / f"tiny-rwkv-{name}-Q5_0.bin"
    assert logits_after("模型.bin", b'"in') == logits_after(theirs, b'"in'), name

assert failure(logits_after, model, [-1]).startswith("rwkv_eval failed")
assert failure(logits_after, "absent.bin", [0]).startswith("rwkv_init_from_file failed")
