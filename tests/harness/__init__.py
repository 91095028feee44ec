"""Real servers, real Downbeat nodes and fault injectors, all on loopback, for the end-to-end tests and benchmarks.

Each is a context manager: entering starts it and waits until it answers; leaving stops it and removes its files.
"""

from harness.conductor import Conductor
from harness.definitions import cloud_event, document, http_target, schedule
from harness.kafka import Kafka
from harness.nginx import Nginx, Sink
from harness.node import Node, downbeat
from harness.pgbouncer import PgBouncer
from harness.postgres import Postgres, sql
from harness.process import PROJECT, Server, reserve_port
from harness.proxy import Proxy
from harness.receiver import Receiver, Reply, Request
from harness.terminal import Terminal
from harness.tls import Certificates
from harness.waiting import consistently, eventually

__all__ = [
    "PROJECT",
    "Certificates",
    "Conductor",
    "Kafka",
    "Nginx",
    "Node",
    "PgBouncer",
    "Postgres",
    "Proxy",
    "Receiver",
    "Reply",
    "Request",
    "Server",
    "Sink",
    "Terminal",
    "cloud_event",
    "consistently",
    "document",
    "downbeat",
    "eventually",
    "http_target",
    "reserve_port",
    "schedule",
    "sql",
]
