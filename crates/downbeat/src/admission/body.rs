//! Reads a request's body. Every route that takes one reads it here.

use std::time::Duration;

use actix_web::dev::Payload;
use actix_web::http::StatusCode;
use actix_web::http::header::CONTENT_LENGTH;
use actix_web::web::Bytes;
use actix_web::{HttpMessage, HttpRequest};
use downbeat_core::Invalid;
use futures::{FutureExt, StreamExt};

use super::pace::{Pace, STEP_BYTES, TOTAL_TIMEOUTS};
use super::{Admission, BodyLimit, Budget, MEDIUM_BODY, Permit, SMALL_BODY, busy};
use crate::access::app_of;
use crate::problem::Problem;

/// An upload that takes longer than this for a step loses its permit, if another request is waiting for one.
const CONTENDED_STEP_TIMEOUT: Duration = Duration::from_secs(1);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The request keeps the permit to process the body, until its last clone is dropped.
pub async fn read_body(request: &HttpRequest, payload: Payload, limit: BodyLimit) -> Result<Bytes, Problem> {
    let announced = request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    if announced > Some(limit.bytes) {
        return Err(too_large(limit));
    }
    let admission = &app_of(request).admission;
    let pace = Pace::new(admission.timeout);
    let mut upload = Upload { admission, payload, limit, announced, received: 0, pace, buffering: None };
    let Some(bytes) = upload.receive().await? else {
        upload.discard().await?;
        return Err(busy());
    };
    if let Some((budget, _)) = upload.buffering {
        let permit = budget.processing.acquire(bytes.len()).await.ok_or_else(busy)?;
        request.extensions_mut().insert(permit);
    }
    Ok(bytes)
}

struct Upload<'a> {
    admission: &'a Admission,
    payload: Payload,
    limit: BodyLimit,
    announced: Option<usize>,
    received: usize,
    pace: Pace,
    buffering: Option<(&'a Budget, Permit)>,
}

enum Next {
    Chunk(Bytes),
    End,
    /// It has stalled, and another request needs its permit.
    Evicted,
}

impl Upload<'_> {
    /// Nothing if it got no permit, or lost it.
    async fn receive(&mut self) -> Result<Option<Bytes>, Problem> {
        let (mut bytes, mut allowed) = (Vec::new(), SMALL_BODY);
        loop {
            let chunk = match self.next().await? {
                Next::Chunk(chunk) => chunk,
                Next::End => return Ok(Some(bytes.into())),
                Next::Evicted => return Ok(None),
            };
            if self.received > allowed {
                // Without an announced length, it counts as the largest body of its class.
                let largest = if self.received <= MEDIUM_BODY { MEDIUM_BODY } else { self.limit.bytes };
                allowed = self.announced.unwrap_or(largest);
                if !self.reserve(allowed).await {
                    return Ok(None);
                }
                bytes.reserve_exact(self.announced.unwrap_or_default().saturating_sub(bytes.len()));
            }
            if self.announced == Some(chunk.len()) {
                return Ok(Some(chunk));
            }
            bytes.extend_from_slice(&chunk);
        }
    }

    async fn reserve(&mut self, size: usize) -> bool {
        // A large upload must not keep a medium one's permit while it waits.
        self.buffering = None;
        let budget = self.admission.budget(self.limit.kind, size);
        self.buffering = budget.buffering.acquire(size).await.map(|permit| (budget, permit));
        self.pace.restart_step();
        self.buffering.is_some()
    }

    /// Most clients read no reply until they have sent the whole body.
    async fn discard(&mut self) -> Result<(), Problem> {
        self.buffering = None;
        while let Next::Chunk(_) = self.next().await? {}
        Ok(())
    }

    async fn next(&mut self) -> Result<Next, Problem> {
        let mut next = self.payload.next().now_or_never();
        while next.is_none() {
            let mut wait = self.pace.time_left();
            if wait.is_zero() {
                return Err(self.time_out());
            }
            if let Some((budget, _)) = self.buffering {
                if budget.buffering.has_waiters() && self.pace.step_age() > CONTENDED_STEP_TIMEOUT {
                    return Ok(Next::Evicted);
                }
                wait = wait.min(CHECK_INTERVAL);
            }
            next = tokio::time::timeout(wait, self.payload.next()).await.ok();
        }
        let Some(chunk) = next.flatten() else { return Ok(Next::End) };
        let chunk = chunk.map_err(|error| Invalid::new(format!("the body did not arrive whole: {error}")))?;
        self.received += chunk.len();
        self.pace.count(chunk.len());
        if self.received > self.limit.bytes { Err(too_large(self.limit)) } else { Ok(Next::Chunk(chunk)) }
    }

    fn time_out(&mut self) -> Problem {
        // actix closes the connection only if the payload outlives the reply. It would go on reading a chunked one.
        let payload = Payload::take(&mut self.payload);
        actix_web::rt::spawn(tokio::time::sleep(Duration::from_secs(5)).map(|()| drop(payload)));
        let (step, timeout) = (STEP_BYTES >> 10, self.admission.timeout);
        let detail = format!(
            "the body arrived too slowly: --body-timeout allows {timeout:?} for each {step} KiB, and {TOTAL_TIMEOUTS} \
             times that in all"
        );
        Problem::new(StatusCode::REQUEST_TIMEOUT, detail)
    }
}

fn too_large(limit: BodyLimit) -> Problem {
    let detail = format!("the body is larger than {} bytes; send less at a time", limit.bytes);
    Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
}
