//! Whatever is read as an event, in any mode, is valid JSON, reads back as itself, and can be forwarded and matched.

#![no_main]

use std::sync::LazyLock;

use downbeat_core::event::{DEFAULT_MAX_BYTES, Event, Record, read_http};
use downbeat_core::on::EventTrigger;

type Headers<'a> = Vec<(&'a str, &'a [u8])>;

const REQUIRED: [(&str, &str); 4] = [("specversion", "1.0"), ("id", "1"), ("source", "/s"), ("type", "t")];

static TRIGGER: LazyLock<EventTrigger> = LazyLock::new(|| {
    let on = r#"{"all": [{"with": {"data": {"a": {"b": 1}}}, "correlate": {"k": {"from": ".data"}}},
        {"with": {"data": "${ .data.a > 0 }"}, "correlate": {"k": {"from": ".a | tostring"}}}]}"#;
    EventTrigger::parse(&on.parse().unwrap(), Some(&"raw".into()), None, &mut Vec::new()).unwrap()
});

libfuzzer_sys::fuzz_target!(|input: (bool, Headers, &[u8])| {
    let (is_binary, mut headers, body) = input;
    let required = ["ce-", "ce_"].map(|prefix| REQUIRED.map(|(name, value)| (format!("{prefix}{name}"), value)));
    if is_binary {
        headers.extend(required.iter().flatten().map(|(name, value)| (name.as_str(), value.as_bytes())));
    }
    let record = Record { topic: "t", key: Some(body), headers: &headers, value: Some(body), ..Record::default() };
    let from_kafka = [record.read(DEFAULT_MAX_BYTES), record.wrap(DEFAULT_MAX_BYTES)].into_iter().flatten().flatten();
    for event in read_http(headers.iter().copied(), body, DEFAULT_MAX_BYTES).into_iter().flatten().chain(from_kafka) {
        let again = Event::from_json(event.json().as_bytes()).unwrap();
        assert_eq!((&again, again.fingerprint()), (&event, event.fingerprint()));
        event.binary().each_http_header(|name, value| assert!(!format!("{name}{value}").contains(char::is_control)));
        TRIGGER.test(&event);
        TRIGGER.input(&[event.json()]);
    }
});
