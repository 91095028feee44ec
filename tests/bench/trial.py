"""One contestant's turn at one scenario: its settings, and the servers that end with it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Kafka, Node, Postgres, Server, Sink, eventually, sql

Result = dict[str, Any]
Results = Iterator[Result]

STORES = ("sqlite", "postgres")
POSTGRES_SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "8GB"}
SHARDS = 256


@dataclass(frozen=True)
class Options:
    seconds: int
    history: int
    serve: Sequence[str]


class Trial(contextlib.ExitStack):
    """Each server starts when first asked for."""

    def __init__(self, contestant: str, size: int, options: Options) -> None:
        super().__init__()
        self.contestant = contestant
        self.label = f"Downbeat on {contestant}" if contestant in STORES else contestant
        self.size = size
        self.options = options
        self.lateness: list[float] = []  # for the plot

    @functools.cached_property
    def sink(self) -> Sink:
        return self.enter_context(Sink("$http_ce_time", "$http_ce_id"))

    @functools.cached_property
    def postgres(self) -> Postgres:
        return self.enter_context(Postgres(settings=POSTGRES_SETTINGS))

    @functools.cached_property
    def kafka(self) -> Kafka:
        return self.enter_context(Kafka(jvm=()))

    def node(self, *arguments: object, beside: Node | None = None) -> Node:
        """A ready node on an empty store of the contestant's kind, or on the store of the node it runs `beside`."""
        store = beside.store if beside else self.postgres.create_database() if self.contestant == "postgres" else None
        return self.enter_context(Node(*arguments, *self.options.serve, store=store))

    def grow(self, nodes: list[Node], count: int) -> list[Node]:
        """Adds nodes until there are `count`, with even shares."""
        while len(nodes) < count:
            nodes.append(self.node("--node-name", f"node-{len(nodes)}", beside=nodes[0] if nodes else None))
        wait_until_balanced(nodes)
        return nodes

    def settle(self) -> None:
        """Keeps the after-effects of loading out of the measurement, for Downbeat and its peers alike."""
        if postgres := vars(self).get("postgres"):
            for (name,) in sql(postgres.url(), "select datname from pg_database where datname like 'test%'"):
                sql(postgres.url(name), "vacuum analyze")
            sql(postgres.url(), "checkpoint")

    def store_megabytes(self, node: Node) -> int:
        if self.contestant == "postgres":
            return int(sql(node.store, "select pg_database_size(current_database())")[0][0]) >> 20
        store = Path(node.store)
        return sum(file.stat().st_size for file in store.parent.glob(f"{store.name}*")) >> 20

    def logs(self) -> str:
        return "".join(f"--- {server}\n{server.log_tail(15)}\n" for server in Server.in_use)


def wait_until_balanced(nodes: Sequence[Node]) -> None:
    def balanced() -> bool:
        held = [node.metric("downbeat_shards_held") for node in nodes]
        assert sum(held) == SHARDS and max(held) - min(held) <= 1, held
        return all(node.is_ready() for node in nodes)

    eventually(balanced, "even shares of the shards", timeout=120, pause=0.25)
