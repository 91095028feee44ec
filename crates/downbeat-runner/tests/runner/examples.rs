//! The documents in `examples/workflows` run against the stand-in beside them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use downbeat_runner::Request;
use serde_json::{Value, json};

use crate::world::{Answer, World, body, typed};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/workflows");

struct StandIn(Child);

impl Drop for StandIn {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Sends the request to the stand-in's port, whatever port it names.
fn forward(request: &Request, address: &str) -> Answer {
    let target = request.url.strip_prefix("http://127.0.0.1:9100").unwrap();
    let headers: String = request.headers.iter().flat_map(|(name, value)| [name, ": ", value, "\r\n"]).collect();
    let (method, length) = (&request.method, request.body.len());
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "{method} {target} HTTP/1.0\r\n{headers}Content-Length: {length}\r\n\r\n{}", body(request)).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    let (head, content) = reply.split_once("\r\n\r\n").unwrap();
    typed(head.split(' ').nth(1).unwrap().parse().unwrap(), "application/json", content.as_bytes())
}

#[tokio::test]
async fn the_examples_do_what_they_say() {
    let mut python = Command::new("python3");
    python.args([&format!("{FOLDER}/stand_in.py"), "0"]).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut stand_in = StandIn(python.spawn().expect("python3 is needed"));
    let mut printed = BufReader::new(stand_in.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = printed.next().unwrap().replace("listening on ", "");
    let example = async |name: &str, input: Value| {
        let document = std::fs::read_to_string(format!("{FOLDER}/{name}.yaml")).unwrap();
        assert!(downbeat_core::definition::read(&document).unwrap().definitions[0].warnings.is_empty());
        let address = address.clone();
        let world = World::new(move |request| forward(request, &address));
        (world.run(&document, input).await.unwrap(), world.log.into_inner())
    };

    let (output, log) = example("health-check", json!({})).await;
    assert_eq!(output, json!({"down": [{"service": "search", "status": 503}]}));
    assert_eq!((log.requests.len(), &log.emits[0]["data"]), (4, &output));

    assert_eq!(example("invoice-reminders", json!({})).await.0, json!({"reminded": ["A-101", "A-103"]}));

    let (output, log) = example("export-on-request", json!([{"data": {"email": "dee@example.com"}}])).await;
    assert!(output["link"].as_str().unwrap().ends_with(".csv") && log.waits.len() == 2);

    drop(stand_in);
    let messages: Vec<String> = printed.collect();
    assert!(
        messages.len() == 3 && messages.iter().zip(["ada@", "cho@", "dee@"]).all(|(message, to)| message.contains(to))
    );
}
