use super::super::matcher::Index;
use super::*;

fn verdict(filter: Value, fields: Value) -> &'static str {
    match trigger(json!({"one": filter})).test(&event(fields)) {
        Verdict::Miss => "miss",
        Verdict::Fault(_) => "fault",
        Verdict::Hit(hit) => hit.note().map_or("hit", |_| "noted"),
    }
}

#[test]
fn attributes_match_by_literal_pattern_and_expression() {
    for (name, wanted, sent, expected) in [
        ("type", json!("order.placed"), json!("order.placed"), "hit"),
        ("type", json!("order.placed"), json!("order.placed.v2"), "miss"),
        ("type", json!("order.placed"), json!("orderXplaced"), "miss"),
        ("type", json!("order.placed"), json!("Order.placed"), "miss"),
        ("type", json!("a+b?"), json!("aab"), "miss"),
        ("type", json!("order*"), json!("orders"), "miss"),
        ("type", json!("order\\..*"), json!("order.paid"), "hit"),
        ("type", json!("a|b"), json!("ab"), "miss"),
        ("type", json!("^a"), json!("ab"), "miss"),
        ("type", json!("a[0]"), json!("a[0]"), "hit"),
        ("type", json!("\\p{Greek}{2}"), json!("αβ"), "hit"),
        ("type", json!(".*"), json!("downbeat.run.start"), "miss"),
        ("type", json!("^downbeat\\..*"), json!("downbeat.run.start"), "hit"),
        ("source", json!("/a%20b"), json!("/a b"), "hit"),
        ("source", json!("/a%20b"), json!("/a%20b"), "hit"),
        ("time", json!("2027-01-01T01:00:00+01:00"), json!("2027-01-01T00:00:00.000Z"), "hit"),
        ("time", json!("2027-01-01T00:00:00Z"), json!("2027-01-01T00:00:00.0001Z"), "miss"),
        ("datacontenttype", json!("text/plain"), json!("Text/Plain; charset=utf-8"), "hit"),
        ("datacontenttype", json!("text/plain;charset=ascii"), json!("text/plain; charset=utf-8"), "miss"),
        ("roomId", json!(5), json!("5"), "hit"),
        ("urgent", json!("true"), json!(true), "hit"),
        ("subject", json!("${ startswith(\"a\") }"), json!("ab"), "hit"),
        ("subject", json!("${ .source == \"/s\" }"), json!("ab"), "hit"),
        ("subject", json!("${ {a: .} | .a == $event.subject }"), json!("ab"), "hit"),
        ("subject", json!("${ error }"), json!(null), "miss"),
        ("subject", json!("${ length }"), json!("ab"), "fault"),
        ("subject", json!("${ true, true }"), json!("ab"), "fault"),
        ("subject", json!("${ def f: f; f }"), json!("ab"), "fault"),
    ] {
        assert_eq!(verdict(json!({"with": {name: wanted}}), json!({name: sent})), expected, "{wanted} on {sent}");
    }
}

