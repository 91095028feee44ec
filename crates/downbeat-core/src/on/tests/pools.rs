use std::sync::Arc;

use super::*;
use crate::Time;

/// Plays words such as `a1` (type `a`, key 1) and `@5` (the clock moves to second 5). Events are numbered from 0.
fn play(on: Value, options: Value, script: &str) -> String {
    let trigger = Arc::new(trigger_with(&on, &options));
    let (mut pool, mut out, mut now, mut ids) = (Pool::new(trigger.clone()), Vec::new(), Time::EPOCH, 0..);
    for word in script.split_whitespace() {
        let (kind, rest) = word.split_at(1);
        if kind == "@" {
            now = Time::from_millis(rest.parse::<i64>().unwrap() * 1000);
            pool.advance(now, &mut out);
        } else {
            let event = event(json!({"type": kind, "data": {"k": rest}}));
            pool.offer(ids.next().unwrap(), now, hit(&trigger, &event).unwrap(), event.json(), &mut out);
        }
    }
    let show = |outcome: &Outcome| match outcome {
        Outcome::Start(ids) => format!("{ids:?}"),
        Outcome::Drop { id, reason } => format!("{reason:?}({id})"),
    };
    out.iter().map(show).collect::<Vec<_>>().join(" ")
}

#[test]
fn strategies_follow_their_rules() {
    let [a, b, ak, bk, z, zk, either] =
        [("a", ""), ("b", ""), ("a", "k"), ("b", "k"), ("z", ""), ("z", "k"), ("a|b", "")]
            .map(|(kind, keys)| keyed(kind, keys));
    for (on, script, expected) in [
        (json!({"any": [a, either]}), "a b", "[0] [1]"),
        (json!({"any": []}), "q", "[0]"),
        (json!({"all": [a, b]}), "a a b b b a", "[0, 2] [1, 3] [5, 4]"),
        (json!({"all": [ak, bk]}), "a1 a2 b2 b1", "[1, 2] [0, 3]"),
        (json!({"all": [a, a]}), "a a a", "[0, 1]"),
        (json!({"all": [either, a]}), "a b", "[1, 0]"),
        (json!({"all": [either, a, z]}), "a b z", "[1, 0, 2]"),
        (json!({"all": [ak, bk, z]}), "z a1 a2 b2 b1", "[2, 3, 0]"),
        (json!({"all": [ak, bk]}), "a1 @5 a1 @10 b1", "Expired(0) [1, 2]"),
        (json!({"any": [ak], "until": "length > 1"}), "a1 a2 a1", "[0, 2]"),
        (json!({"any": [a], "until": "length > 2"}), "a @5 a @10", "Expired(0) Expired(1)"),
        (json!({"any": [a], "until": "map(.data.k | tonumber) | add > 2"}), "a1 ax a2", "ConditionFailed(1) [0, 2]"),
        (json!({"any": [ak], "until": {"one": zk}}), "a1 a2 a1 z1 z1", "[0, 2] Closed(3) NothingCollected(4)"),
        (json!({"any": [ak], "until": {"one": z}}), "a1 a2 a1 z", "[0, 2] [1] Closed(3)"),
        (json!({"any": [], "until": {"all": [b, z]}}), "a z a b", "[0, 2] Closed(3) Closed(1)"),
        (json!({"any": [a], "until": {"one": z}}), "a @5 a @10 z", "Expired(0) [1] Closed(2)"),
    ] {
        assert_eq!(play(on.clone(), json!({"expire": "PT10S"}), script), expected, "{on}");
    }
}

#[test]
fn debounce_and_batch_group_by_key() {
    for (options, script, expected) in [
        (json!({"debounce": "PT3S"}), "a1 @2 a1 @4", ""),
        (json!({"debounce": "PT3S"}), "a1 @1 a2 a1 @2 a1 @4 @5", "Superseded(2) [1] Superseded(0) [3]"),
        (json!({"batch": {"size": "2"}}), "a1 a2 a1", "[0, 2]"),
        (json!({"batch": {"size": 3}, "expire": "PT5S"}), "a @2 a @5 a a", "Expired(0) [1, 2, 3]"),
        (json!({"batch": {"size": 3, "wait": "PT5S"}}), "a @4 a @5", "[0, 1]"),
        (json!({"batch": {"size": 3}, "debounce": "PT2S"}), "a @1 a @3", "[0, 1]"),
    ] {
        assert_eq!(play(json!({"one": keyed("a", "k")}), options.clone(), script), expected, "{options}");
    }
    let steady: String = (0..=20).map(|second| format!("@{second} a ")).collect();
    assert!(play(json!({"any": []}), json!({"debounce": "PT2S"}), &steady).ends_with("[19]"));
}

#[test]
fn a_collection_and_a_batch_are_bounded() {
    let on = json!({"any": [], "until": {"one": keyed("z", "")}});
    assert_eq!(play(on.clone(), json!(null), &"a ".repeat(MAX_RUN_EVENTS + 1)), "OverLimit(0)");
    let large = format!("a{} ", "x".repeat(MAX_RUN_BYTES / 2));
    assert_eq!(play(on, json!(null), &large.repeat(2)), "OverLimit(0)");
    assert_eq!(play(json!({"any": []}), json!({"batch": {"size": 9}}), &large.repeat(2)), "[0]");
}

/// A search that tried combinations of the waiting events would never finish this.
#[test]
fn a_hot_key_waits_for_its_last_filter_without_searching() {
    let on = json!({"all": Vec::from_iter("abcdez".chars().map(|kind| keyed(&kind.to_string(), "k")))});
    assert_eq!(play(on, json!(null), &("a b c d e ".repeat(1000) + "z")), "[0, 1, 2, 3, 4, 5000]");
}
