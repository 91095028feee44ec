"""Makes the fixtures for a new store format, and restores them for the test.

    source tests/environment.sh && DOWNBEAT_BINARY=target/debug/downbeat python -m stored.fixtures NUMBER

Run it once for each format, when that is released. The fixtures of earlier formats never change.
"""

import gzip
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness import Node, Postgres, cloud_event, document, eventually, schedule

HERE = Path(__file__).parent
FORMATS = sorted({path.name.partition("-")[0] for path in HERE.glob("*.gz")})
CENTURY = "P36500D"
# However old a fixture is, nothing in it has expired, and nothing moves until the test says so.
FROZEN = ("--paused", "--history-age", CENTURY, "--duplicate-window", CENTURY)
NOWHERE = "http://127.0.0.1:9/"
PAID = cloud_event("paid", {"order": 7, "total": 12345678901234567890}, id="paid-7")
LISTS = ("schedules", "runs", "calendars", "correlations", "set-aside?kind=refused", "audit")


def populate(node: Node) -> None:
    halves = [{"with": {"type": kind}, "correlate": {"order": {"from": ".data.order"}}} for kind in ("paid", "shipped")]
    nap: list[dict[str, Any]] = [{"note": {"set": {"kept": "é"}}}, {"nap": {"wait": "PT5S"}}]
    node.apply({"calendar": {"name": "holidays", "dates": ["2020-01-02"]}})
    node.apply(
        document("join", {"on": {"all": halves}}, events={"expire": CENTURY}),
        document("nap", None, do=nap),
        document("daily", {"cron": "0 9 * * *"}, zone="Europe/Berlin", exclude=["holidays"], catchup="none"),
        schedule("stuck", None, NOWHERE, schedule={"manual": True}, overlap="bufferAll", retry={"maxAge": CENTURY}),
        schedule("homeless", "0 0 0 1 1 *"),
    )
    node.post("/api/v1/schedules/homeless/pause", {"reason": "kept for the test"})
    node.call("PUT", "/api/scheduler/schedules/homeless/tags", [{"key": "team", "value": "data"}])
    node.post("/api/v1/schedules/test.daily/backfill", {"from": "2020-01-01T00:00:00Z", "to": "2020-01-04T00:00:00Z"})
    node.send(PAID, cloud_event("paid", {"no": "key"}))
    for name in ("homeless", "stuck", "stuck", "test.nap"):
        node.post(f"/api/v1/schedules/{name}/run")
    node.wait_for_runs("test.daily", count=2)
    node.wait_for_runs("homeless", "failed")
    eventually(lambda: node.get(f"/api/v1/runs/{node.runs('test.nap')[0]['id']}")["steps"], "a checkpoint")


def contents(node: Node) -> dict[str, Any]:
    """All that the API shows of the store."""
    found: dict[str, Any] = {name: node.call("GET", f"/api/v1/{name}")["items"] for name in LISTS}
    found["schedules"] = [node.schedule(listed["name"]) for listed in found["schedules"]]
    found["runs"] = [node.get(f"/api/v1/runs/{listed['id']}") for listed in found["runs"]]
    return found | {"trace": node.get(f"/api/v1/events/{PAID['id']}")}


def fixture(number: str, store: str) -> Path:
    return HERE / f"{number}-{'postgres.sql' if store.startswith('postgres://') else 'sqlite.db'}.gz"


def expected(path: Path) -> Path:
    return path.with_name(path.name.split(".")[0] + ".json")


def restore(number: str, store: str) -> Any:
    """Fills an empty store, and returns what the release that wrote it showed of it."""
    path = fixture(number, store)
    data = gzip.decompress(path.read_bytes())
    if store.startswith("postgres://"):
        subprocess.run(["psql", "-q", "-v", "ON_ERROR_STOP=1", store], input=data, check=True, capture_output=True)
    else:
        Path(store).write_bytes(data)
    return json.loads(expected(path).read_text())


def make(number: str, store: str | None) -> None:
    with Node(store=store) as node:
        populate(node)
        node.terminate()
        node.arguments += FROZEN
        node.start()
        shown, path = contents(node), fixture(number, node.store)
        node.terminate()
        dump = ["pg_dump", "--no-owner", store] if store else ["sqlite3", node.store, "VACUUM"]
        data = subprocess.run(dump, check=True, capture_output=True).stdout or Path(node.store).read_bytes()
    # Older clients do not know the lines that start with `\restrict` and `\unrestrict`.
    kept = (line for line in data.splitlines(True) if not (store and line.startswith((b"\\restrict", b"\\unrestrict"))))
    path.write_bytes(gzip.compress(b"".join(kept), mtime=0))
    expected(path).write_text(json.dumps(shown, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    make(sys.argv[1], None)
    with Postgres() as server:
        make(sys.argv[1], server.create_database())
