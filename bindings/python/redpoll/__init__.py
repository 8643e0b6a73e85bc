"""Runs RWKV and Llama language models.

model = redpoll.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.chat("What is the capital of France?").text)
"""

# NumPy is imported only where an array is made, so that the `redpoll` command starts at once.
from ._conversation import Conversation
from ._errors import (
    BadFileError,
    ContextFullError,
    DeviceError,
    DownloadError,
    Error,
    FileError,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._model import Model
from ._native import VERSION as _VERSION
from ._state import State
from ._stream import Piece, Stream
from ._tokenizer import Tokenizer
from ._types import Completion, Logprob, ModelInfo, Options, ToolCall

__version__ = _VERSION
__all__ = [
    "BadFileError",
    "Completion",
    "ContextFullError",
    "Conversation",
    "DeviceError",
    "DownloadError",
    "Error",
    "FileError",
    "InvalidArgumentError",
    "Logprob",
    "Model",
    "ModelInfo",
    "Options",
    "OutOfMemoryError",
    "Piece",
    "State",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "UnsupportedError",
]

# Tracebacks and pickles name the classes as users do, whichever file they are in.
for _name in __all__:
    globals()[_name].__module__ = __name__
