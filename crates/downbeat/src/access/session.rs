//! The console's login. The cookie holds its expiry and a signature over that and the token, so it works on every
//! node, reveals nothing, and ends when the token is changed.

use std::time::{Duration, SystemTime};

use actix_web::HttpRequest;
use actix_web::cookie::{Cookie, SameSite};

use super::{Access, Caller, Role, Token};

const COOKIE: &str = "downbeat_session";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Access {
    /// The cookie to set, if the token may read.
    pub fn log_in(&self, token: &str) -> Option<Cookie<'static>> {
        let token = self.find(token).filter(|token| token.holder.role != Role::Publish)?;
        let expiry = (now() + LIFETIME).as_secs();
        Some(self.cookie(format!("{expiry}.{}", self.sign(token, expiry))))
    }

    pub fn log_out(&self) -> Cookie<'static> {
        let mut cookie = self.cookie(String::new());
        cookie.make_removal();
        cookie
    }

    pub(super) fn session_holder(&self, request: &HttpRequest) -> Option<&Caller> {
        let cookie = request.cookie(COOKIE)?;
        let (expiry, signature) = cookie.value().split_once('.')?;
        let expiry = expiry.parse().ok().filter(|&expiry| expiry > now().as_secs())?;
        let signature = blake3::Hash::from_hex(signature).ok()?;
        self.tokens.iter().find(|token| self.sign(token, expiry) == signature).map(|token| &token.holder)
    }

    fn sign(&self, token: &Token, expiry: u64) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.session_key);
        hasher.update(token.hash.as_bytes()).update(&expiry.to_le_bytes()).finalize()
    }

    fn cookie(&self, value: String) -> Cookie<'static> {
        let cookie = Cookie::build(COOKIE, value).path("/").http_only(true).same_site(SameSite::Strict);
        cookie.secure(self.public_url.scheme() == "https").finish()
    }
}
