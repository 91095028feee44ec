//! Sends workflows' requests on kept-alive connections, and on a new one when the server has just closed the old.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use downbeat_runner::{NoReply, Request, Response, host_and_port};
use parking_lot::Mutex;
use reqwest::header::{CONNECTION, CONTENT_LENGTH};
use reqwest::{RequestBuilder, StatusCode};
use rustc_hash::FxHashMap;
use url::Url;

use crate::outbound::{Outbound, explain, read_body};
use crate::settings::Settings;
use crate::targets::http::{failure_of_status, failure_to_call};

/// A connection that lasts this long after a request was not closing when the request was written.
const CLOSING_TIME: Duration = Duration::from_secs(10);
/// Longer than the client keeps an idle connection.
const KEPT_ALIVE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Connections {
    /// Apart from the HTTP target's, so that `answered` knows of all that it holds.
    kept: OnceLock<reqwest::Result<Outbound>>,
    /// Its requests all ask to close, so it never has one to reuse.
    single_use: OnceLock<reqwest::Result<Outbound>>,
    /// When each `host:port` last answered. The client does not say whether it reused a connection, but it can only
    /// have one to a host that is here.
    answered: Mutex<FxHashMap<String, Instant>>,
}

impl Connections {
    /// Sends the request twice at most. The second connection is new, so a failure on it is the server's own.
    pub async fn exchange(&self, url: &Url, request: &Request, settings: &Settings) -> Result<Response, NoReply> {
        let (host, began) = (host_and_port(url), Instant::now());
        let mut sent = build(&self.kept, url, request, settings)?.send().await;
        let was_resent = met_a_close(&sent) && began.elapsed() < CLOSING_TIME && self.may_have_reused(&host);
        if was_resent {
            sent = build(&self.single_use, url, request, settings)?.header(CONNECTION, "close").send().await;
        }
        let mut response = sent.map_err(no_reply)?;
        // The connection may be in use again before the body has been read here.
        self.note_answer(host.clone());
        let body = read_body(&mut response, request.max_reply_bytes).await.map_err(no_reply)?;
        self.note_answer(host);
        if body.len() > request.max_reply_bytes {
            let limit = request.max_reply_bytes;
            return Err(NoReply::Lasting(format!("the reply is longer than the limit of {limit} bytes")));
        }
        let (status, headers) = (response.status(), response.headers());
        let retry_after = if status.is_success() { None } else { failure_of_status("", status, headers, "").retry };
        let headers = headers
            .iter()
            .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned()));
        Ok(Response { status: status.as_u16(), headers: headers.collect(), body, retry_after, was_resent })
    }

    fn may_have_reused(&self, host: &str) -> bool {
        self.answered.lock().get(host).is_some_and(|at| at.elapsed() < KEPT_ALIVE)
    }

    fn note_answer(&self, host: String) {
        let mut answered = self.answered.lock();
        if answered.len() == answered.capacity() {
            answered.retain(|_, at| at.elapsed() < KEPT_ALIVE);
        }
        answered.insert(host, Instant::now());
    }
}

fn build(
    clients: &OnceLock<reqwest::Result<Outbound>>,
    url: &Url,
    request: &Request,
    settings: &Settings,
) -> Result<RequestBuilder, NoReply> {
    let clients = clients.get_or_init(|| Outbound::new(settings.listen, settings.allowed_hosts.clone()));
    let clients = clients.as_ref().map_err(|error| NoReply::Lasting(explain(error)))?;
    let client = clients.client_for(url).map_err(|forbidden| NoReply::Lasting(forbidden.to_string()))?;
    let method =
        request.method.parse().map_err(|_| NoReply::Lasting(format!("{:?} is not an HTTP method", request.method)))?;
    let mut call = client.request(method, url.clone());
    for (name, value) in &request.headers {
        call = call.header(name, value);
    }
    if !request.body.is_empty() || matches!(&*request.method, "POST" | "PUT" | "PATCH") {
        call = call.header(CONTENT_LENGTH, request.body.len()).body(request.body.clone());
    }
    Ok(call)
}

/// Some servers write a 408 as they close an idle connection.
fn met_a_close(sent: &reqwest::Result<reqwest::Response>) -> bool {
    match sent {
        Ok(response) => {
            let closes = response.headers().get(CONNECTION);
            response.status() == StatusCode::REQUEST_TIMEOUT
                && closes.is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"close"))
        }
        Err(error) => error.is_request() && !error.is_connect(),
    }
}

fn no_reply(error: reqwest::Error) -> NoReply {
    let failure = failure_to_call(&error);
    if failure.retry.is_some() { NoReply::Passing(failure.reason) } else { NoReply::Lasting(failure.reason) }
}
