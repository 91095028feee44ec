//! What the runner needs from its caller, and what it gives back.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::run::Held;
use downbeat_core::schedule::{Overlap, Retry};
use serde_json::Value;

use crate::{Step, WorkflowError};

pub trait Host: Sync {
    fn now(&self) -> Time;

    /// Sends one request and follows no redirect.
    fn http(&self, request: Request) -> impl Future<Output = Result<Response, NoReply>> + Send;

    /// Records that this attempt at a call failed, and says when another may follow: no sooner than the server `asked`.
    fn back_off(&self, attempt: u32, error: &WorkflowError, asked: Duration) -> Time;

    fn secret(&self, name: &str) -> Option<Secret>;

    /// Stores the state, the steps and the events in one transaction, which is durable when this returns.
    fn checkpoint(&self, checkpoint: Checkpoint) -> impl Future<Output = Result<(), Interrupted>> + Send;
}

/// Not `Debug`, as it may hold secrets.
#[derive(Clone)]
pub struct Request {
    /// In upper case.
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    pub timeout: Duration,
    pub max_reply_bytes: usize,
    /// Which attempt at its call it belongs to, from 1.
    pub attempt: u32,
    /// It is the call itself, and does not fetch a token or an OpenAPI document for it.
    pub is_call: bool,
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// The least wait before another attempt, if the status is that of a passing failure.
    pub retry_after: Option<Duration>,
    /// The host sent the request twice, as its first connection was closed.
    pub was_resent: bool,
}

/// Why no whole reply came.
#[derive(Clone, Debug)]
pub enum NoReply {
    /// The request's `timeout` ran out.
    Unanswered,
    /// The connection could not be made, or was lost.
    Passing(String),
    Lasting(String),
}

#[derive(Clone)]
pub struct Secret {
    /// A string, or an object such as `{"username": ..., "password": ...}`.
    pub value: Value,
    /// Where it may be sent: `host`, `host:port`, `*.domain` or `*`.
    pub hosts: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// JSON that only the runner reads.
    pub state: String,
    /// Those that ended since the last checkpoint.
    pub steps: Vec<Step>,
    /// CloudEvents in structured JSON, emitted since the last checkpoint.
    pub emits: Vec<String>,
    /// The last failure of a call that is being tried again.
    pub reason: Option<String>,
}

/// The run must stop at once, as when it is no longer this node's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the run was interrupted")]
pub struct Interrupted;

/// To resume a run, give all of this as it was the first time, with `state` added.
#[derive(Clone, Debug)]
pub struct Start {
    pub run_id: String,
    /// JSON.
    pub input: String,
    pub started_at: Time,
    /// `$runtime.metadata`.
    pub metadata: Value,
    /// The limits for each call, with `max_age` counted from its first failure.
    pub retry: Retry,
    pub overlap: Overlap,
    /// When the caller will stop the run, if ever.
    pub deadline: Option<Time>,
    /// The run has been begun before, and was cut off before its first checkpoint.
    pub starts_over: bool,
    /// From the last checkpoint.
    pub state: Option<String>,
    /// A span since then that counts against none of its time limits.
    pub held: Option<Held>,
}

/// The caller stores an ending in one transaction, with the steps and events that no checkpoint has carried yet.
#[derive(Clone, Debug)]
pub enum Ending {
    Completed {
        /// JSON.
        output: String,
        steps: Vec<Step>,
        emits: Vec<String>,
    },
    Faulted {
        error: WorkflowError,
        steps: Vec<Step>,
        emits: Vec<String>,
    },
    /// Nothing happens before `until`. Run it again then, with the checkpoint's state.
    Waiting {
        until: Time,
        checkpoint: Checkpoint,
    },
    Interrupted,
}
