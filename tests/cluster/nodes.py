"""Several nodes on one database."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import httpx

from harness import Node, eventually, sql
from harness.definitions import Json

T = TypeVar("T")
R = TypeVar("R")
SHARDS = 256


def at_once(action: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(action, items))


def publish(node: Node, event: Json, timeout: float = 60) -> httpx.Response:
    headers = {"Content-Type": "application/cloudevents+json"}
    return node.http.post("/api/v1/events", json=event, headers=headers, timeout=timeout)


def port_in(node_name: str) -> int:
    return int(node_name.rpartition(":")[2])


class Cluster(list[Node]):
    def without(self, absent: Node) -> "Cluster":
        return Cluster(node for node in self if node is not absent)

    def members(self) -> dict[int, Json]:
        """What `/api/v1/cluster` says of each node, by port."""
        return {port_in(member["name"]): member for member in self[0].get("/api/v1/cluster")["nodes"]}

    def wait_balanced(self) -> Self:
        """Until these nodes, and no others, are ready and hold even shares."""

        def is_balanced() -> bool:
            if stopped := [node for node in self if not node.running]:
                raise RuntimeError(f"{stopped[0]} has stopped:\n{stopped[0].log_tail()}")
            assert all(node.is_ready() for node in self), "a node is not ready"
            shares = {port: len(member["shards"]) for port, member in self.members().items()}
            assert shares.keys() == {node.port for node in self}
            assert sum(shares.values()) == SHARDS and max(shares.values()) - min(shares.values()) <= 1, shares
            return True

        eventually(is_balanced, f"{len(self)} nodes with even shares", timeout=120)
        return self

    def holder_of_the_runs(self) -> Node:
        """The node that looks after the runs of the only schedule."""
        held = "select distinct name from runs join shards using (shard) join nodes on nodes.id = shards.node"
        [(name,)] = eventually(lambda: sql(self[0].store, held), "a holder")
        return next(node for node in self if node.port == port_in(name))