#[test]
fn data_matches_by_subset_and_expression() {
    for (wanted, sent, expected) in [
        (json!({"a": {"b": 1}}), json!({"a": {"b": 1.0, "c": 2}, "d": 3}), "hit"),
        (json!({"a": 1}), json!({"a": "1"}), "miss"),
        (json!({"a": [1]}), json!({"a": [1, 2]}), "miss"),
        (json!({"a": [{"x": 1, "y": 2}]}), json!({"a": [{"y": 2, "x": 1}]}), "hit"),
        (json!({"a": null}), json!({"a": null}), "hit"),
        (json!({"a": null}), json!({}), "miss"),
        (json!({"a": {}}), json!({"a": 1}), "miss"),
        (json!({"a": "x.*"}), json!({"a": "xy"}), "miss"),
        (json!({"a": "${ . > 1 }"}), json!({"a": 2}), "hit"),
        (json!({"a": "${ . < 1 }"}), json!({}), "miss"),
        (json!({"a": "${ error }", "b": 1}), json!({"a": 1, "b": 2}), "miss"),
        (json!({"a": "x"}), json!({"a": "${ \"x\" }"}), "miss"),
        (json!("x.*"), json!("xy"), "hit"),
        (json!("${ .bpm < 60 or .bpm > 100 }"), json!({"bpm": 80}), "miss"),
        (json!("${ .bpm < 60 or .bpm > 100 }"), json!({}), "hit"),
        (json!("${ .bpm < 60 }"), json!(null), "miss"),
        (json!("${ .data.team == 1 }"), json!({"team": 1}), "hit"),
        (json!("${ .type == \"t\" and (.data.team | . == 1) }"), json!({"team": 1}), "hit"),
        (json!("${ .items | any(.data == 1) }"), json!({"items": [{"data": 1}]}), "hit"),
        (json!("${ .data.team == 1 }"), json!({"data": {"team": 1}}), "noted"),
        (json!("${ .data.team == 1 }"), json!({"team": 1, "data": {}}), "fault"),
        (json!("${ .data.team == 1 }"), json!({"team": 1, "data": {"team": 1}}), "hit"),
        (json!("${ $data.team == $event.data.team and $data.team == 1 }"), json!({"team": 1, "data": 0}), "hit"),
    ] {
        assert_eq!(verdict(json!({"with": {"data": wanted}}), json!({"data": sent})), expected, "{wanted} on {sent}");
    }
}

