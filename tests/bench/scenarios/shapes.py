"""Inputs of other shapes than the usual, each at two sizes, to show that cost grows no faster than the job."""

import time
from collections.abc import Callable, Iterable

from bench.figures import cpu_seconds, resident_megabytes
from bench.trial import Result, Results, Trial
from bench.workloads import apply_all, on_one, order_event, order_join, send_all
from harness import Nginx, Receiver, Reply, document, eventually, http_target
from harness.definitions import Json

FILTERS = 100
TARGETS = 200
SLOW_TARGET_SECONDS = 0.05

# From a number of starts: the definitions, and the events that cause that many.
Shape = Callable[[Trial, int], tuple[list[Json], Iterable[Json]]]


def paid(count: int, **fields: object) -> Iterable[Json]:
    return (order_event("paid", number) | fields for number in range(count))


def plain(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    return [on_one("each", trial.sink.url, type="paid")], paid(count)


def payloads_of_50_kb(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    lines = [{"item": f"{line:040}", "quantity": line} for line in range(720)]
    return [on_one("each", trial.sink.url, type="paid")], paid(count, data={"lines": lines})


def pattern_filters(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    definitions = [on_one(f"each-{n}", trial.sink.url, type=rf"shop-{n}\.(paid|settled)") for n in range(FILTERS)]
    return definitions, (order_event(f"shop-{number % FILTERS}.paid", number) for number in range(count))


def filters_on_remainder(trial: Trial, count: int, test: str) -> tuple[list[Json], Iterable[Json]]:
    tests = (f"${{ (.order | tonumber) % {FILTERS} {test.format(n)} }}" for n in range(FILTERS))
    return [on_one(f"each-{n}", trial.sink.url, type="paid", data=data) for n, data in enumerate(tests)], paid(count)


def comparing_filters(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    return filters_on_remainder(trial, count, "== {}")


def range_filters(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    return filters_on_remainder(trial, count, "| . >= {0} and . <= {0}")


def one_hot_key(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    halves = (order_event(kind, n) | {"data": {"order": 1}} for kind in ("paid", "shipped") for n in range(count))
    return [order_join(http_target(trial.sink.url))], halves


def many_targets(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    server = Nginx()
    addresses = [f"127.0.0.{n + 1}:{server.port}" for n in range(TARGETS)]
    server.site = f"server {{ {' '.join(f'listen {address};' for address in addresses)} return 204; }}"
    trial.enter_context(server)
    definitions = [on_one(f"each-{n}", f"http://{address}", type=f"kind-{n}") for n, address in enumerate(addresses)]
    return definitions, (order_event(f"kind-{number % TARGETS}", number) for number in range(count))


def slow_target(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    url = trial.enter_context(Receiver()).on("/", Reply(204, delay=SLOW_TARGET_SECONDS))
    return [on_one("each", url, type="paid")], paid(count)


def three_call_workflows(trial: Trial, count: int) -> tuple[list[Json], Iterable[Json]]:
    calls: list[Json] = [
        {name: {"call": "http", "with": {"method": "get", "endpoint": trial.sink.url}}} for name in "abc"
    ]
    return [document("each", {"on": {"one": {"with": {"type": "paid"}}}}, do=calls)], paid(count)


# With what part of SIZE each is run.
SHAPES: dict[Shape, float] = {
    plain: 1,
    payloads_of_50_kb: 0.04,
    pattern_filters: 1,
    comparing_filters: 1,
    range_filters: 0.3,
    one_hot_key: 1,
    many_targets: 1,
    slow_target: 0.05,
    three_call_workflows: 0.5,
}


def measure(trial: Trial, shape: Shape, count: int) -> Result:
    node, (definitions, events) = trial.node(), shape(trial, count)
    apply_all(node, definitions)
    events = list(events)
    began, cpu_before = time.time(), cpu_seconds(node)
    send_all(node, events, batch=250)
    eventually(lambda: node.metric("downbeat_runs_total", state="succeeded") >= count, "every run", pause=0.02)
    result = {
        "perSecond": round(count / (time.time() - began)),
        "cpuMicrosecondsEach": round((cpu_seconds(node) - cpu_before) / count * 1e6),
        "memoryMB": resident_megabytes(node),
    }
    node.close()
    return result


def shapes(trial: Trial) -> Results:
    """Up to SIZE runs from events over HTTP, and a tenth as many, until all are recorded as ended; for each shape."""
    for shape, part in SHAPES.items():
        for count in (int(trial.size * part / 10), int(trial.size * part)):
            yield {"shape": shape.__name__, "runs": count} | measure(trial, shape, count)
