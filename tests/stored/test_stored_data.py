"""A store written in any released format opens whole, and carries on."""

import sqlite3
from contextlib import closing

import pytest

from harness import cloud_event, downbeat, eventually
from stored.fixtures import FORMATS, FROZEN, PAID, contents, restore

# These depend on today's date, or are prose.
MAY_CHANGE = {"nextRunAt", "trigger", "target", "failing"}


def assert_holds(found, expected, place):
    """A later release may show more, but nothing less and nothing else."""
    if isinstance(expected, dict):
        for key in expected.keys() - MAY_CHANGE:
            assert_holds(found[key], expected[key], f"{place}.{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert found == expected, place


@pytest.mark.parametrize("number", FORMATS)
def test_a_released_store_opens_whole_and_carries_on(start_node, store, number):
    expected = restore(number, store)
    assert all(expected.values())
    node = start_node(*FROZEN, store=store)
    assert_holds(contents(node), expected, "store")

    node.post("/api/v1/release")
    node.send(PAID, cloud_event("shipped", {"order": 7}))

    assert node.get(f"/api/v1/runs/{node.wait_for_runs('test.nap')[0]['id']}")["output"] == {"kept": "é"}
    joined = node.get(f"/api/v1/runs/{node.wait_for_runs('test.join')[0]['id']}")
    assert joined["events"][0]["data"] == PAID["data"]
    assert not node.items("/api/v1/correlations")
    queued, first = node.runs("stuck")
    node.post(f"/api/v1/runs/{first['id']}/cancel")
    eventually(lambda: node.get(f"/api/v1/runs/{queued['id']}")["attempts"], "the queued run to have its turn")


@pytest.mark.parametrize("number", FORMATS)
def test_a_released_file_moves_to_postgres_and_stays_as_it_was(start_node, database, tmp_path, number):
    file = tmp_path / "old.db"
    expected = restore(number, str(file))
    downbeat("migrate", "--from", file, "--to", database)
    assert_holds(contents(start_node(*FROZEN, store=database)), expected, "store")
    with closing(sqlite3.connect(file)) as old:
        assert old.execute("select max(version) from downbeat_schema").fetchone() == (int(number),)
