"""Which events start which runs."""

from harness import cloud_event, document, schedule
from harness.flows import on_all, on_one, outcomes, results, set_aside, started, trace, wanted

RUNAWAY = "${ def again: again; if .loop then again else true end }"


def test_the_three_event_examples_of_the_specifications_guide(node, receiver):
    def example(name, on):
        return document(name, {"on": on}, f"{receiver.url}/{name}")

    def event(name, **attributes):
        return cloud_event(f"com.example.{name}", **{"id": name} | attributes)

    def filters(*names):
        return [wanted(f"com.example.{name}") for name in names]

    node.apply(
        example("one", {"one": wanted("com.example.order.placed", source="https://api.example.com")}),
        example("any", {"any": filters("payment.received", "payment.confirmed")}),
        example("all", {"all": filters("payment.received", "inventory.checked", "shipping.confirmed")}),
    )
    node.send(event("order.placed", id="foreign"), event("order.placed", source="https://api.example.com"))
    node.send(event("shipping.confirmed"), event("payment.confirmed"), event("payment.received"))
    assert node.runs("test.all") == []
    node.send(event("inventory.checked"))

    assert started(receiver, 1, "/one") == [["order.placed"]]
    assert started(receiver, 2, "/any") == [["payment.confirmed"], ["payment.received"]]
    assert started(receiver, 1, "/all") == [["payment.received", "inventory.checked", "shipping.confirmed"]]
    assert len(node.runs()) == 4


def test_filters_by_literal_pattern_and_expression(node, receiver):
    expected = {"correlate": {"total": {"from": ".data.total", "expect": "${ . > 100 }"}}}
    cases = {
        "literal": (on_one("order.placed"), ["small"]),
        "pattern": (on_one(r"order\.placed.*"), ["large", "small"]),
        "attribute": (on_one(".*", source='${ endswith("/eu") }'), ["large"]),
        "extension": (on_one(".*", priority=5), ["small"]),
        "subset": (on_one(".*", data={"customer": {"tier": "gold"}}), ["large"]),
        "data": (on_one(".*", data="${ .total == 10 }"), ["small"]),
        "expect": ({"on": {"one": wanted("order.*") | expected}}, ["large"]),
        "every": ({"on": {"any": []}}, ["bare", "large", "small"]),
    }
    node.apply(*(document(name, trigger, f"{receiver.url}/{name}") for name, (trigger, _) in cases.items()))

    node.send(
        cloud_event("order.placed", {"total": 10}, id="small", priority="5"),
        cloud_event("order.placed.v2", {"total": 500, "customer": {"tier": "gold", "id": 7}}, id="large", source="/eu"),
        cloud_event("ping", id="bare"),
    )

    for name, (_, ids) in cases.items():
        assert len(node.runs(f"test.{name}")) == len(ids), name
        assert started(receiver, len(ids), f"/{name}") == [[event_id] for event_id in ids], name


def test_until_collects_by_key_and_read_chooses_what_a_run_gets(node, receiver):
    readings = [wanted("reading", ".data.room")]
    by_condition = {"on": {"any": readings, "until": "length == 2"}, "read": "data"}
    by_event = {"on": {"any": readings, "until": {"one": wanted("closed", ".data.room")}}}
    node.apply(
        document("condition", by_condition, f"{receiver.url}/condition"),
        document("event", by_event, f"{receiver.url}/event"),
        document("raw", on_one("closed") | {"read": "raw"}, f"{receiver.url}/raw"),
    )

    node.send(*(cloud_event("reading", {"room": name[0], "name": name}, id=name) for name in ("a1", "b1", "a2", "a3")))
    node.send(cloud_event("closed", {"room": "a"}))

    assert [item["name"] for item in receiver.wait_for(1, "/condition")[0].json] == ["a1", "a2"]
    assert started(receiver, 1, "/event") == [["a1", "a2", "a3"]]
    assert receiver.wait_for(1, "/raw")[0].json == ['{"room":"a"}']
    assert len(node.runs()) == 3


def test_debounce_and_batch_group_by_key(node, receiver):
    changes = on_one("changed", ".data.file")
    node.apply(
        document("debounce", changes, f"{receiver.url}/debounce", events={"debounce": "PT0.5S"}),
        document("batch", changes, f"{receiver.url}/batch", events={"batch": {"size": 2, "wait": "PT0.5S"}}),
    )

    node.send(*(cloud_event("changed", {"file": name[0]}, id=name) for name in ("a1", "b1", "a2", "a3")))

    assert started(receiver, 2, "/debounce") == [["a3"], ["b1"]]
    assert started(receiver, 3, "/batch") == [["a1", "a2"], ["a3"], ["b1"]]
    assert "superseded" in outcomes(node, "a1")


def test_a_conductor_schedule_starts_on_events(node):
    request = {"startWorkflowRequest": {"name": "test.ship", "input": {"carrier": "post"}}}
    joined = schedule("ship-when-ready", None, schedule=on_all("paid", "packed", key=".data.order")) | request
    node.apply(document("ship", None, do=[{"echo": {"set": "${ . }"}}]))
    node.post("/api/scheduler/schedules", joined)

    node.send(cloud_event("packed", {"order": 1}), cloud_event("paid", {"order": 2}))
    node.send(cloud_event("paid", {"order": "1"}))

    [run] = results(node, "ship-when-ready")
    given = run["output"]
    assert (given["carrier"], given["_startedByScheduler"], given["_executionId"]) == (
        "post",
        "ship-when-ready",
        run["id"],
    )
    assert [(event["type"], event["data"]["order"]) for event in given["_events"]] == [("paid", "1"), ("packed", 1)]


def test_a_runaway_expression_costs_only_its_own_filter_and_less_as_it_goes_on(node, receiver):
    node.apply(
        document("runaway", on_one("job", data=RUNAWAY), f"{receiver.url}/runaway"),
        document("well", on_one("job"), f"{receiver.url}/well"),
    )

    node.send(*(cloud_event("job", {"loop": True}, id=f"bad-{number}") for number in range(200)))
    node.send(cloud_event("job", {"loop": False}, id="good"))

    assert len(started(receiver, 201, "/well")) == 201
    assert started(receiver, 1, "/runaway") == [["good"]]
    [first] = trace(node, "bad-0")["setAside"]
    assert (first["kind"], first["schedule"]) == ("refused", "test.runaway")
    assert "limit of 1000000 steps" in first["reason"]
    assert sum("limit of 5000 steps" in record["reason"] for record in set_aside(node, "refused", 200)) > 100
