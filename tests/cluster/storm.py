"""A seeded mix of faults that overlap: nodes, the database, Kafka and the target are killed and frozen."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from cluster.nodes import Cluster
from harness import Kafka, Node, Postgres, Proxy, Server, eventually

SECONDS_APART = (0.5, 2)
SECONDS_LONG = (0.5, 6)


@dataclass(frozen=True)
class Fault:
    name: str
    victim: object
    begin: Callable[[], object]
    end: Callable[[], object]


class Storm:
    """`links` are the nodes' ways to the database, and `target` is the way to the receiver.

    The last node needs a clock that can be set.
    """

    def __init__(
        self, seed: int, cluster: Cluster, links: list[Proxy], postgres: Postgres, kafka: Kafka, target: Proxy
    ) -> None:
        self._random = random.Random(seed)
        self._cluster, self._links, self._postgres, self._kafka, self._target = cluster, links, postgres, kafka, target
        self._under_way: dict[Fault, float] = {}
        # How often each node had come up before its latest start.
        self._times_up = dict.fromkeys(cluster, 0)

    def rage(self, seconds: float) -> None:
        """Deals every kind of fault once, and again until `seconds` have passed. Then it ends them all."""
        deadline = time.monotonic() + seconds
        while True:
            for fault in self._deal():
                self._wait(time.monotonic() + self._random.uniform(*SECONDS_APART))
                self._wait(
                    max((end for other, end in self._under_way.items() if other.victim is fault.victim), default=0)
                )
                print(f"{time.time():.1f} {fault.name}")
                fault.begin()
                self._under_way[fault] = time.monotonic() + self._random.uniform(*SECONDS_LONG)
            if time.monotonic() > deadline:
                break
        self._wait(max(self._under_way.values()))
        self._postgres.wait_ready()
        self._kafka.wait_ready()
        eventually(lambda: self._supervise() and all(node.is_ready() for node in self._cluster), "every node", 120)

    def _deal(self) -> list[Fault]:
        killed, frozen, stopped = self._random.sample(self._cluster, 3)
        skewed, offset = self._cluster[-1], self._random.choice((600, -5))
        cut, silent, lossy = self._random.sample(self._links, 3)
        target = self._target
        faults = [
            Fault(f"kill {killed}", killed, killed.kill, lambda: self._start(killed)),
            Fault(f"freeze {frozen}", frozen, frozen.freeze, frozen.thaw),
            Fault(f"stop {stopped}", stopped, lambda: stopped.child.terminate(), lambda: self._restart(stopped)),
            Fault(f"skew {skewed} by {offset}", "clock", lambda: skewed.set_clock(offset), lambda: skewed.set_clock(0)),
            Fault("cut a link to the database", cut, cut.cut, cut.heal),
            Fault("black-hole a link to the database", silent, silent.black_hole, silent.heal),
            Fault("lose replies to commits", lossy, lambda: lossy.lose_replies(3, b"COMMIT\0"), lossy.heal),
            Fault("kill the target", target, target.cut, target.heal),
            Fault("freeze the target", target, target.black_hole, target.heal),
            *_kill_and_freeze(self._postgres),
            *_kill_and_freeze(self._kafka),
        ]
        return self._random.sample(faults, len(faults))

    def _wait(self, until: float) -> None:
        while True:
            now = time.monotonic()
            for fault in [fault for fault, end in self._under_way.items() if end <= now]:
                print(f"{time.time():.1f} end: {fault.name}")
                del self._under_way[fault]
                fault.end()
            self._supervise()
            if now >= until:
                return
            time.sleep(0.1)

    def _supervise(self) -> bool:
        """Starts a node again that found no database at its start. One that was up must not stop by itself."""
        for node in self._cluster:
            if not node.running and all(fault.victim is not node for fault in self._under_way):
                if _times_up(node) > self._times_up[node]:
                    raise RuntimeError(f"{node} stopped by itself, with code {node.child.returncode}")
                self._start(node)
        return True

    def _restart(self, node: Node) -> None:
        node.child.wait(60)
        self._start(node)

    def _start(self, node: Node) -> None:
        self._times_up[node] = _times_up(node)
        node.start(wait=False)


def _times_up(node: Node) -> int:
    return node.log.count("listening on")


def _kill_and_freeze(server: Server) -> list[Fault]:
    return [
        Fault(f"kill {server}", server, server.kill, lambda: server.start(wait=False)),
        Fault(f"freeze {server}", server, server.freeze, server.thaw),
    ]
