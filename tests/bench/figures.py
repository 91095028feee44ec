"""Turning what arrived, and what a process used, into figures."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path

import psutil

from bench.trial import Result
from harness import Server


def percentiles(seconds: Iterable[float]) -> Result:
    ordered = sorted(seconds)
    assert ordered, "nothing was measured"
    ranks = {"p50Ms": len(ordered) // 2, "p99Ms": len(ordered) * 99 // 100, "maxMs": -1}
    return {name: round(ordered[rank] * 1000, 1) for name, rank in ranks.items()}


@functools.cache
def _instant(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def tally_slots(arrivals: Iterable[Sequence[str]], expected: int, first: float, last: float) -> Result:
    """Lateness and correctness of the slots from `first` to `last`, given the sink's rows.

    A slot is `repeated` if it came under a second run id, and `resent` if it came again under the same one.
    """
    runs: dict[int, int] = {}  # hashes, because ten minutes at full speed is millions of rows
    lateness, repeated, resent = [], 0, 0
    for at, path, slot_text, run_id in arrivals:
        slot = _instant(slot_text)
        if not first <= slot <= last:
            continue
        key, run = hash((path, slot)), hash(run_id)
        if key not in runs:
            runs[key] = run
            lateness.append(round(float(at) - slot, 3))
        elif runs[key] == run:
            resent += 1
        else:
            repeated += 1
    counts = {"missing": expected - len(runs), "repeated": repeated, "early": sum(late < 0 for late in lateness)}
    return {"starts": len(runs)} | (percentiles(lateness) if lateness else {}) | counts | {"resent": resent}


def tally_burst(arrivals: Sequence[tuple[float, str]], expected: int, due: float) -> Result:
    """Rate and correctness of starts that were all due at once, given when each came and what it was."""
    lateness = [at - due for at, _ in arrivals]
    distinct = len({name for _, name in arrivals})
    return {
        "perSecond": round(distinct / max(lateness)),
        **percentiles(lateness),
        "missing": expected - distinct,
        "repeated": len(arrivals) - distinct,
        "early": sum(late < 0 for late in lateness),
    }


def resident_megabytes(server: Server) -> int:
    return psutil.Process(server.child.pid).memory_info().rss >> 20


def peak_megabytes(server: Server) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{server.child.pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) >> 10


def cpu_seconds(server: Server) -> float:
    """With its children's, living or dead: PostgreSQL does its work in those."""
    parent, total = psutil.Process(server.child.pid), 0.0
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


def percent_of_a_core(server: Server, seconds: float) -> float:
    before = cpu_seconds(server)
    time.sleep(seconds)
    return round((cpu_seconds(server) - before) / seconds * 100, 1)


def restart_seconds(server: Server) -> float:
    """From starting the process until it is ready."""
    server.terminate()
    began = time.monotonic()
    server.start()
    return round(time.monotonic() - began, 2)


def timed(action: Callable[[], object], times: int) -> Result:
    durations = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        durations.append(time.perf_counter() - began)
    return percentiles(durations)
