//! Actix's own `Supervisor` does not survive a panic. This one does.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use actix::{Actor, Addr, AsyncContext, Context, Supervised};
use futures::FutureExt;

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MOST_DOUBLINGS: u32 = 8;

/// Starts an actor on the current arbiter. After a panic it rests, loses its timers but not its messages, and is told
/// through [`Supervised::restarting`] to rebuild itself.
pub fn supervise<A: Supervised + Actor<Context = Context<A>>>(actor: A) -> Addr<A> {
    let context = Context::new();
    let address = context.address();
    let mut life = context.into_future(actor);
    actix::spawn(async move {
        let mut panics = 0;
        while AssertUnwindSafe(&mut life).catch_unwind().await.is_err() {
            // Boxed, so that a million actors that never panic do not each carry a timer's room.
            Box::pin(tokio::time::sleep(FIRST_BACKOFF * (1 << panics))).await;
            panics = MOST_DOUBLINGS.min(panics + 1);
            if !life.restart() {
                break;
            }
        }
    });
    address
}
