//! The deadlines of a body that is being received or sent.

use std::time::Duration;

use tokio::time::Instant;

/// This much must be transferred within each timeout.
pub(super) const STEP_BYTES: usize = 64 << 10;
/// How long the whole transfer may take, in multiples of the timeout.
pub(super) const TOTAL_TIMEOUTS: u32 = 20;

pub(super) struct Pace {
    timeout: Duration,
    began: Instant,
    step_began: Instant,
    step_bytes: usize,
}

impl Pace {
    pub fn new(timeout: Duration) -> Pace {
        let now = Instant::now();
        Pace { timeout, began: now, step_began: now, step_bytes: 0 }
    }

    pub fn count(&mut self, bytes: usize) {
        self.step_bytes += bytes;
        if self.step_bytes >= STEP_BYTES {
            self.restart_step();
        }
    }

    /// After a wait that the client did not cause.
    pub fn restart_step(&mut self) {
        (self.step_began, self.step_bytes) = (Instant::now(), 0);
    }

    pub fn step_age(&self) -> Duration {
        self.step_began.elapsed()
    }

    pub fn time_left(&self) -> Duration {
        let in_all = self.timeout.saturating_mul(TOTAL_TIMEOUTS).saturating_sub(self.began.elapsed());
        self.timeout.saturating_sub(self.step_age()).min(in_all)
    }
}
