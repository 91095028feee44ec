"""Pairs of events on Kafka, joined by a field of their payload into one record each."""

import json
import math
import subprocess
import time
from collections import Counter
from collections.abc import Iterator

from bench.figures import peak_megabytes
from bench.peers import Peer
from bench.trial import STORES, Result, Results, Trial
from bench.workloads import ONE_EVENT, order_event, order_join
from harness import Kafka, Server, eventually

ORDERS_IN_FLIGHT = 5000


def join(trial: Trial) -> Results:
    """SIZE events on Kafka, paired by order id, after a warm-up of a fifth."""
    kafka, pairs = trial.kafka, math.ceil(trial.size / 2)
    for topic in ("events", "starts"):
        kafka.create_topic(topic)
    contestant: Server
    if trial.contestant in STORES:
        contestant = trial.node("--kafka-brokers", kafka.address, "--kafka-topics=events", "--kafka-from=earliest")
        contestant.apply(order_join({"kafka": {"topic": "starts"}}))
    else:
        contestant = trial.enter_context(Peer("KafkaStreamsPeer", kafka.address))
    shop = Shop(kafka)
    shop.sell(math.ceil(pairs / 5))
    yield shop.timed_sale(pairs) | {"peakMB": peak_megabytes(contestant)}
    if trial.options.history:
        while 2 * shop.sold < trial.options.history:
            shop.sell(pairs)
        yield shop.timed_sale(pairs) | {"peakMB": peak_megabytes(contestant)}


def order_id(number: int) -> str:
    """Distinct and in no useful order, as real ids are."""
    return f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}"


class Shop:
    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self.sold = 0

    def sell(self, pairs: int) -> float:
        """Sends the events of that many new orders and waits for their starts. Returns when the sending began."""
        file = self._kafka.home / "orders"
        with file.open("w") as lines:
            lines.writelines(self._lines(pairs))
        self.sold += pairs
        target, began = self._written() + pairs, time.time()
        self._kafka.kcat("-P", "-t", "events", "-K", "|", "-H", f"content-type={ONE_EVENT}", "-l", file)
        eventually(lambda: self._written() >= target, f"{pairs} starts", timeout=900, pause=0.25)
        # Transaction markers take up offsets too, so the last starts may still be on their way.
        written = -1
        while written != (written := self._written()):
            time.sleep(1)
        return began

    def timed_sale(self, pairs: int) -> Result:
        before = self.sold
        began = self.sell(pairs)
        started: Counter[str] = Counter()
        last, mismatched = began, 0
        for at, events in self._starts_since(began):
            order = events[0]["data"]["order"]
            started[order] += 1
            mismatched += [(e["type"], e["data"]["order"]) for e in events] != [("paid", order), ("shipped", order)]
            last = max(last, at)
        return {
            "eventsBefore": 2 * before,
            "perSecond": round(2 * pairs / (last - began)),
            "seconds": round(last - began, 2),
            "missing": sum(order_id(number) not in started for number in range(before, self.sold)),
            "repeated": started.total() - len(started),
            "mismatched": mismatched,
        }

    def _lines(self, pairs: int) -> Iterator[str]:
        """Keyed by event id, so that the two halves of an order land on unrelated partitions."""
        paid, shipped = (f"{kind}-@|{json.dumps(order_event(kind, '@'))}\n" for kind in ("paid", "shipped"))
        for step in range(pairs + ORDERS_IN_FLIGHT):
            for template, number in ((paid, step), (shipped, step - ORDERS_IN_FLIGHT)):
                if 0 <= number < pairs:
                    yield template.replace("@", order_id(self.sold + number))

    def _written(self) -> int:
        return sum(self._kafka.end_offsets("starts").values())

    def _starts_since(self, began: float) -> Iterator[tuple[float, list[Result]]]:
        """When the broker appended each, and its events."""
        read = ["-C", "-t", "starts", "-o", f"s@{int(began * 1000)}", "-e", "-f", r"%T %s\n"]
        with subprocess.Popen(["kcat", "-q", "-b", self._kafka.address, *read], stdout=subprocess.PIPE) as kcat:
            for line in kcat.stdout or ():
                at, body = line.split(b" ", 1)
                yield int(at) / 1000, json.loads(body)
        assert kcat.returncode == 0, "kcat could not read the starts"
