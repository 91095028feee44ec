"""How punctual one node is: at rest, under a steady load, and beside work that misbehaves."""

import itertools
import socket
import time

from bench.figures import cpu_seconds, percent_of_a_core, resident_megabytes, restart_seconds, tally_slots
from bench.trial import Result, Results, Trial
from bench.workloads import Ticks, apply_all, dormant_schedules, rfc3339, sleep_until
from harness import Node, schedule

LIVE_SCHEDULES = 20


def rest(trial: Trial) -> Results:
    """SIZE varied schedules, none due: memory, time to ready, idle CPU, and the lateness of lone slots."""
    node = trial.node()
    apply_all(node, dormant_schedules(trial.size, trial.sink))
    trial.settle()
    result: Result = {"afterLoadingMB": resident_megabytes(node), "readySeconds": restart_seconds(node)}
    time.sleep(1)
    result |= {"idleCpuPercent": percent_of_a_core(node, trial.options.seconds), "restMB": resident_megabytes(node)}
    yield result | lone_slots(trial, node)


def lone_slots(trial: Trial, node: Node, count: int = 200) -> Result:
    first = time.time() + 1
    slots = [first + number * 0.023 for number in range(count)]  # out of step with any periodic work
    url = f"{trial.sink.url}/lone/"
    node.apply(*(schedule(f"lone-{n}", None, f"{url}{n}", schedule={"at": rfc3339(at)}) for n, at in enumerate(slots)))
    sleep_until(slots[-1])
    trial.sink.wait_for(count, "/lone/")
    return tally_slots(trial.sink.arrivals("/lone/"), count, first - 1, slots[-1] + 1)


def sustained(trial: Trial) -> Results:
    """SIZE starts a second for --seconds, with memory and disk at ten points on the way."""
    node, seconds = trial.node(), trial.options.seconds
    ticks = Ticks(node, trial.sink, trial.size)
    time.sleep(2)
    began, cpu_before = time.time(), cpu_seconds(node)
    memory, disk = [], []
    for tenth in range(1, 11):
        sleep_until(began + seconds * tenth / 10)
        memory.append(resident_megabytes(node))
        disk.append(trial.store_megabytes(node))
    used = {"seconds": seconds, "cpuPercent": round((cpu_seconds(node) - cpu_before) / seconds * 100)}
    yield used | ticks.between(began, began + seconds - 1) | {"memoryMB": memory, "diskMB": disk}


def silent_target(trial: Trial) -> Results:
    """The lateness of healthy schedules, before and while SIZE others fire each second at a silent target."""
    node = trial.node()
    ticks = Ticks(node, trial.sink, LIVE_SCHEDULES)
    time.sleep(1)
    yield {"stuck": 0} | ticks.over_next(3)
    silent = trial.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
    url = f"http://127.0.0.1:{silent.getsockname()[1]}"
    apply_all(node, (schedule(f"stuck-{number}", url=url) for number in range(trial.size)))
    yield {"stuck": trial.size} | ticks.over_next(trial.options.seconds)


def backfill(trial: Trial) -> Results:
    """A backfill of SIZE slots: its rate, and the lateness of live slots to the same target meanwhile."""
    node, now = trial.node(), int(time.time())
    quiet = {time.gmtime(at).tm_hour for at in (now, now + 3600)}
    hours = ",".join(str(hour) for hour in range(24) if hour not in quiet)
    slots = list(itertools.islice((at for at in range(now, 0, -1) if at // 3600 % 24 not in quiet), trial.size))
    first, last = slots[-1], slots[0]
    ticks = Ticks(node, trial.sink, LIVE_SCHEDULES)
    # Every second, but only in hours other than this one and the next, so that it has no live slots of its own.
    node.apply(schedule("past", f"* * {hours} * * *", f"{trial.sink.url}/past/"))
    sleep_until(int(time.time()) + 1.9)  # so that even a short backfill meets a live slot
    began = time.time()
    node.post("/api/v1/schedules/past/backfill", {"from": rfc3339(first), "to": rfc3339(last)})
    trial.sink.wait_for(trial.size, "/past/", timeout=900)
    ended = time.time()
    yield {"slots": "live"} | ticks.between(began, ended)
    filled = tally_slots(trial.sink.arrivals("/past/"), trial.size, first, last)
    rate = {"slots": "backfilled", "perSecond": round(trial.size / (ended - began))}
    yield rate | {count: filled[count] for count in ("missing", "repeated")}
