"""Every scenario by name. Its function's docstring says what the size means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.scenarios import bursts, cluster, conductor, events, interfaces, join, shapes, timers
from bench.trial import STORES, Results, Trial


@dataclass(frozen=True)
class Scenario:
    measure: Callable[[Trial], Results]
    size: int
    contestants: Sequence[str] = STORES


SCENARIOS = {
    "burst": Scenario(bursts.burst, 100_000, (*STORES, "db-scheduler")),
    "rest": Scenario(timers.rest, 100_000),
    "sustained": Scenario(timers.sustained, 10_000),
    "silent-target": Scenario(timers.silent_target, 1000),
    "backfill": Scenario(timers.backfill, 100_000),
    "join": Scenario(join.join, 1_000_000, (*STORES, "kafka-streams")),
    "http-events": Scenario(events.http_events, 1000),
    "http-latency": Scenario(events.http_latency, 1000),
    "kafka-latency": Scenario(events.kafka_latency, 1000),
    "filters": Scenario(events.filters, 10_000, ["sqlite"]),
    "waiting-events": Scenario(events.waiting_events, 1_000_000, STORES),
    "shapes": Scenario(shapes.shapes, 50_000),
    "workflows": Scenario(bursts.workflows, 50_000),
    "waiting-runs": Scenario(events.waiting_runs, 100_000, ["sqlite"]),
    "conductor": Scenario(conductor.starts, 1000, ["sqlite", "start-api", *conductor.OWN_SCHEDULER]),
    "failover": Scenario(cluster.failover, 100_000, ["postgres"]),
    "propagation": Scenario(cluster.propagation, 200, ["postgres"]),
    "database": Scenario(cluster.database, 2000, ["postgres"]),
    "saves": Scenario(interfaces.saves, 100_000),
    "reads": Scenario(interfaces.reads, 100_000),
    "commands": Scenario(interfaces.commands, 50, ["offline"]),
}
