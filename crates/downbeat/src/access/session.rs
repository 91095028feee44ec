//! The console's login. The cookie holds an id, its expiry, and a signature over those and the token, so it works on
//! every node, reveals nothing, and ends when the token is changed. The store knows which ids were signed out.

use std::time::Duration;

use actix_web::cookie::{Cookie, SameSite};
use actix_web::http::header;
use actix_web::{HttpMessage, HttpRequest};
use downbeat_core::Time;
use downbeat_engine::clock::{Clock, SystemClock};

use super::{Access, Caller, Role, Token, app_of, header_token};
use crate::problem::Problem;

const COOKIE: &str = "downbeat_session";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);

#[derive(Clone, Copy)]
struct Session {
    id: i64,
    expires_at: Time,
}

/// What [`look_up`] leaves with a request. It is an error if the store could not say whether the session is revoked.
#[derive(Clone)]
struct SignedIn(Result<Option<Caller>, Problem>);

pub(super) async fn look_up(request: &HttpRequest) {
    // The page that says that the store is away needs its assets.
    if !request.headers().contains_key(header::COOKIE)
        || header_token(request).is_some()
        || request.path().starts_with("/assets/")
    {
        return;
    }
    let app = app_of(request);
    let Some((Session { id, expires_at }, caller)) = app.access.verify(request) else { return };
    let is_revoked = app.engine.is_session_revoked(id, expires_at).await;
    let caller = is_revoked.map(|is_revoked| (!is_revoked).then(|| caller.clone()));
    request.extensions_mut().insert(SignedIn(caller.map_err(Problem::from)));
}

pub(super) fn caller(request: &HttpRequest) -> Result<Option<Caller>, Problem> {
    request.extensions().get::<SignedIn>().map_or(Ok(None), |signed_in| signed_in.0.clone())
}

/// Ends the request's session on every node, and gives the cookie that removes it from the browser.
pub async fn log_out(request: &HttpRequest) -> Result<Cookie<'static>, Problem> {
    let app = app_of(request);
    if let Some((Session { id, expires_at }, _)) = app.access.verify(request) {
        app.engine.revoke_session(id, expires_at).await?;
    }
    let mut cookie = app.access.cookie(String::new());
    cookie.make_removal();
    Ok(cookie)
}

impl Access {
    /// The cookie to set, if the token may read.
    pub fn log_in(&self, request: &HttpRequest, token: &str) -> Option<Cookie<'static>> {
        let token = self.find(request, token).filter(|token| token.caller.role != Role::Publish)?;
        let session = Session { id: rand::random_range(1..=i64::MAX), expires_at: SystemClock.wall() + LIFETIME };
        Some(self.cookie(format!("{}.{}.{}", session.id, session.expires_at.millis(), self.sign(token, session))))
    }

    /// The request's session, if a node signed it and it has not expired.
    fn verify(&self, request: &HttpRequest) -> Option<(Session, &Caller)> {
        let cookie = request.cookie(COOKIE)?;
        let (id, rest) = cookie.value().split_once('.')?;
        let (expiry, signature) = rest.split_once('.')?;
        let session = Session { id: id.parse().ok()?, expires_at: Time::from_millis(expiry.parse().ok()?) };
        let signature = blake3::Hash::from_hex(signature).ok()?;
        let token = self.tokens.iter().find(|token| self.sign(token, session) == signature)?;
        (session.expires_at > SystemClock.wall()).then_some((session, &token.caller))
    }

    fn sign(&self, token: &Token, Session { id, expires_at }: Session) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.session_key);
        hasher.update(token.hash.as_bytes()).update(&id.to_le_bytes()).update(&expires_at.millis().to_le_bytes());
        hasher.finalize()
    }

    fn cookie(&self, value: String) -> Cookie<'static> {
        let cookie = Cookie::build(COOKIE, value).path("/").http_only(true).same_site(SameSite::Strict);
        cookie.secure(self.public_url.scheme() == "https").finish()
    }
}
