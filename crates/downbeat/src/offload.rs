//! Keeps long computations off the HTTP workers, each of which serves many connections.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use actix_web::web;
use tokio::sync::Notify;

use crate::problem::Problem;

struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Polls `future` on a blocking thread. While it waits it takes no thread, since reads of the store need those too.
pub async fn offload<T: Send + 'static>(
    future: impl Future<Output = Result<T, Problem>> + Send + 'static,
) -> Result<T, Problem> {
    let (mut future, wakeup) = (Box::pin(future), Arc::new(Wakeup(Notify::new())));
    loop {
        let waker = Waker::from(wakeup.clone());
        match web::block(move || (future.as_mut().poll(&mut Context::from_waker(&waker)), future)).await? {
            (Poll::Ready(result), _) => return result,
            (Poll::Pending, pending) => future = pending,
        }
        wakeup.0.notified().await;
    }
}

/// A small request is answered sooner than it could be handed to another thread.
pub async fn offload_if<T: Send + 'static>(
    is_large: bool,
    future: impl Future<Output = Result<T, Problem>> + Send + 'static,
) -> Result<T, Problem> {
    if is_large { offload(future).await } else { future.await }
}
