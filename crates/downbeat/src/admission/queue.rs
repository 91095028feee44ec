//! A semaphore that serves requests in order of arrival, with a timeout.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub type Permit = OwnedSemaphorePermit;

pub(super) struct Queue {
    capacity: usize,
    permits: Arc<Semaphore>,
    most_waiting: usize,
    waiters: Semaphore,
    timeout: Duration,
}

impl Queue {
    pub fn new(capacity: usize, most_waiting: usize, timeout: Duration) -> Queue {
        let (permits, waiters) = (Arc::new(Semaphore::new(capacity)), Semaphore::new(most_waiting));
        Queue { capacity, permits, most_waiting, waiters, timeout }
    }

    /// A request for more than the capacity takes all of it. Nothing if the queue is full, or the wait too long.
    pub async fn acquire(&self, amount: usize) -> Option<Permit> {
        let amount = u32::try_from(amount.min(self.capacity)).ok()?;
        if let Ok(permit) = self.permits.clone().try_acquire_many_owned(amount) {
            return Some(permit);
        }
        let _waiter = self.waiters.try_acquire().ok()?;
        tokio::time::timeout(self.timeout, self.permits.clone().acquire_many_owned(amount)).await.ok()?.ok()
    }

    pub fn has_waiters(&self) -> bool {
        self.waiters.available_permits() < self.most_waiting
    }
}
