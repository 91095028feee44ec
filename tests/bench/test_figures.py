"""A benchmark that could not notice a lost, doubled or early start would prove nothing."""

from bench.figures import tally_burst, tally_slots


def test_slots_are_told_apart_from_their_repeats_and_resends():
    rows = [
        ["10.250", "/a", "1970-01-01T00:00:10Z", "run-1"],
        ["10.900", "/a", "1970-01-01T00:00:10Z", "run-1"],
        ["11.500", "/a", "1970-01-01T00:00:11Z", "run-2"],
        ["11.600", "/a", "1970-01-01T00:00:11Z", "run-3"],
        ["10.999", "/b", "1970-01-01T00:00:11Z", "run-4"],
        ["12.001", "/b", "1970-01-01T00:00:12Z", "outside the window"],
    ]
    counts = {"starts": 3, "missing": 1, "repeated": 1, "early": 1, "resent": 1}
    assert tally_slots(rows, expected=4, first=10, last=11) == counts | {"p50Ms": 250, "p99Ms": 500, "maxMs": 500}


def test_a_burst_is_timed_from_its_slot_to_its_last_start():
    result = tally_burst([(99.9, "a"), (100.25, "b"), (100.5, "b")], expected=3, due=100)
    assert [result[name] for name in ("perSecond", "missing", "repeated", "early")] == [4, 1, 1, 1]
