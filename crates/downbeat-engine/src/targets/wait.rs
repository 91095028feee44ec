//! The wait for the answer to a start. If none comes, what matters is whether the request had been written.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use downbeat_core::Time;
use downbeat_core::run::Transition;
use http_body::{Body, Frame, SizeHint};

use super::target::{Failure, Health, NoReport, Outcome};
use crate::node::Node;

pub struct Wait<'a> {
    node: &'a Node,
    length: Duration,
    began: Instant,
    written: Arc<AtomicBool>,
}

#[derive(Clone, Copy, Debug)]
pub struct NoAnswer {
    /// How long the whole wait was to be.
    wait: Duration,
    pub is_written: bool,
    /// A shutdown ended the wait early.
    is_cut_off: bool,
}

impl NoAnswer {
    /// `is_searchable` says that the target can be asked whether it got the start.
    pub fn outcome(self, sent_at: Time, is_searchable: bool) -> Result<Outcome, NoReport> {
        let reason = match self {
            NoAnswer { is_written: false, is_cut_off: true, .. } => return Err(NoReport::Overtaken),
            NoAnswer { is_written: false, wait, .. } => {
                let reason = format!("could not connect within {wait:?}");
                return Ok(Failure::passing(reason, Health::Unreachable).of_start(false));
            }
            NoAnswer { is_cut_off: true, .. } => "no answer before Downbeat shut down".to_owned(),
            NoAnswer { wait, .. } => format!("no answer within {wait:?}"),
        };
        let wait_ends = sent_at + self.wait;
        Ok(Outcome(Transition::Unanswered { reason, sent_at, wait_ends, is_searchable }, Health::Unknown))
    }
}

impl Wait<'_> {
    pub fn begin(node: &Node, length: Duration) -> Wait<'_> {
        Wait { node, length, began: Instant::now(), written: Arc::default() }
    }

    /// The body for the request that is waited on.
    pub fn body(&self, bytes: impl Into<Bytes>) -> reqwest::Body {
        reqwest::Body::wrap(WatchedBody { bytes: bytes.into(), written: self.written.clone() })
    }

    pub async fn on<T>(&self, answer: impl Future<Output = T>) -> Result<T, NoAnswer> {
        // It outlives the look at `written`, which dropping an unsent request would set.
        let mut answer = pin!(answer);
        let is_cut_off = tokio::select! {
            biased;
            answer = &mut answer => return Ok(answer),
            () = tokio::time::sleep(self.length.saturating_sub(self.began.elapsed())) => false,
            () = self.node.cut_off() => true,
        };
        Err(NoAnswer { wait: self.length, is_written: self.written.load(SeqCst), is_cut_off })
    }
}

/// The client drops a body, even an empty one, as soon as it has put it on an open connection.
struct WatchedBody {
    bytes: Bytes,
    written: Arc<AtomicBool>,
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        self.written.store(true, SeqCst);
    }
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready((!self.is_end_stream()).then(|| Ok(Frame::data(std::mem::take(&mut self.bytes)))))
    }

    fn is_end_stream(&self) -> bool {
        self.bytes.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes.len() as u64)
    }
}
