//! The HTTP target: one POST.

use std::time::{Duration, SystemTime};

use downbeat_core::event::Binary;
use downbeat_core::run::{LONGEST_OUTPUT, Transition};
use downbeat_core::start::Start;
use downbeat_core::target::{HeaderValue, HttpTarget};
use reqwest::header::{HeaderMap, HeaderName, RETRY_AFTER};
use reqwest::{Client, Method, Request, StatusCode};
use url::Url;
use uuid::Uuid;

use super::wait::{NoAnswer, Wait};
use super::{Attempt, Failure, Health, Outcome, Sending, Target, Targets};
use crate::outbound::{explain, is_forbidden, read_body};
use crate::settings::Settings;

/// How much of a refusal's body goes into the reason.
const QUOTED_CHARACTERS: usize = 200;
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

pub struct Http<'a>(pub &'a HttpTarget);

impl Target for Http<'_> {
    fn kind(&self) -> &'static str {
        "http"
    }

    fn default_concurrency(&self, settings: &Settings) -> usize {
        settings.concurrency
    }

    fn computes(&self) -> bool {
        false
    }

    fn start<'a>(&'a self, attempt: &'a mut Attempt<'_>) -> Sending<'a> {
        Box::pin(async move {
            let sent_at = attempt.began;
            match self.post(attempt).await {
                Ok(Ok(output)) => Ok(Outcome(Transition::Accepted { sent_at, output }, Health::Well)),
                Ok(Err(failure)) => Ok(failure.of_start(false)),
                Err(no_answer) => no_answer.outcome(sent_at, false),
            }
        })
    }
}

impl Http<'_> {
    /// A good answer is the reply's body, if anything wants it.
    async fn post(&self, attempt: &Attempt<'_>) -> Result<Result<Option<String>, Failure>, NoAnswer> {
        let (Http(target), targets, start) = (self, attempt.targets, attempt.start());
        // A run that ends with the response may take as long over it as its `timeout` allows.
        let length = match start.run.time_left(&start.schedule.policies, start.sent_at) {
            Some(left) if !target.callback => left,
            left => left.unwrap_or(Duration::MAX).min(targets.node.settings.request_timeout),
        };
        let (wait, mut secrets) = (Wait::begin(&targets.node, length), Vec::new());
        let (client, request) = match targets.request(target, start, &wait, &mut secrets) {
            Ok(ready) => ready,
            Err(failure) => return Ok(Err(failure)),
        };
        let mut response = match wait.on(client.execute(request)).await? {
            Ok(response) => response,
            Err(error) => return Ok(Err(failure_to_call(&error))),
        };
        // The status is the answer. A body that then fails to arrive changes nothing.
        let body =
            wait.on(read_body(&mut response, LONGEST_OUTPUT)).await.ok().and_then(Result::ok).unwrap_or_default();
        let text = || downbeat_runner::without_secrets(&String::from_utf8_lossy(&body), &secrets);
        let (status, headers) = (response.status(), response.headers());
        if status.is_success() {
            return Ok(Ok(attempt.wants_output().then(text)));
        }
        let mut failure = failure_of_status("the target", status, headers, &text());
        // To a repeated idempotency key, 409 says that the first request is still at work.
        if status == StatusCode::CONFLICT && (attempt.inherited || start.run.attempts > 0) {
            failure.retry = Some(retry_after(headers).unwrap_or_default());
        }
        Ok(Err(failure))
    }
}

impl Targets {
    /// Adds the secrets that the request carries to `secrets`.
    fn request(
        &self,
        target: &HttpTarget,
        start: Start<'_>,
        wait: &Wait,
        secrets: &mut Vec<String>,
    ) -> Result<(&Client, Request), Failure> {
        let run = start.run;
        let url = Url::parse(&target.url).map_err(Failure::lasting)?;
        let own_headers = target.headers.iter().map(|(name, value)| match value {
            HeaderValue::Text(text) => Ok((name, text.clone())),
            HeaderValue::Secret { name: secret, prefix } => self.secret_for(secret, &url).map(|secret| {
                secrets.push(secret.to_owned());
                (name, format!("{prefix}{secret}"))
            }),
        });
        let own_headers = own_headers.collect::<Result<Vec<_>, String>>()?;
        let (mut headers, body) = self.with_event(start, |event| (headers_of(&event), event.body.into_owned()))?;
        let mut add =
            |name, value: &str| value.parse().map(|value| headers.append(name, value)).map_err(Failure::lasting);
        add(IDEMPOTENCY_KEY, run.id.uuid().hyphenated().encode_lower(&mut Uuid::encode_buffer()))?;
        if let Some(traceparent) = run.detail().and_then(|detail| detail.traceparent.as_deref()) {
            add(TRACEPARENT, traceparent)?;
        }
        for (name, value) in own_headers {
            add(name.parse().map_err(Failure::lasting)?, &value)?;
        }
        let mut request = Request::new(Method::POST, url);
        *request.headers_mut() = headers;
        *request.body_mut() = Some(wait.body(body));
        Ok((self.outbound.client_for(request.url()).map_err(Failure::lasting)?, request))
    }

    /// A secret's text, if it may be sent to `url`.
    pub fn secret_for(&self, name: &str, url: &Url) -> Result<&str, String> {
        let secret = self
            .node
            .settings
            .secrets
            .get(name)
            .ok_or_else(|| format!("the configuration has no secret named {name:?}"))?;
        if !downbeat_runner::lists_host(&secret.hosts, url) {
            return Err(format!(
                "the secret {name:?} may not be sent to {}; add that host to the secret's hosts",
                url.authority()
            ));
        }
        secret.value.as_str().ok_or_else(|| format!("the secret {name:?} is not text"))
    }
}

fn headers_of(event: &Binary) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(event.attributes.len() + 8);
    event.each_http_header(|name, value| {
        // An event's names are letters and digits, and its values come percent-encoded.
        if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse()) {
            headers.append(name, value);
        }
    });
    headers
}

pub(super) fn failure_to_call(error: &reqwest::Error) -> Failure {
    match is_forbidden(error) || error.is_builder() {
        true => Failure::lasting(explain(error)),
        false if error.is_connect() => Failure::passing(explain(error), Health::Unreachable),
        false => Failure::passing(explain(error), Health::Refusing),
    }
}

pub(super) fn failure_of_status(who: &str, status: StatusCode, headers: &HeaderMap, body: &str) -> Failure {
    let quoted: String =
        body.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).take(QUOTED_CHARACTERS).collect();
    let reason = format!("{who} answered {status}{}{quoted}", if quoted.is_empty() { "" } else { ":" });
    let health = if matches!(status.as_u16(), 429 | 502..=504) { Health::Refusing } else { Health::Well };
    let may_pass = status.is_server_error() || matches!(status.as_u16(), 408 | 425 | 429);
    Failure { reason, health, retry: may_pass.then(|| retry_after(headers).unwrap_or_default()) }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse()
        .map(Duration::from_secs)
        .ok()
        .or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok())
}
