use serde_json::{Value, json};

use super::*;
use crate::Time;

fn kafka_headers(binary: &Binary) -> Vec<(String, String)> {
    let mut headers = Vec::new();
    binary.each_kafka_header(|name, value| headers.push((name.to_owned(), value.to_owned())));
    headers
}

const STRUCTURED: (&str, &str) = ("Content-Type", "Application/CloudEvents+JSON; charset=utf-8");
const BATCH: (&str, &str) = ("content-type", "application/cloudevents-batch+json");
const HTTP: [(&str, &str); 4] = [("CE-SpecVersion", "1.0"), ("ce-id", "1"), ("ce-source", "/s"), ("ce-type", "t")];
const KAFKA: [(&str, &str); 4] = [("CE_specversion", "1.0"), ("ce_id", "1"), ("ce_source", "/s"), ("ce_type", "t")];

fn envelope(changes: Value) -> Value {
    let mut event = json!({"specversion": "1.0", "id": "1", "source": "/s", "type": "t"});
    event.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    event
}

fn structured(changes: Value) -> Result<Event, Invalid> {
    Event::from_json(format!("{:#}", envelope(changes)).as_bytes())
}

fn value(event: &Event) -> Value {
    serde_json::from_str(event.json()).unwrap()
}

fn http(headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Result<Vec<Event>, Refusal> {
    read_http(headers.iter().map(|(name, value)| (*name, value.as_bytes())), body.as_ref(), 1000)
}

fn kafka(headers: &[(&str, &str)], value: Option<&[u8]>) -> Result<Option<Event>, Refusal> {
    let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.as_bytes())).collect();
    Record { headers: &headers, value, ..Record::default() }.read(1000)
}

