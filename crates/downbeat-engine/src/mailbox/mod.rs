//! Where work waits for the dispatcher and for the correlator.
//!
//! Actix's `do_send` ignores capacity, so work waits here, where it is bounded and can be taken in groups. The message
//! only says "wake up".

mod correlator;
mod dispatcher;

use actix::{Message, Recipient};
use downbeat_store::{Refusal, StoreError};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::oneshot;

pub use self::correlator::{CorrelatorMailbox, ToCorrelator};
pub use self::dispatcher::{DispatcherMailbox, FromCorrelator};

pub type Reply<T, E = Refusal> = oneshot::Receiver<Result<T, E>>;

/// Whoever asked may have stopped waiting, and that is no error.
pub fn tell<T>(asker: oneshot::Sender<T>, answer: T) {
    let _ = asker.send(answer);
}

pub async fn answer<T, E: From<StoreError>>(reply: Reply<T, E>) -> Result<T, E> {
    reply.await.unwrap_or_else(|_| {
        Err(StoreError::Unavailable("the request was cut short, and may or may not have taken effect".into()).into())
    })
}

#[derive(Message)]
#[rtype("()")]
pub struct Wake;

#[derive(Default)]
struct State<Q> {
    queues: Q,
    actor: Option<Recipient<Wake>>,
    is_closed: bool,
    /// A wake-up is on its way, or the actor has yet to find the queues empty.
    is_awake: bool,
    /// Whether anything has come since the actor began its last piece of work.
    has_news: bool,
}

#[derive(Default)]
pub struct Mailbox<Q>(Mutex<State<Q>>);

impl<Q: Default> Mailbox<Q> {
    pub fn connect(&self, actor: Recipient<Wake>) {
        self.0.lock().actor.insert(actor).do_send(Wake);
    }

    /// Lets the actor go, and with it the store. Requests from now on are cut short.
    pub fn close(&self) {
        *self.0.lock() = State { is_closed: true, ..State::default() };
    }

    /// For the mailbox's own actor.
    pub fn queues(&self) -> MappedMutexGuard<'_, Q> {
        MutexGuard::map(self.0.lock(), |state| &mut state.queues)
    }

    /// For the mailbox's own actor. `work` returns whether it found anything to do.
    pub fn work_until_idle(&self, mut work: impl FnMut() -> bool) {
        loop {
            self.0.lock().has_news = false;
            let worked = work();
            let mut state = self.0.lock();
            if state.is_closed || !(worked || state.has_news) {
                state.is_awake = false;
                return;
            }
        }
    }

    fn post(&self, add: impl FnOnce(&mut Q)) {
        let mut state = self.0.lock();
        if state.is_closed {
            return;
        }
        add(&mut state.queues);
        state.has_news = true;
        if !std::mem::replace(&mut state.is_awake, true)
            && let Some(actor) = &state.actor
        {
            actor.do_send(Wake);
        }
    }
}
