"""One Ray cluster of two nodes. scripts/test-python gives it a network of its own."""

import os
from pathlib import Path

import pytest

# Checked before Ray is imported. A network namespace with only loopback has no routes.
if (
    os.environ.get("REDPOLL_TEST_ISOLATED") != "1"
    or len(Path("/proc/net/route").read_text().splitlines()) > 1
):
    pytest.skip("Ray reaches for outside addresses: use `scripts/test-python ray`", allow_module_level=True)

import ray
from ray.cluster_utils import Cluster


@pytest.fixture(scope="session", autouse=True)
def cluster():
    node = {"num_cpus": 2, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        cluster.add_node(**node)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.wait_for_min_actors_s = 60
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def actors():
    """Lists the living actors whose class has `name` in it."""

    def find(name):
        everyone = ray._private.state.actors().values()
        return [actor for actor in everyone if name in actor["ActorClassName"] and actor["State"] == "ALIVE"]

    return find
