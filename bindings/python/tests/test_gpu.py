import numpy as np

import redpoll
from redpoll.compat import RWKV
from support import relative_error, skip


def test_gpu_layers_and_strategies_offload(models, rwkv, monkeypatch):
    monkeypatch.setenv("REDPOLL_GPU", "software")
    model = redpoll.Model(models / "rwkv7.bin", gpu_layers="all")
    if model.info.gpu is None:
        skip("there is no software GPU adapter")
    assert (model.info.gpu_layers, model.info.gpu_head) == (model.info.layers, True)
    assert redpoll.Model(models / "rwkv7.bin", gpu_layers=1, gpu=model.info.gpu).info.gpu_layers == 1

    split = RWKV(models / "rwkv7.bin", "cuda fp32 *1 -> cpu fp32")
    assert (split._model.info.gpu_layers, split._model.info.gpu_head) == (1, False)
    _, state = split.forward([1], None)
    logits = [model.new_state().eval([1, 2]), split.forward([2], state)[0]]
    assert relative_error(logits, np.tile(rwkv.new_state().eval([1, 2]), (2, 1))) < 1e-4