#[test]
fn a_payload_reads_the_same_in_every_mode_and_survives_forwarding() {
    let cases: [(Option<&str>, &[u8], Value); 10] = [
        (Some("application/json"), b"{ \"a\": [1, \"x y\"] }", json!({"data": {"a": [1, "x y"]}})),
        (Some("application/vnd.x+JSON;v=1"), b"\xef\xbb\xbf7\r\n", json!({"data": 7})),
        (Some("text/json"), br#""{\"a\":1}""#, json!({"data": "{\"a\":1}"})),
        (Some("text/plain"), b"{\"a\":1}\n", json!({"data": "{\"a\":1}\n"})),
        (Some("image/png"), b"\xff\x00", json!({"data_base64": "/wA="})),
        (Some("application/json"), b"", json!({})),
        (Some("application/json"), b"null", json!({"data": null})),
        (None, b"[true]", json!({"data": [true]})),
        (None, b"hello", json!({"data": "hello"})),
        (None, b"\xff", json!({"data_base64": "/w=="})),
    ];
    for (content_type, body, mut fields) in cases {
        fields["datacontenttype"] = json!(content_type);
        let expected = structured(fields.clone()).unwrap();
        assert_eq!(value(&expected)["data"], fields["data"]);
        assert_eq!(value(&expected)["data_base64"], fields["data_base64"]);
        let typed = Vec::from_iter(content_type.map(|value| ("content-type", value)));
        assert_eq!(http(&[&HTTP, &typed[..]].concat(), body).unwrap()[0], expected);
        assert_eq!(kafka(&[&KAFKA, &typed[..]].concat(), Some(body)).unwrap().unwrap(), expected);
        let encoded = structured(json!({"datacontenttype": content_type, "data_base64": BASE64.encode(body)}));
        assert_eq!(encoded.unwrap(), expected);
        assert_eq!(Event::from_json(expected.json().as_bytes()).unwrap(), expected);

        let binary = expected.binary();
        let headers = kafka_headers(&binary);
        let headers: Vec<_> = headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        assert_eq!(kafka(&headers, Some(&binary.body)).unwrap().unwrap().fingerprint(), expected.fingerprint());
    }
}

#[test]
fn attributes_are_normalised() {
    for (sent, expected) in [
        (json!({"n": 5, "ok": true, "gone": null}), json!({"n": "5", "ok": "true"})),
        (json!({"data": null, "data_base64": "/w=="}), json!({"data_base64": "/w=="})),
        (json!({"data": null, "datacontenttype": "text/xml"}), json!({"datacontenttype": "text/xml"})),
        (
            json!({"TraceID": "a", "averyveryveryverylongname": ""}),
            json!({"traceid": "a", "averyveryveryverylongname": ""}),
        ),
        (json!({"txId": "a", "txid": "b"}), json!({"txId": "a", "txid": "b"})),
        (
            json!({"time": "2027-01-01T01:00:00.123456789+01:00"}),
            json!({"time": "2027-01-01T01:00:00.123456789+01:00"}),
        ),
        (
            json!({"specversion": "0.3", "schemaurl": "/x", "datacontentencoding": "Base64", "data": "WzFd"}),
            json!({"dataschema": "/x", "data": [1]}),
        ),
    ] {
        assert_eq!(value(&structured(sent).unwrap()), envelope(expected));
    }
    let big = r#"{"specversion":"1.0","id":"1","source":"/s","type":"t","data":123456789012345678901234567890}"#;
    assert_eq!(Event::from_json(big.as_bytes()).unwrap().json(), big);
}

#[test]
fn a_null_payload_is_passed_on_and_is_no_other_event_than_one_without() {
    let (null, absent) = (structured(json!({"data": null})).unwrap(), structured(json!({})).unwrap());
    assert_eq!((value(&null).get("data"), value(&absent).get("data")), (Some(&Value::Null), None));
    assert_eq!((null.binary().content_type, &*null.binary().body), (Some("application/json"), &b"null"[..]));
    assert_eq!((null.data(), null.fingerprint()), (None, absent.fingerprint()));
}

#[test]
fn every_time_that_rfc_3339_allows_is_taken() {
    for time in [
        "2027-01-01t01:00:00z",
        "2016-12-31T23:59:60Z",
        "2027-01-01T01:00:00.123456789012-00:00",
        "0001-01-01T00:00:00+14:00",
        "9999-12-31T23:59:59.9999999Z",
    ] {
        assert_eq!(structured(json!({"time": time})).unwrap().attribute("time").unwrap(), time);
    }
    for time in ["9999-12-32T00:00:00Z", "2027-01-01T01:00:00.123456789012"] {
        assert_eq!(structured(json!({"time": time})).unwrap_err().field, "time");
    }
}

#[test]
fn a_refusal_names_the_attribute() {
    let deep = (0..101).fold(json!(1), |inner, _| json!([inner]));
    for (changes, field) in [
        (json!({"id": null}), "id"),
        (json!({"source": ""}), "source"),
        (json!({"type": 5}), "type"),
        (json!({"id": "a\u{0}b"}), "id"),
        (json!({"specversion": "0.2"}), "specversion"),
        (json!({"time": "yesterday"}), "time"),
        (json!({"nested": {"a": 1}}), "nested"),
        (json!({"two words": 1}), "two words"),
        (json!({"data": 1, "data_base64": "AA=="}), "data_base64"),
        (json!({"data_base64": "!"}), "data_base64"),
        (json!({"data_base64": "ew==", "datacontenttype": "application/json"}), "data"),
        (json!({"data": deep}), "data"),
    ] {
        assert_eq!(structured(changes).unwrap_err().field, field);
    }
    assert_eq!(Event::from_json(br#"{"id":"1","id":"2"}"#).unwrap_err().field, "id");
}

#[test]
fn http_refusals_have_the_right_status_and_place() {
    let good = envelope(json!({}));
    let large = envelope(json!({"data": "x".repeat(1000)}));
    for (headers, body, status, field) in [
        (&[STRUCTURED][..], "{".to_owned(), 400, ""),
        (&[STRUCTURED], large.to_string(), 413, ""),
        (&[("content-type", "application/cloudevents+avro")], good.to_string(), 415, ""),
        (&[BATCH], good.to_string(), 400, ""),
        (&[BATCH], json!([good, envelope(json!({"id": ""}))]).to_string(), 400, "[1].id"),
        (&[BATCH], json!([good, good, large]).to_string(), 413, "[2]"),
        (&HTTP[..3], String::new(), 400, "type"),
        (&HTTP[1..], "{}".to_owned(), 400, "specversion"),
        (&[&HTTP[..], &[("ce-id", "2")]].concat(), String::new(), 400, "id"),
        (&[&HTTP[..], &[("ce-data", "2")]].concat(), String::new(), 400, "data"),
    ] {
        let refusal = http(headers, &body).unwrap_err();
        assert_eq!((refusal.status(), refusal.invalid().field.as_str()), (status, field), "{refusal}");
    }
    assert_eq!(read_http([("ce-id", &b"\xff"[..])], b"", 1).unwrap_err().invalid().field, "id");
    assert_eq!(http(&[BATCH], json!(vec![&good; 50]).to_string()).unwrap().len(), 50);
    assert_eq!(http(&[BATCH], "[]").unwrap(), []);
    assert_eq!(http(&[("content-type", "application/json")], good.to_string()).unwrap().len(), 1);
}

#[test]
fn only_http_headers_are_decoded_and_only_when_well_formed() {
    for (sent, expected) in [
        ("Euro%20%E2%82%AC", "Euro €"),
        ("%2541", "%41"),
        (r#""a \"b\"%21""#, "a \"b\"!"),
        ("100% of%20it", "100% of%20it"),
        ("%FF", "%FF"),
    ] {
        let event = http(&[&HTTP[..], &[("ce-subject", sent)]].concat(), "").unwrap().remove(0);
        assert_eq!(event.attribute("subject").unwrap(), expected);
        let mut headers = Vec::new();
        event.binary().each_http_header(|name, value| headers.push((name.to_owned(), value.to_owned())));
        let headers: Vec<_> = headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        assert_eq!(http(&headers, "").unwrap()[0], event);
        let event = kafka(&[&KAFKA[..], &[("ce_subject", "earlier"), ("ce_subject", sent)]].concat(), None);
        assert_eq!(event.unwrap().unwrap().attribute("subject").unwrap(), sent);
    }
}

#[test]
fn kafka_tells_tombstones_events_and_rubbish_apart() {
    let good = envelope(json!({})).to_string();
    assert_eq!(kafka(&[], None), Ok(None));
    assert_eq!(kafka(&[STRUCTURED], None), Ok(None));
    assert_eq!(kafka(&KAFKA, None).unwrap().unwrap().json(), good);
    assert_eq!(kafka(&[], Some(good.as_bytes())).unwrap().unwrap().json(), good);
    assert_eq!(kafka(&[], Some(b"{broken")).unwrap_err().status(), 400);
    assert_eq!(kafka(&[BATCH], Some(b"[]")).unwrap_err().status(), 415);
    assert_eq!(kafka(&KAFKA, Some(&[b'x'; 1001])).unwrap_err().status(), 413);
}

#[test]
fn a_plain_record_is_wrapped() {
    let record = Record { topic: "orders", partition: 2, offset: 7, key: Some(b"k"), ..Record::default() };
    assert_eq!(record.wrap(100), Ok(None));
    let event =
        Record { value: Some(b"{\"a\": 1}"), timestamp: Some(Time::EPOCH), ..record }.wrap(100).unwrap().unwrap();
    let expected = json!({"id": "orders/2/7", "source": "/kafka/orders", "type": "kafka.record", "topic": "orders",
        "partitionkey": "k", "time": "1970-01-01T00:00:00Z", "data": {"a": 1}});
    assert_eq!(value(&event), envelope(expected));
}

#[test]
fn the_fingerprint_covers_identity_and_content_but_not_tracing_or_spelling() {
    let print = |changes| structured(changes).unwrap().fingerprint();
    assert_eq!(
        print(json!({"data": {"a": 1, "b": 2}})),
        print(json!({"data": {"b": 2.0, "a": 1}, "traceparent": "x"}))
    );
    for changes in
        [json!({"id": "2"}), json!({"source": "/t"}), json!({"type": "u"}), json!({"subject": "s"}), json!({"data": 0})]
    {
        assert_ne!(print(changes), print(json!({})));
    }
}

#[test]
fn an_event_is_built_from_attributes_and_data() {
    let attributes = [("type", "t"), ("source", "/s"), ("id", "1")];
    assert_eq!(Event::new(attributes, Data::Json(" [1, 2] ")), structured(json!({"data": [1, 2]})));
    assert_eq!(Event::new(attributes, Data::Json("[1,")).unwrap_err().field, "data");
}

#[test]
fn a_trace_header_stands_in_for_a_missing_attribute() {
    let (header, plain) = (("TraceParent", "00-ab-cd-01"), envelope(json!({})).to_string());
    let trace = |event: &Event| event.attribute(TRACEPARENT).map(Cow::into_owned);
    let headers = [(header.0, header.1.as_bytes())];
    let events = [
        http(&[&HTTP[..], &[header]].concat(), "").unwrap().remove(0),
        http(&[STRUCTURED, header], &plain).unwrap().remove(0),
        http(&[BATCH, header], format!("[{plain}]")).unwrap().remove(0),
        http(&[header], &plain).unwrap().remove(0),
        kafka(&[&KAFKA[..], &[header]].concat(), None).unwrap().unwrap(),
        kafka(&[STRUCTURED, header], Some(plain.as_bytes())).unwrap().unwrap(),
        kafka(&[header], Some(plain.as_bytes())).unwrap().unwrap(),
        Record { headers: &headers, value: Some(b"1"), ..Record::default() }.wrap(1000).unwrap().unwrap(),
    ];
    for event in events {
        assert_eq!(trace(&event).as_deref(), Some(header.1), "{event:?}");
        assert!(kafka_headers(&event.binary()).contains(&(TRACEPARENT.to_owned(), header.1.to_owned())));
    }
    let own = envelope(json!({"traceparent": "00-11-22-01"})).to_string();
    assert_eq!(trace(&http(&[header], own).unwrap()[0]).as_deref(), Some("00-11-22-01"));
    assert_eq!(trace(&http(&[("traceparent", "no trace")], plain).unwrap()[0]), None);
}

#[test]
fn a_plain_record_at_a_reused_offset_is_no_duplicate() {
    let print = |millis, leader_epoch| {
        let timestamp = Some(Time::from_millis(millis));
        let record = Record { timestamp, leader_epoch, value: Some(b"1"), ..Record::default() };
        record.wrap(1000).unwrap().unwrap().fingerprint()
    };
    assert_eq!(print(1, Some(0)), print(1, Some(0)));
    assert_ne!(print(1, Some(0)), print(2, Some(0)));
    assert_ne!(print(1, Some(0)), print(1, Some(1)));
}
