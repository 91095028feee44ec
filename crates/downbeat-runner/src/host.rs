//! What the runner needs from its caller, and what it gives back.

use std::time::Duration;

use downbeat_core::Time;
use serde_json::Value;

use crate::{Step, WorkflowError};

pub trait Host: Sync {
    fn now(&self) -> Time;

    /// Sends one request and follows no redirect. The error says why no whole reply came.
    fn http(&self, request: Request) -> impl Future<Output = Result<Response, String>> + Send;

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
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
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
}

/// The run is no longer this node's, and must stop at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("another node has the run")]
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
    /// From the last checkpoint.
    pub state: Option<String>,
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