#[test]
fn keys_come_from_the_envelope_or_the_payload_and_can_be_expected() {
    let data = json!({"n": 1.0, "room": 9, "id": 7, "none": null, "o": {"b": 1, "a": "x"}, "big": u64::MAX});
    let fields = json!({"room": "4", "userid": "u", "data": data});
    for (key, expected) in [
        (json!({"from": "room"}), "4"),
        (json!({"from": "${ .room }"}), "4"),
        (json!({"from": "id"}), "1"),
        (json!({"from": "userId"}), "u"),
        (json!({"from": ".data.room"}), "9"),
        (json!({"from": ".n"}), "1"),
        (json!({"from": ".o.a"}), "x"),
        (json!({"from": ".o"}), r#"{"a":"x","b":1}"#),
        (json!({"from": ".big | ."}), "18446744073709551615"),
        (json!({"from": ".o.a | ascii_upcase"}), "X"),
        (json!({"from": ".room + .data.o.a"}), "4x"),
        (json!({"from": ".n", "expect": "1"}), "1"),
        (json!({"from": ".n", "expect": "${ . > 0 }"}), "1"),
        (json!({"from": ".room", "expect": "${ 2 + 2 }"}), "4"),
        (json!({"from": ".n", "expect": "01"}), "miss"),
        (json!({"from": ".n", "expect": "${ . > 1 }"}), "miss"),
        (json!({"from": ".data.none"}), "fault"),
        (json!({"from": ".absent"}), "fault"),
        (json!({"from": ".n | keys"}), "fault"),
    ] {
        let filter = json!({"with": {"type": "t"}, "correlate": {"k": key}});
        let trigger = trigger(json!({"one": filter}));
        let found = hit(&trigger, &event(fields.clone())).map(|hit| trigger.awaiting(&hit).keys["k"].clone());
        assert_eq!(found.as_deref().unwrap_or_else(|| verdict(filter, fields.clone())), expected, "{key}");
    }
}

#[test]
fn load_errors_name_their_field() {
    let (a, none) = (keyed("a", ""), Value::Null);
    let with = |with| json!({"one": {"with": with}});
    let key = |key| json!({"all": [a, {"with": {"type": "b"}, "correlate": {"k": key}}]});
    for (on, options, field) in [
        (json!({}), &none, "on"),
        (json!({"one": a, "any": []}), &none, "on"),
        (json!({"al": [a]}), &none, "on.al"),
        (json!({"all": []}), &none, "on.all"),
        (json!({"all": vec![&a; 33]}), &none, "on.all"),
        (json!({"all": [a], "until": "true"}), &none, "on.until"),
        (json!({"any": [a], "until": false}), &none, "on.until"),
        (json!({"any": [a], "until": {"any": []}}), &none, "on.until.any"),
        (with(json!({})), &none, "on.one.with"),
        (with(json!({"type": "a)|(b"})), &none, "on.one.with.type"),
        (with(json!({"type": ["a"]})), &none, "on.one.with.type"),
        (with(json!({"source": "https://x/{id}"})), &none, "on.one.with.source"),
        (with(json!({"time": "noon"})), &none, "on.one.with.time"),
        (with(json!({"data": {"a": "${ 1 + }"}})), &none, "on.one.with.data.a"),
        (key(json!({})), &none, "on.all[1].correlate.k.from"),
        (key(json!({"from": "id", "expect": "${ $context.id }"})), &none, "on.all[1].correlate.k.expect"),
        (json!({"one": a}), &json!({"expire": "P1M"}), "events.expire"),
        (json!({"one": a}), &json!({"batch": {}}), "events.batch"),
        (json!({"all": [a, a]}), &json!({"batch": {"size": 5001}}), "events.batch.size"),
        (json!({"any": [a], "until": "true"}), &json!({"debounce": "PT1S"}), "events"),
    ] {
        assert_eq!(EventTrigger::parse(&on, None, Some(options), &mut Vec::new()).unwrap_err().field, field, "{on}");
    }
}

#[test]
fn doubtful_filters_are_warned_about() {
    let on = json!({"all": [keyed("a.*", "k"), keyed("b*", "j"), {"with": {"data": "${ .data.x }"}}]});
    let mut warnings = Vec::new();
    EventTrigger::parse(&on, None, None, &mut warnings).unwrap();
    let fields: Vec<_> = warnings.iter().map(|warning| warning.field.as_str()).collect();
    assert_eq!(fields, ["on.all[0].with.type", "on.all[1].with.type", "on.all[2].with.data", "on.all"]);
}

#[test]
fn input_follows_read() {
    let events = [event(json!({"data": {"a": 1}})), event(json!({"data_base64": "/w=="})), event(json!({}))];
    let texts = events.each_ref().map(Event::json);
    for (read, expected) in [
        (json!(null), json!(events)),
        (json!("data"), json!([{"a": 1}, "/w==", null])),
        (json!("raw"), json!(["{\"a\":1}", "/w==", null])),
    ] {
        let trigger = EventTrigger::parse(&json!({"any": []}), Some(&read), None, &mut Vec::new()).unwrap();
        assert_eq!(trigger.input(&texts), expected.to_string());
    }
}

#[test]
fn only_keys_that_every_event_of_a_run_shares_choose_the_shard() {
    let affinity = |on: &Value, kind, k: Value| {
        hit(&trigger(on.clone()), &event(json!({"type": kind, "data": {"k": k, "j": kind}}))).unwrap().affinity()
    };
    let join = json!({"all": [keyed("a", "kj"), keyed("b", "k")]});
    assert_eq!(affinity(&join, "a", json!(1)), affinity(&join, "b", json!("1")));
    assert_ne!(affinity(&join, "a", json!(1)), affinity(&join, "b", json!(2)));
    assert_eq!(affinity(&json!({"any": [keyed("a", "k")]}), "a", json!(1)), Affinity::Stateless);
    let read_differently = json!({"with": {"type": "a"}, "correlate": {"k": {"from": ".data.j"}}});
    for other in [keyed("b", ""), read_differently] {
        assert_eq!(affinity(&json!({"all": [keyed("a", "k"), other]}), "a", json!(1)), Affinity::Whole);
    }
}

#[test]
fn the_fingerprint_ignores_spelling_and_the_description_is_plain() {
    let print = |with, expire| trigger_with(&json!({"one": {"with": with}}), &json!({"expire": expire})).fingerprint();
    assert_eq!(print(json!({"type": "a", "id": "b"}), "P1D"), print(json!({"id": "b", "type": "a"}), "PT24H"));
    assert_ne!(print(json!({"type": "a"}), "P1D"), print(json!({"type": "b"}), "P1D"));

    let join =
        trigger_with(&json!({"all": [keyed("paid", "k"), keyed("shipped", "k")]}), &json!({"debounce": "PT90S"}));
    assert_eq!(join.describe(), "paid and shipped, by k, 1m 30s of quiet");
    let awaiting = join.awaiting(&hit(&join, &event(json!({"type": "paid", "data": {"k": 7}}))).unwrap());
    assert_eq!(
        json!(awaiting),
        json!({"keys": {"k": "7"}, "has": ["paid"], "waitsFor": ["shipped", "1m 30s of quiet"]})
    );
}

#[test]
fn the_index_narrows_thousands_of_filters_to_those_that_can_match() {
    let with = |n: usize| match n % 4 {
        0 => json!({"type": format!("t{n}")}),
        1 => json!({"type": "t", "subject": format!("s{n}")}),
        2 => json!({"type": "t", "data": {"shop": {"id": n}}}),
        _ => json!({"type": "t.*", format!("x{n}"): n}),
    };
    let mut triggers: Vec<_> = (0..2000).map(|n| trigger(json!({"one": {"with": with(n)}}))).collect();
    triggers.push(trigger(json!({"any": [keyed("t", ""), keyed("t8", "")], "until": {"one": keyed("end", "")}})));
    let index = Index::new(triggers.iter());
    for (fields, expected) in [
        (json!({"type": "t8"}), vec![8, 2000]),
        (json!({"type": "end"}), vec![2000]),
        (json!({"subject": "s5", "x7": 7, "data": {"shop": {"id": 6.0}}}), vec![5, 6, 7, 2000]),
        (json!({"type": "u", "subject": "s5"}), vec![]),
    ] {
        let event = event(fields);
        assert_eq!(index.candidates(&View::new(&event))[..], expected);
        assert_eq!(Vec::from_iter((0..triggers.len()).filter(|&n| hit(&triggers[n], &event).is_some())), expected);
    }
}

#[test]
fn comparisons_are_indexed_without_changing_any_verdict() {
    let forms = [
        |x: &str| json!({"data": format!("${{ .shop == {x} }}")}),
        |x: &str| json!({"data": format!("${{ ((.shop) == {x} and .paid) and true }}")}),
        |x: &str| json!({"data": format!("${{ .data.shop == {x} }}")}),
        |x: &str| json!({"data": {"shop": format!("${{ . == {x} }}")}}),
        |x: &str| json!({"data": format!("${{ (.shop | tonumber) % 10 == {x} }}")}),
        |x: &str| json!({"data": format!("${{ .shop[]? == {x} }}")}),
        |x: &str| json!({"data": format!("${{ .shop == {x} or .paid }}")}),
        |x: &str| json!({"data": format!("${{ .paid and .shop == {x} }}")}),
        |x: &str| json!({"subject": format!("${{ ascii_downcase == {x} }}")}),
        |x: &str| json!({"subject": format!("${{ .subject # a == 1\n == {x} }}")}),
    ];
    let literals = ["0", "1", "1.0", "2", r#""1""#, r#""a==b""#, r#""a\n""#, "true", "null", "9007199254740993"];
    let with = forms.iter().flat_map(|form| literals.map(form));
    let triggers: Vec<_> = with.map(|with| trigger(json!({"one": {"with": with}}))).collect();
    let index = Index::new(triggers.iter());
    let shops = json!([1, 1.0, -0.0, 12, "1", "a==b", "a\n", true, null, [], [2], [1, 2], {}, 9007199254740993u64]);
    for shop in shops.as_array().unwrap() {
        let nested = json!({"shop": 2, "data": {"shop": shop}});
        for data in [json!({"shop": shop, "paid": true}), json!({"shop": shop}), nested, shop.clone()] {
            let event = event(json!({"subject": "A==B", "data": data}));
            let candidates = index.candidates(&View::new(&event));
            let passed_over = (0..triggers.len()).filter(|number| !candidates.contains(number));
            let wrongly = passed_over.filter(|&number| !matches!(triggers[number].test(&event), Verdict::Miss));
            assert_eq!(wrongly.collect::<Vec<_>>(), [0; 0], "{data}");
        }
    }

    let by_shop = (0..1000).flat_map(|shop| forms[..4].iter().map(move |form| form(&shop.to_string())));
    let triggers: Vec<_> = by_shop.map(|with| trigger(json!({"one": {"with": with}}))).collect();
    let event = event(json!({"data": {"shop": 7}}));
    assert_eq!(Index::new(triggers.iter()).candidates(&View::new(&event))[..], [28, 29, 30, 31]);
}
