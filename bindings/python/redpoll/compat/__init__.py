"""The interfaces of other RWKV and Llama libraries, on Redpoll's engine and without PyTorch.

rwkv.cpp's modules are here under their own names as well, for programs that import them whole.
"""

from . import rwkv_cpp_model, rwkv_cpp_shared_library, sampling, tokenizer_util
from ._llama2 import Llama2
from ._pipeline import PIPELINE, PIPELINE_ARGS
from ._rwkv import RWKV
from ._tensor import Tensor
from .rwkv_cpp_model import RWKVModel
from .rwkv_cpp_shared_library import (
    QUANTIZED_FORMAT_NAMES,
    RWKVContext,
    RWKVSharedLibrary,
    load_rwkv_shared_library,
)
from .sampling import sample_logits
from .tokenizer_util import add_tokenizer_argument, get_tokenizer

__all__ = [
    "PIPELINE",
    "PIPELINE_ARGS",
    "QUANTIZED_FORMAT_NAMES",
    "RWKV",
    "Llama2",
    "RWKVContext",
    "RWKVModel",
    "RWKVSharedLibrary",
    "Tensor",
    "add_tokenizer_argument",
    "get_tokenizer",
    "load_rwkv_shared_library",
    "rwkv_cpp_model",
    "rwkv_cpp_shared_library",
    "sample_logits",
    "sampling",
    "tokenizer_util",
]
