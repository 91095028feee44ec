//! Makes one call: authenticates, sends, and turns the reply into data without secrets.

mod authentication;
mod cache;
mod message;
mod openapi;

use std::pin::pin;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::expr::Datum;
use futures::channel::oneshot;
use futures::future::{Either, select};

use crate::error::{Fallible, Passing, Standard};
use crate::program::{Call, CallOutput};
use crate::secrets::{REMOVED, Revealed, Vault};
use crate::step::cut;
use crate::{Host, NoReply, Request, Response, WorkflowError, limits};
pub use authentication::check_oauth2;
use message::Draft;
pub use message::check_method;

/// The host gets this long past a time-out around the call, so that it is that time-out which ends it.
const GRACE: Duration = Duration::from_secs(1);
/// How much of a failed reply its error quotes.
const QUOTED_BYTES: usize = 500;

/// A call with its expressions evaluated.
pub struct Outgoing<'a> {
    pub call: &'a Call,
    pub key: String,
    pub attempt: u32,
    /// The server may have had it before.
    pub is_repeat: bool,
    /// The first time-out around it.
    pub deadline: Option<Time>,
    pub request: Revealed,
    pub authentication: Revealed,
    pub document_uri: Revealed,
    pub document_authentication: Revealed,
    pub reply: Option<oneshot::Sender<Fallible<Datum>>>,
}

/// What the requests of one call share.
struct Line<'a, H> {
    host: &'a H,
    vault: &'a Vault,
    timeout: Duration,
    attempt: u32,
    /// Credentials made from secrets, which a server might echo.
    derived: Vec<String>,
}

impl Outgoing<'_> {
    pub fn is_wanted(&self) -> bool {
        self.reply.as_ref().is_some_and(|reply| !reply.is_canceled())
    }

    /// Makes the call and hands over its result, or gives up as soon as its task is dropped.
    pub async fn deliver(mut self, vault: &Vault, host: &impl Host) {
        let Some(mut reply) = self.reply.take() else { return };
        let result = match select(reply.cancellation(), pin!(self.perform(vault, host))).await {
            Either::Left(_) => return,
            Either::Right((result, _)) => result,
        };
        let _no_longer_wanted = reply.send(result);
    }

    async fn perform(&self, vault: &Vault, host: &impl Host) -> Fallible<Datum> {
        let parts = [&self.request, &self.authentication, &self.document_uri, &self.document_authentication];
        let derived = parts.iter().flat_map(|part| &part.derived).cloned().collect();
        let timeout = self.deadline.map_or(limits::CALL_TIME, |deadline| deadline.since(host.now()) + GRACE);
        let mut line = Line { host, vault, timeout, attempt: self.attempt, derived };
        let result = self.exchange(&mut line).await;
        result.map_err(|error| error.map_text(|text| vault.conceal_text(text, &line.derived)).into())
    }

    async fn exchange(&self, line: &mut Line<'_, impl Host>) -> Fallible<Datum> {
        let mut draft = match &self.call.operation {
            None => Draft::from_arguments(&self.request.value)?,
            Some(operation) => {
                let api = Box::pin(line.api(&self.document_uri, &self.document_authentication)).await?;
                api.draft(&operation.id, self.request.value.get("parameters"))?
            }
        };
        draft.default_header("Idempotency-Key", &self.key);
        draft.is_call = true;
        let response = line.send_as(&mut draft, &self.request.carries, &self.authentication).await?;
        if response.status == 409 && (self.is_repeat || response.was_resent) {
            return Err(line.refusal(&draft, &response).passing(Some(Passing::StillAtWork)));
        }
        if !(200..if self.call.accepts_redirect { 400 } else { 300 }).contains(&response.status) {
            return Err(line.refusal(&draft, &response));
        }
        let content = || message::content(&response, |bytes| line.base64(bytes));
        let output = match self.call.output {
            CallOutput::Raw => line.base64(&response.body),
            CallOutput::Content => content()?,
            CallOutput::Response => {
                let request = [
                    ("method", draft.method.as_str().into()),
                    ("uri", draft.uri.as_str().into()),
                    (
                        "headers",
                        message::header_map(&draft.headers, |name| (name == "authorization").then_some(REMOVED)),
                    ),
                ];
                Datum::object([
                    ("request", Datum::object(request)),
                    ("statusCode", usize::from(response.status).into()),
                    ("headers", message::header_map(&response.headers, |_| None)),
                    ("content", content()?),
                ])
            }
        };
        Ok(line.vault.conceal(&output, &line.derived))
    }
}

impl<H: Host> Line<'_, H> {
    /// Every request leaves through here, and only if each secret that it `carries` may go where it goes.
    async fn send(&self, draft: &Draft, carries: &[usize]) -> Fallible<Response> {
        let url = draft.checked_url()?;
        if !carries.is_empty() {
            self.vault.check_destination(carries, &url)?;
        }
        let request = Request {
            method: draft.method.clone(),
            url: url.as_str().into(),
            headers: draft.headers.clone(),
            body: draft.body.clone(),
            timeout: self.timeout,
            max_reply_bytes: limits::REPLY_BYTES,
            attempt: self.attempt,
            is_call: draft.is_call,
        };
        let (broken, at_once) = (Standard::Communication(500), Passing::Failed { retry_after: Duration::ZERO });
        let (kind, cause, passing) = match self.host.http(request).await {
            Ok(response) if response.body.len() <= limits::REPLY_BYTES => return Ok(response),
            Ok(_) => (broken, format!("the reply goes past the limit of {} MiB", limits::REPLY_BYTES >> 20), None),
            Err(NoReply::Unanswered) => {
                let passing = if draft.is_call { Passing::Unanswered } else { at_once };
                (Standard::Timeout, format!("no reply in {} seconds", self.timeout.as_secs()), Some(passing))
            }
            Err(NoReply::Passing(cause)) => (broken, cause, Some(at_once)),
            Err(NoReply::Lasting(cause)) => (broken, cause, None),
        };
        let cause = cause.replace(url.as_str(), "the URL");
        Err(kind.error(format_args!("{} failed: {cause}", self.name(draft))).passing(passing))
    }

    /// The request, without the query or the credentials in its URI.
    fn name(&self, draft: &Draft) -> String {
        let uri = self.vault.conceal_text(&draft.uri, &self.derived);
        let uri = uri.split(['?', '#']).next().unwrap_or_default();
        let (scheme, rest) = uri.split_once("://").unwrap_or_default();
        let authority = rest.split('/').next().unwrap_or_default();
        match authority.rfind('@') {
            Some(end) => format!("{} {scheme}://{}", draft.method, &rest[end + 1..]),
            None => format!("{} {uri}", draft.method),
        }
    }

    fn refusal(&self, draft: &Draft, response: &Response) -> Box<WorkflowError> {
        let body = self.vault.conceal_text(String::from_utf8_lossy(&response.body).trim(), &self.derived);
        let quote = if body.is_empty() { body } else { format!(": {}", cut(&body, QUOTED_BYTES)) };
        Standard::Communication(response.status)
            .error(format_args!("{} answered {}{quote}", self.name(draft), response.status))
            .passing(response.retry_after.map(|retry_after| Passing::Failed { retry_after }))
    }

    /// Secrets come out first, as they could not be found afterwards.
    fn base64(&self, bytes: &[u8]) -> Datum {
        use base64::Engine;
        let mut clean = Vec::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            clean.extend(self.vault.publish_text(&self.vault.conceal_text(chunk.valid(), &self.derived)).as_bytes());
            clean.extend(chunk.invalid());
        }
        base64::engine::general_purpose::STANDARD.encode(clean).into()
    }
}
