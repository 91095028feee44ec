//! Bounds the memory of all requests together.
//!
//! A body over [`SMALL_BODY`] needs two permits, each as large as the body: one to be buffered while it arrives, and
//! one to be parsed and answered. Bodies of different kinds and sizes have separate budgets, so that an event never
//! waits for an apply, nor a save for a large upload.

mod body;
mod pace;
mod queue;
mod reply;

use std::time::Duration;

use actix_web::http::StatusCode;

pub use self::body::read_body;
pub use self::queue::Permit;
use self::queue::Queue;
pub use self::reply::{JsonList, stream_list};
use crate::problem::Problem;

const MIB: usize = 1 << 20;
/// A body of up to this size needs no permit. actix may buffer more than that for any connection.
pub const SMALL_BODY: usize = 64 << 10;
const MEDIUM_BODY: usize = MIB;
/// Each holds the names of all its schedules until it has been sent.
const LONG_LISTS: usize = 4;
/// Each waiting request holds a connection and its buffers.
const MOST_WAITING: usize = 256;
/// How long a request waits for a permit, in multiples of `--body-timeout`.
const WAIT_TIMEOUTS: u32 = 2;

/// What a route's body holds, and how large it may be.
#[derive(Clone, Copy)]
pub struct BodyLimit {
    pub kind: BodyKind,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub enum BodyKind {
    /// These take up to 40 times their size once parsed.
    Definitions,
    /// Events and other JSON, which take up to 10 times their size.
    Data,
}

pub struct Admission {
    timeout: Duration,
    medium_definitions: Budget,
    large_definitions: Budget,
    medium_data: Budget,
    large_data: Budget,
    long_lists: Queue,
}

/// Both are in bytes of bodies.
struct Budget {
    buffering: Queue,
    processing: Queue,
}

impl Admission {
    pub fn new(timeout: Duration) -> Admission {
        let wait = timeout.saturating_mul(WAIT_TIMEOUTS);
        let budget = |buffering, processing| Budget {
            buffering: Queue::new(buffering, MOST_WAITING, wait),
            // Every body that is buffered may wait here.
            processing: Queue::new(processing, buffering / SMALL_BODY, wait),
        };
        Admission {
            timeout,
            medium_definitions: budget(32 * MIB, 2 * MIB),
            large_definitions: budget(64 * MIB, 8 * MIB),
            medium_data: budget(64 * MIB, 8 * MIB),
            large_data: budget(64 * MIB, 16 * MIB),
            long_lists: Queue::new(LONG_LISTS, MOST_WAITING, wait),
        }
    }

    /// For a reply that may list every schedule.
    pub async fn long_list(&self) -> Result<Permit, Problem> {
        self.long_lists.acquire(1).await.ok_or_else(busy)
    }

    fn budget(&self, kind: BodyKind, size: usize) -> &Budget {
        match (kind, size <= MEDIUM_BODY) {
            (BodyKind::Definitions, true) => &self.medium_definitions,
            (BodyKind::Definitions, false) => &self.large_definitions,
            (BodyKind::Data, true) => &self.medium_data,
            (BodyKind::Data, false) => &self.large_data,
        }
    }
}

fn busy() -> Problem {
    let detail = "the node is busy with other large requests, and did nothing with this one; send it again";
    Problem::new(StatusCode::TOO_MANY_REQUESTS, detail)
}
