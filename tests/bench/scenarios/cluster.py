"""Several nodes on one PostgreSQL database."""

import math
import time
from signal import SIGKILL, SIGSTOP, SIGTERM

from bench.figures import cpu_seconds, percentiles
from bench.trial import POSTGRES_SETTINGS, Results, Trial, wait_until_balanced
from bench.workloads import Ticks, apply_all, dormant_schedules, sleep_until
from harness import Postgres, schedule, sql


def failover(trial: Trial) -> Results:
    """With SIZE schedules stored on three nodes, the lateness of per-second ones when a node is lost."""
    nodes = trial.grow([], 3)
    apply_all(nodes[0], dormant_schedules(trial.size, trial.sink))
    trial.settle()
    ticks = Ticks(nodes[0], trial.sink, 200, catchup="all")
    time.sleep(1)
    for node, (fault, seconds) in zip(nodes, ((SIGTERM, 3), (SIGKILL, 7), (SIGSTOP, 7)), strict=True):
        wait_until_balanced(nodes)
        sleep_until(int(time.time()) + 1.95)  # just before a slot, which then waits out the whole takeover
        began = time.time()
        node.child.send_signal(fault)
        yield {"fault": fault.name} | ticks.between(began, began + seconds)
        if fault != SIGSTOP:
            node.child.wait(60)
            node.start()


def propagation(trial: Trial) -> Results:
    """SIZE saves through one of three nodes: from sending each until its owner has made its first start."""
    node = trial.grow([], 3)[0]
    sent = {}
    for number in range(trial.size):
        path = f"/saved/{number}"
        sent[path] = time.time()
        node.apply(schedule(f"saved-{number}", None, trial.sink.url + path, schedule={"after": "PT1H"}))
        time.sleep(0.013)
    trial.sink.wait_for(trial.size, "/saved/")
    yield percentiles(float(at) - sent[path] for at, path, *_ in trial.sink.arrivals("/saved/"))


def database(trial: Trial) -> Results:
    """PostgreSQL's CPU and statements at 1, 3 and 16 nodes: when idle, and for each of SIZE runs a second."""
    counting = {"shared_preload_libraries": "pg_stat_statements", "max_connections": 600}
    postgres = trial.postgres = trial.enter_context(Postgres(settings=POSTGRES_SETTINGS | counting))
    sql(postgres.url(), "create extension pg_stat_statements")
    seconds = trial.options.seconds

    def use_per_second() -> tuple[float, float]:
        """CPU seconds and statements, BEGIN and COMMIT among them, from half-way between two slots."""
        sleep_until(math.ceil(time.time()) + 0.5)
        sql(postgres.url(), "select pg_stat_statements_reset()")
        before = cpu_seconds(postgres)
        time.sleep(seconds)
        cpu = cpu_seconds(postgres) - before
        return cpu / seconds, int(sql(postgres.url(), "select sum(calls) from pg_stat_statements")[0][0]) / seconds

    for count in (1, 3, 16):
        nodes = trial.grow([], count)
        idle_cpu, idle_statements = use_per_second()
        ticks = Ticks(nodes[0], trial.sink, trial.size, name=f"on-{count}")
        cpu, statements = use_per_second()
        yield {
            "nodes": count,
            "idleCpuPercent": round(idle_cpu * 100, 1),
            "idleStatementsPerSecond": round(idle_statements),
            "cpuMicrosecondsPerRun": round((cpu - idle_cpu) / trial.size * 1e6, 1),
            "statementsPerRun": round((statements - idle_statements) / trial.size, 3),
            "connections": sql(postgres.url(), "select sum(numbackends)::int - 1 from pg_stat_database")[0][0],
        } | ticks.between(time.time() - seconds, time.time() - 1)
        for node in nodes:
            node.close()
