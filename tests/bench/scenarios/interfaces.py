"""The APIs, the console and the command line."""

import contextlib
import html
import json
import re
import sqlite3
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.figures import timed
from bench.trial import Results, Trial
from bench.workloads import Ticks, apply_all, apply_batch, dormant_schedules, in_batches
from bench.wrk import UNIQUE, post_load
from harness import Node, downbeat, schedule, sql

RUNS_PER_SCHEDULE = 10
API_READS = (
    "/api/v1/schedules",
    "/api/v1/schedules/dormant-0",
    "/api/v1/runs",
    "/api/v1/runs?state=failed",
    "/api/v1/runs?schedule=dormant-0",
    "/api/v1/correlations",
    "/api/v1/cluster",
    "/api/scheduler/schedules/search",
    "/api/scheduler/schedules/search?scheduleName=mant-77",
    "/api/scheduler/schedules/search?workflowName=report-7",
    "/api/scheduler/schedules/search?freeText=absent",
    "/api/scheduler/search/executions",
    "/api/scheduler/search/executions?query=state IN (FAILED)",
    "/api/scheduler/search/executions?freeText=mant-77777",
    "/metrics",
)


def saves(trial: Trial) -> Results:
    """New schedules one at a time over 64 connections for --seconds, then SIZE of them in requests of 10,000."""
    node = trial.node()
    one = next(dormant_schedules(1, trial.sink)) | {"name": f"single-{UNIQUE}"}
    load = post_load(node, "/api/scheduler/schedules", one, "application/json", 64, trial.options.seconds)
    yield {"batch": 1, "perSecond": round(load["requestsPerSecond"])} | load
    node.close()

    node, bodies = trial.node(), list(in_batches(dormant_schedules(trial.size, trial.sink), 10_000))
    began = time.perf_counter()
    for body in bodies:
        apply_batch(node, body)
    yield {"batch": 10_000, "perSecond": round(trial.size / (time.perf_counter() - began))}


def console_pages(node: Node) -> list[str]:
    """One page of each kind that links from the front page lead to."""
    pages, kinds = ["/"], set()
    for page in pages:
        for link in map(html.unescape, re.findall(r'<a [^>]*href="(/[^"#]*)', node.http.get(page).text)):
            # Names, ids and cursors here all hold a digit; the fixed parts of a console path do not.
            kind = re.sub(r"[^/?&=]*\d[^/?&=]*", "*", link)
            if kind not in kinds and link not in pages and len(pages) < 40:
                kinds.add(kind)
                pages.append(link)
    return pages


def write_history(store: str, schedules: int) -> None:
    """A run of every schedule for each of the last days, one in a hundred failed. Real ones would take many minutes."""
    statements = [f"update tallies set runs = runs + {schedules * RUNS_PER_SCHEDULE} where node = 0"]
    for days_ago in range(RUNS_PER_SCHEDULE, 0, -1):
        at = f"({int(time.time() - (days_ago - 0.5) * 86_400) * 1000} + n / 100)"
        statements.append(
            f"""insert into runs (id, salt, schedule, revision, shard, cause, scheduled_at, state, due_at, started_at,
                ended_at, attempts, version, tracked, reason)
            select {at} * {1 << 21} + n % 100 * 256, n, key, revision, key >> 40, 0, {at},
                case when n % 100 = {days_ago} then 3 else 2 end, {at}, {at} + 2, {at} + 5, 1, 1, 0,
                case when n % 100 = {days_ago} then 'the target answered 400 Bad Request' end
            from (select key, revision, row_number() over (order by key) as n from schedules) as numbered"""
        )
    for statement in statements:
        if store.startswith("postgres://"):
            sql(store, statement)
        else:
            with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as connection:
                connection.execute(statement)


def reads(trial: Trial) -> Results:
    """With SIZE schedules and ten times as many runs stored: each list, search and console page, and live lateness."""
    node = trial.node()
    apply_all(node, dormant_schedules(trial.size, trial.sink))
    node.terminate()
    write_history(node.store, trial.size)
    node.start()
    trial.settle()

    def read(path: str) -> None:
        node.http.get(path, follow_redirects=True).raise_for_status()

    ticks = Ticks(node, trial.sink, 20)
    began = time.time()
    for path in (*API_READS, *console_pages(node)):
        yield {"path": path} | {"firstMs": timed(partial(read, path), 1)["maxMs"]} | timed(partial(read, path), 5)
    yield {"slots": "live"} | ticks.between(began, time.time())


def commands(trial: Trial) -> Results:
    """The commands that need no server, SIZE times each, from start to exit."""
    file = Path(trial.enter_context(tempfile.TemporaryDirectory()), "nightly.json")
    file.write_text(json.dumps(schedule("nightly", "0 30 2 * * *") | {"zoneId": "Europe/Berlin"}))
    for arguments in (["--version"], ["validate", file.name], ["preview", file.name], ["completions", "bash"]):
        yield {"command": " ".join(arguments)} | timed(partial(downbeat, *arguments, cwd=file.parent), trial.size)
