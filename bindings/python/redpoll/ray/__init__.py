"""Batch jobs and serving across machines, on Ray. Each actor or replica loads one model."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError("redpoll.ray needs Ray: install Redpoll with its `ray` extra", name="ray")

from ._data import chat, embed, generate
from ._serve import openai_app

__all__ = ["chat", "embed", "generate", "openai_app"]
