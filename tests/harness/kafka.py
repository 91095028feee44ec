"""One Apache Kafka broker in KRaft mode."""

import functools
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from harness import downloads
from harness.clients import FRUGAL_JVM
from harness.process import Server, reserve_port, run
from harness.tls import Certificates
from harness.waiting import eventually

USER, PASSWORD = "downbeat", "kafka-test-password"
STRUCTURED = {"content-type": "application/cloudevents+json"}


@dataclass(frozen=True)
class Record:
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: dict[str, str]
    at: float


class Kafka(Server):
    """Plaintext on `address`; SASL_SSL with SCRAM on `secure_address`. It creates no topic unasked."""

    def __init__(self, settings: Mapping[str, object] | None = None, jvm: Sequence[str] = FRUGAL_JVM) -> None:
        super().__init__()
        self.secure_address = f"127.0.0.1:{reserve_port()}"
        self.controller = f"127.0.0.1:{reserve_port()}"
        self.certificates = Certificates(self.home)
        self._java = [downloads.jdk() / "java", *jvm, "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        self._java += ["-cp", downloads.kafka_jars()]
        self.settings = dict(settings or {})

    def prepare(self) -> None:
        keystore = self.certificates.key.read_text() + self.certificates.certificate.read_text()
        login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        properties = {
            "node.id": 1,
            "process.roles": "broker,controller",
            "controller.quorum.voters": f"1@{self.controller}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "OPEN",
            "listeners": f"OPEN://{self.address},SECURE://{self.secure_address},CONTROLLER://{self.controller}",
            "listener.security.protocol.map": "OPEN:PLAINTEXT,SECURE:SASL_SSL,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.secure.scram-sha-256.sasl.jaas.config": login,
            "listener.name.secure.scram-sha-512.sasl.jaas.config": login,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.write("keystore.pem", keystore),
            "log.dirs": self.home / "data",
            "log.message.timestamp.type": "LogAppendTime",
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            **self.settings,
        }
        file = self.write("server.properties", "".join(f"{name}={value}\n" for name, value in properties.items()))
        users = [f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)]
        self.tool("kafka.tools.StorageTool", "format", "--cluster-id", "downbeat-test-clusterA", "-c", file, *users)

    def second_broker(self) -> "Kafka":
        """Node 2 of this cluster, not yet started."""
        other = Kafka(self.settings | {"node.id": 2, "process.roles": "broker"})
        other.controller = self.controller
        other.settings["listeners"] = f"OPEN://{other.address}"
        return other

    def tool(self, main_class: str, *arguments: object) -> str:
        """Runs one of Kafka's own command-line tools."""
        return run(*self._java, main_class, *arguments)

    def command(self) -> Sequence[object]:
        return [*self._java, "kafka.Kafka", "server.properties"]

    def is_ready(self) -> bool:
        try:
            return super().is_ready() and bool(self.admin.list_topics(timeout=2).brokers)
        except KafkaException:
            return False

    def kill(self) -> None:
        vars(self).pop("admin", None)  # or it would go on reconnecting, and keep leader epochs that may be gone
        super().kill()

    def secure_properties(self, mechanism: str = "SCRAM-SHA-512") -> dict[str, str]:
        """The librdkafka settings that `secure_address` accepts."""
        return {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": mechanism,
            "sasl.username": USER,
            "sasl.password": PASSWORD,
            "ssl.ca.location": str(self.certificates.ca),
        }

    def client_settings(self, settings: Mapping[str, object] | None = None) -> dict[str, Any]:
        merged = {"bootstrap.servers": self.address, "log_level": 0, **(settings or {})}
        return {name: str(value) for name, value in merged.items()}

    @functools.cached_property
    def admin(self) -> AdminClient:
        return AdminClient(self.client_settings({"reconnect.backoff.max.ms": 500}))

    def create_topic(self, name: str = "", partitions: int = 4, broker: int = 1) -> str:
        """Returns its name, which is a new one unless given."""
        name = name or f"topic-{uuid.uuid4().hex[:8]}"
        self.admin.create_topics([NewTopic(name, partitions, replica_assignment=[[broker]] * partitions)])[name].result(
            60
        )
        eventually(lambda: len(self.end_offsets(name)) == partitions, f"leaders for {name}")
        return name

    def create_again(self, topic: str) -> None:
        """Deletes a topic, and gives its name to a new one of one partition."""
        self.admin.delete_topics([topic])[topic].result(60)
        eventually(lambda: topic not in self.admin.list_topics(timeout=30).topics, "the topic to go")
        self.create_topic(topic, 1)

    def log_sizes(self, *topics: str) -> dict[Path, int]:
        """For `lose_tails` to go back to."""
        segments = (file for topic in topics for file in self.home.glob(f"data/{topic}-[0-9]*/*.log"))
        return {file: file.stat().st_size for file in segments}

    def lose_tails(self, sizes: Mapping[Path, int]) -> None:
        """A power cut that takes all that was written since `log_sizes`. The partitions get a later leader epoch."""
        self.kill()
        for file, size in sizes.items():
            os.truncate(file, size)
        self.start()

    def end_offsets(self, topic: str) -> dict[int, int]:
        partitions = self.admin.list_topics(topic, timeout=30).topics[topic].partitions
        if not partitions:
            return {}
        replies = self.admin.list_offsets({TopicPartition(topic, number): OffsetSpec.latest() for number in partitions})
        return {asked.partition: reply.result().offset for asked, reply in replies.items() if not reply.exception(30)}

    def produce(
        self,
        topic: str,
        values: Iterable[str | bytes | None],
        headers: Mapping[str, str | bytes] = STRUCTURED,
        partition: int = -1,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        """Returns once the broker has them all. Without `partition` they are spread at random."""
        failures: list[object] = []
        producer = Producer(self.client_settings({"sticky.partitioning.linger.ms": 0, **(settings or {})}))
        for value in values:
            producer.produce(
                topic,
                value,
                partition=partition,
                headers=list(headers.items()),
                on_delivery=lambda error, _: failures.append(error) if error else None,
            )
        assert producer.flush(60) == 0 and not failures, f"could not produce to {topic}: {failures[:1]}"

    def records(self, topic: str) -> list[Record]:
        """Every committed record now in the topic, in order within each partition."""
        settings = {"group.id": "harness", "enable.auto.commit": "false", "enable.partition.eof": "true"}
        consumer = Consumer(self.client_settings({**settings, "fetch.wait.max.ms": 10}))
        unread = set(self.end_offsets(topic))
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in unread])
        found = []
        while unread:
            message = consumer.poll(60)
            assert message is not None, f"no reply from {self}"
            partition = message.partition() or 0
            if error := message.error():
                assert error.name() == "_PARTITION_EOF", error
                unread.discard(partition)
                continue
            headers = {name: _text(value) for name, value in dict(message.headers() or {}).items()}
            at = message.timestamp()[1] / 1000
            found.append(Record(partition, message.offset() or 0, message.key(), message.value(), headers, at))
        consumer.close()
        return found

    def kcat(self, *arguments: object, stdin: str = "") -> str:
        return run("kcat", "-q", "-b", self.address, *arguments, stdin=stdin)


def _text(header: str | bytes | None) -> str:
    return header.decode() if isinstance(header, bytes) else header or ""
