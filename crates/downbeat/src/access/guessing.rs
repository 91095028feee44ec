//! Slows the replies to wrong tokens. Nothing is counted by address, and a right token never waits, so clients that
//! share a proxy cannot hold each other up.
//!
//! For the same reason a guesser can tell a wrong token by the wait, without seeing the reply. Only a token's length
//! stops that one.

use std::time::{Duration, Instant};

use actix_web::dev::ServiceResponse;
use actix_web::http::{ConnectionType, StatusCode};
use actix_web::{HttpMessage, HttpRequest, ResponseError};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::app_of;
use crate::problem::Problem;

/// Even as hexadecimal digits, so many random characters take 300,000 years on average at a million guesses a second.
pub const SHORTEST_SAFE_TOKEN: usize = 16;

const INTERVAL: Duration = Duration::from_millis(100);
/// So many are refused at once after a quiet time, so that a slip costs no wait.
const BURST: u32 = 10;
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Each holds a connection, here and in any proxy, that right tokens may need.
const MOST_WAITING: usize = 256;

struct WrongToken;

pub fn set_wrong_token(request: &HttpRequest, is_wrong: bool) {
    if is_wrong {
        request.extensions_mut().insert(WrongToken);
    } else {
        request.extensions_mut().remove::<WrongToken>();
    }
}

pub(super) struct Throttle {
    /// When the refusals so far would all have been sent, at one for each [`INTERVAL`].
    clear_at: Mutex<Instant>,
    places: Semaphore,
}

impl Default for Throttle {
    fn default() -> Throttle {
        Throttle { clear_at: Mutex::new(Instant::now()), places: Semaphore::new(MOST_WAITING) }
    }
}

impl Throttle {
    /// False, at once, if there is no place to wait in.
    async fn wait(&self) -> bool {
        let Ok(_place) = self.places.try_acquire() else { return false };
        tokio::time::sleep(self.next_wait()).await;
        true
    }

    fn next_wait(&self) -> Duration {
        let (mut clear_at, now, allowance) = (self.clear_at.lock(), Instant::now(), INTERVAL * BURST);
        let backlog = (clear_at.saturating_duration_since(now) + INTERVAL).min(allowance + LONGEST_WAIT);
        *clear_at = now + backlog;
        backlog.saturating_sub(allowance)
    }
}

pub(super) async fn slow_down(reply: ServiceResponse) -> ServiceResponse {
    if !reply.request().extensions().contains::<WrongToken>() {
        return reply;
    }
    if app_of(reply.request()).access.throttle.wait().await {
        return reply;
    }
    let detail = "the token is wrong, and too many wrong tokens are arriving";
    let mut refusal = Problem::new(StatusCode::TOO_MANY_REQUESTS, detail).error_response();
    refusal.head_mut().set_connection_type(ConnectionType::Close);
    ServiceResponse::new(reply.request().clone(), refusal)
}
