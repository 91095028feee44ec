from collections.abc import Callable
from typing import Any

import pytest

pytest.register_assert_rewrite("cluster.load", "cluster.nodes", "cluster.sessions", "cluster.slots")

from cluster.nodes import Cluster  # noqa: E402
from harness import Node  # noqa: E402

NODES = 3


@pytest.fixture
def start_cluster(start_node: Callable[..., Node]) -> Callable[..., Cluster]:
    """Starts three nodes at once on a store, and waits until they have shared out the shards."""

    def start(store: str, *flags: object, **options: Any) -> Cluster:
        flags = (*flags, "--history-per-schedule", 1_000_000)
        return Cluster(start_node(*flags, store=store, wait=False, **options) for _ in range(NODES)).wait_balanced()

    return start


@pytest.fixture
def cluster(start_cluster: Callable[..., Cluster], database: str) -> Cluster:
    return start_cluster(database)
