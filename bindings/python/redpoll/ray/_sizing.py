"""How many copies of a model run, and on how many cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import ray

from .._errors import InvalidArgumentError


class Sizing(NamedTuple):
    copies: int
    # 0 is all of the node's physical cores.
    threads: int
    # What each copy reserves from Ray.
    cpus: int


def size(copies: int | None, threads: int | None) -> Sizing:
    """Fills in what is not given from the cluster as it is now."""
    if any(count is not None and count < 1 for count in (copies, threads)):
        raise InvalidArgumentError("there must be at least one actor or replica, and at least one thread")
    if copies and threads:
        return Sizing(copies, threads, threads)
    if not ray.is_initialized():
        ray.init()
    cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    return fit(copies, threads, [count for count in cpus if count] or [1])


def fit(copies: int | None, threads: int | None, cpus: Sequence[int]) -> Sizing:
    # Some CPU stays unreserved, or the tasks that read and write a dataset would never run.
    if threads:
        room = min(sum(count // threads for count in cpus), (sum(cpus) - 1) // threads)
        return Sizing(max(room, 1), threads, min(threads, max(cpus), sum(cpus) - 1))
    copies = copies or len(cpus)
    on_a_node = math.ceil(copies / len(cpus))
    return Sizing(
        copies, 0 if on_a_node == 1 else max(min(cpus) // on_a_node, 1), (min(cpus) - 1) // on_a_node
    )
