"""Applies that are too large for one transaction."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import eventually, schedule

YEARLY = "0 0 0 1 1 *"
CLOSED = {"calendar": {"name": "closed", "dates": ["2040-01-02"]}}


def many(prefix, count, **options):
    return [schedule(f"{prefix}{number:05}", YEARLY, **options) for number in range(count)]


def apply(node, definitions, **query):
    return node.http.post("/api/v1/apply", json=definitions, params={"set": "team", "prune": "true", **query})


def counts(reply):
    assert reply.status_code == 200, reply.text
    return Counter(change["change"] for change in reply.json()["changes"])


def total(node):
    return node.get("/api/v1/status")["totals"]["schedules"]


def test_it_is_checked_whole_and_prunes_schedules_and_calendars(start_node, store):
    node = start_node(store=store)
    assert counts(apply(node, [CLOSED, *many("a", 2500, exclude=["closed"])])) == {"created": 2501}
    wanted = many("a", 1200) + many("b", 1100)

    assert apply(node, [*wanted, schedule("last", YEARLY, exclude=["unknown"])]).status_code == 400
    node.apply(schedule("outsider", YEARLY, exclude=["closed"]))
    assert apply(node, wanted).status_code == 409
    node.call("DELETE", "/api/v1/schedules/outsider")
    expected = {"updated": 1200, "created": 1100, "deleted": 1301}
    assert counts(apply(node, wanted, dryRun="true")) == expected
    assert total(node) == 2500

    assert counts(apply(node, wanted)) == expected
    assert (total(node), node.items("/api/v1/calendars")) == (2300, [])
    assert counts(apply(node, wanted[:1])) == {"unchanged": 1, "deleted": 2299}


def test_two_at_once_on_two_nodes_take_turns(start_node, database):
    nodes = [start_node(store=database) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(apply, nodes, [many("a", 3000), many("b", 3000)]))

    assert sorted(counts(reply)["deleted"] for reply in replies) == [0, 3000]
    assert total(nodes[0]) == 3000


def test_one_that_a_crash_cuts_short_is_finished(start_node, store):
    node = start_node(store=store)
    with ThreadPoolExecutor() as pool:
        request = pool.submit(apply, node, many("a", 20_000))
        eventually(lambda: total(node) > 0, "its first page", pause=0.01)
        node.kill()
        assert request.exception() is not None

    node.start()
    eventually(lambda: total(node) == 20_000, "the rest")
    assert counts(apply(node, many("a", 20_000))) == {"unchanged": 20_000}
