"""A model, as it is sent to the workers that load it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .._model import Model
from .._types import Path


class Recipe:
    def __init__(self, name: Path, options: Mapping[str, Any]) -> None:
        self.name, self.options = os.fspath(name), dict(options)
        # A worker's folder is the driver's only if the job has a `working_dir`, or the driver started Ray.
        self._drivers_path = os.path.abspath(name)

    def load(self) -> Model:
        name = next(filter(os.path.exists, [self.name, self._drivers_path]), self.name)
        return Model(name, **self.options)
