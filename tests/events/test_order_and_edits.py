"""Events keep their order across nodes, and their fate across edits."""

from harness import cloud_event, document, eventually
from harness.flows import on_all, on_one, outcomes, set_aside, started, wanted


def test_a_closing_event_at_another_node_follows_the_events_acknowledged_before_it(start_node, database, receiver):
    first, second = (start_node(store=database) for _ in range(2))
    trigger = {"on": {"any": [wanted("item", ".data.cart")], "until": {"one": wanted("done", ".data.cart")}}}
    first.apply(document("carts", trigger, receiver.url))
    carts = [[f"{round_}-{cart}" for cart in range(10)] for round_ in range(10)]

    for names in carts:
        first.send(*(cloud_event("item", {"cart": name}, id=f"{name}a") for name in names))
        second.send(*(cloud_event("item", {"cart": name}, id=f"{name}b") for name in names))
        first.send(*(cloud_event("done", {"cart": name}) for name in names))

    assert started(receiver, 100) == [[f"{name}a", f"{name}b"] for names in carts for name in names]


def test_removing_a_debounce_runs_only_the_newest_event(start_node, store, receiver):
    node, changes = start_node(store=store), on_one("changed", ".data.file")
    node.apply(document("index", changes, receiver.url, events={"debounce": "PT1H"}))
    node.send(*(cloud_event("changed", {"file": "a"}, id=name) for name in ("a1", "a2", "a3")))

    node.apply(document("index", changes, receiver.url))

    eventually(lambda: "superseded" in outcomes(node, "a1"), "the first to be superseded")
    assert started(receiver, 1) == [["a3"]]


def test_an_event_that_loses_its_trigger_still_names_its_schedule(start_node, store, receiver):
    node = start_node(store=store)
    node.apply(document("pair", on_all("paid", "packed", key=".data.order"), receiver.url))
    node.send(cloud_event("paid", {"order": 1}))

    node.apply(document("pair", {"cron": "0 0 1 1 *"}, receiver.url))

    assert [record["schedule"] for record in set_aside(node, "refused")] == ["test.pair"]
