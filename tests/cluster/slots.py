"""The account of schedules that fire every second: the clock and the receiver against history."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime

from harness import Request
from harness.definitions import Json


def second(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())


def slots_of(record: Json) -> range:
    span = record.get("missed") or {"from": record["scheduledAt"], "to": record["scheduledAt"]}
    return range(second(span["from"]), second(span["to"]) + 1)


def check_slots(
    name: str, began: float, ended: float, starts: Iterable[Request], history: list[Json], excuses: Collection[str]
) -> None:
    """Each second from `began` to `ended` has one record: a run that was received, or one in a state of `excuses`.

    `history` must be read after `starts`.
    """
    records = [record for record in history if record["schedule"] == name]
    received = defaultdict(set)
    for start in starts:
        if start.schedule == name:
            assert start.at >= start.slot, f"{name} started {start.slot - start.at:.3f} s early"
            received[int(start.slot)].add(start.run_id)
    recorded = Counter(slot for record in records for slot in slots_of(record))
    doubled = [slot for slot, count in recorded.items() if count > 1 or len(received[slot]) > 1]
    assert not doubled, f"{name} has slots with several runs: {doubled}"
    by_slot = {slot: record for record in records for slot in slots_of(record)}
    for slot in range(math.ceil(began), math.floor(ended) + 1):
        record = by_slot.get(slot)
        assert record, f"{name} has no record of slot {slot}"
        assert record["state"] in ("succeeded", *excuses), record
        expected = {record["id"]} if record["state"] == "succeeded" else set()
        assert received[slot] == expected, f"{received[slot]} were received for {record}"
    unrecorded = set().union(*received.values()) - {record["id"] for record in records}
    assert not unrecorded, f"{name} sent runs that history does not have: {unrecorded}"
