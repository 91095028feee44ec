"""Many schedules due at one instant, each start counted where it arrives."""

import math
import time
from collections.abc import Callable

from bench.figures import peak_megabytes, tally_burst
from bench.peers import Peer
from bench.trial import Result, Results, Trial
from bench.workloads import apply_all, sleep_until
from harness import Server, document, eventually, schedule, sql
from harness.definitions import Json

# Stores COUNT schedules named after GROUP, all due at the second DUE.
Load = Callable[[str, int, int], object]

DB_SCHEDULER_TABLE = """
    create table scheduled_tasks (
        task_name text not null, task_instance text not null, task_data bytea, execution_time timestamptz not null,
        picked boolean not null default false, picked_by text, last_success timestamptz, last_failure timestamptz,
        consecutive_failures integer, last_heartbeat timestamptz, version bigint not null default 1, priority smallint,
        primary key (task_name, task_instance));
    create index on scheduled_tasks (execution_time)"""
DB_SCHEDULER_ROWS = """
    insert into scheduled_tasks (task_name, task_instance, execution_time)
    select 'post', %s::text || number, to_timestamp(%s) from generate_series(1, %s) as number"""


def daily_at(due: int) -> str:
    moment = time.gmtime(due)
    return f"{moment.tm_sec} {moment.tm_min} {moment.tm_hour} * * *"


def warm_up_and_fire(trial: Trial, load: Load, wait: Callable[[str, int], object], load_rate: float = 10_000) -> int:
    """Fires the group `warm`, a fifth of the size, and then `timed`. Returns when that was due.

    A due time has to be chosen before loading, so the second allows for the rate at which the first one loaded.
    """
    for group, count in (("warm", math.ceil(trial.size / 5)), ("timed", trial.size)):
        began = time.time()
        due = math.ceil(began + 2 + count / load_rate)
        load(group, count, due)
        load_rate = count / (time.time() - began) / 1.6
        trial.settle()
        assert time.time() < due, f"loading the {group} group ran past its slot; is the machine busy?"
        sleep_until(due)
        wait(group, count)
    return due


def fire_at_sink(trial: Trial, contestant: Server, load: Load) -> Result:
    due = warm_up_and_fire(trial, load, lambda group, count: trial.sink.wait_for(count, f"/{group}/", timeout=600))
    time.sleep(0.5)  # for any repeat to show itself
    arrivals = [(float(at), path) for at, path, *_ in trial.sink.arrivals("/timed/")]
    trial.lateness = [at - due for at, _ in arrivals]
    return tally_burst(arrivals, trial.size, due) | {"peakMB": peak_megabytes(contestant)}


def burst(trial: Trial) -> Results:
    """SIZE schedules due at once, each POSTed to nginx."""
    sink = trial.sink.url
    if trial.contestant == "db-scheduler":
        database = trial.postgres.create_database()
        sql(database, DB_SCHEDULER_TABLE)
        jdbc = f"jdbc:postgresql://{database.partition('@')[2]}?user=postgres"
        peer = trial.enter_context(Peer("DbSchedulerPeer", jdbc, sink))
        yield fire_at_sink(trial, peer, lambda group, n, due: sql(database, DB_SCHEDULER_ROWS, f"/{group}/", due, n))
        return

    node = trial.node()

    def load(group: str, count: int, due: int) -> None:
        cron = daily_at(due)
        apply_all(node, (schedule(f"{group}-{n}", cron, f"{sink}/{group}/{n}") for n in range(count)))

    yield fire_at_sink(trial, node, load)


def workflows(trial: Trial) -> Results:
    """SIZE documents due at once, each making one HTTP call in the built-in runner."""
    node, loaded = trial.node(), 0

    def one_call(group: str, number: int, due: int) -> Json:
        call = {"method": "post", "endpoint": f"{trial.sink.url}/{group}/{number}", "body": {"number": number}}
        return document(f"{group}-{number}", {"cron": daily_at(due)}, do=[{"post": {"call": "http", "with": call}}])

    def load(group: str, count: int, due: int) -> None:
        nonlocal loaded
        apply_all(node, (one_call(group, number, due) for number in range(count)))
        loaded += count

    result = fire_at_sink(trial, node, load)
    eventually(lambda: node.metric("downbeat_runs_total", state="succeeded") >= loaded, "every run to succeed")
    yield result
