//! Who is calling, and what they may do. Every route names what it needs by the extractor that it takes:
//! [`Caller`] to read, [`Admin`] to change, [`Publisher`] to send events.

mod caller;
mod guessing;
mod session;
mod site;

use std::collections::BTreeMap;

use actix_web::body::BoxBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::StatusCode;
use actix_web::http::header::AUTHORIZATION;
use actix_web::middleware::Next;
use actix_web::{HttpRequest, web};
use downbeat_engine::{Engine, Scope};

pub use self::caller::{Admin, Caller, Publisher, Role};
use self::guessing::Throttle;
pub use self::guessing::{SHORTEST_SAFE_TOKEN, set_wrong_token};
pub use self::session::log_out;
pub use self::site::{is_loopback, refuse_cross_site};
use crate::app::App;
use crate::problem::Problem;

/// Only a token's hash is kept. Hashes compare in constant time.
#[derive(Clone)]
pub struct Token {
    hash: blake3::Hash,
    caller: Caller,
    is_short: bool,
}

impl Token {
    pub fn new(value: &str, caller: Caller) -> Token {
        Token { hash: blake3::hash(value.as_bytes()), caller, is_short: value.len() < SHORTEST_SAFE_TOKEN }
    }

    /// Its name, if it is short enough to be guessed.
    pub fn guessable(&self) -> Option<&str> {
        self.is_short.then_some(&*self.caller.name)
    }

    pub fn clashes_with(&self, other: &Token) -> bool {
        self.hash == other.hash
    }
}

pub struct Access {
    tokens: Vec<Token>,
    /// Who everyone is while there are no tokens.
    local: Caller,
    public_url: url::Url,
    session_key: [u8; 32],
    /// Each secret's `prefixes`.
    secret_prefixes: BTreeMap<String, Vec<String>>,
    throttle: Throttle,
}

impl Access {
    pub fn new(
        tokens: Vec<Token>,
        secret_prefixes: BTreeMap<String, Vec<String>>,
        public_url: url::Url,
        engine: &Engine,
    ) -> Access {
        let local = Caller { name: "local".into(), role: Role::Admin, scope: Scope::default() };
        let session_key = engine.derive_key("downbeat console session");
        Access { tokens, local, public_url, session_key, secret_prefixes, throttle: Throttle::default() }
    }

    /// No token is set, so the listener is on loopback and nobody has to log in.
    pub fn is_open(&self) -> bool {
        self.tokens.is_empty()
    }

    pub fn caller_for(&self, request: &HttpRequest, token: &str) -> Option<&Caller> {
        self.find(request, token).map(|token| &token.caller)
    }

    /// Every comparison of a token is made here, so that no route answers a wrong one at full speed.
    fn find(&self, request: &HttpRequest, value: &str) -> Option<&Token> {
        let hash = blake3::hash(value.trim().as_bytes());
        let found = self.tokens.iter().find(|token| token.hash == hash);
        if found.is_none() {
            set_wrong_token(request, true);
        }
        found
    }

    /// A browser sends cookies, and reaches loopback, on any page's behalf. It never adds a token by itself.
    fn identify(&self, request: &HttpRequest, token: Option<&str>, only_reads: bool) -> Result<Caller, Problem> {
        if let Some(token) = token.filter(|_| !self.is_open()) {
            return self.caller_for(request, token).cloned().ok_or_else(wrong_token);
        }
        let caller = if self.is_open() {
            site::refuse_foreign_host(request, &self.public_url)?;
            self.local.clone()
        } else {
            let advice = "a token is needed: send it as Authorization: Bearer TOKEN";
            // Conductor's API makes changes on GET, and over plain HTTP a browser does not say who caused a GET.
            let caller = session::caller(request)?.filter(|_| only_reads || !request.method().is_safe());
            caller.ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, advice))?
        };
        if !(only_reads && site::follows_link_to_page(request)) {
            refuse_cross_site(request)?;
        }
        Ok(caller)
    }
}

/// Surrounds every route with the two checks that have to wait: whether a session was signed out, and the pace of
/// refusals.
pub async fn middleware(request: ServiceRequest, next: Next<BoxBody>) -> actix_web::Result<ServiceResponse> {
    session::look_up(request.request()).await;
    let reply = next.call(request).await?;
    Ok(guessing::slow_down(reply).await)
}

/// Refuses a request that comes from nobody, whatever role its route needs.
pub fn authenticate(request: &HttpRequest) -> Result<(), Problem> {
    app_of(request).access.identify(request, header_token(request), true).map(drop)
}

pub fn app_of(request: &HttpRequest) -> &App {
    request.app_data::<web::Data<App>>().expect("the server gives every request the app")
}

pub fn wrong_token() -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, "the token is not one that this server accepts")
}

/// From `Authorization: Bearer`, or from `X-Authorization` as Conductor's clients send it.
pub fn header_token(request: &HttpRequest) -> Option<&str> {
    let header = |name: &str| request.headers().get(name)?.to_str().ok();
    let bearer = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map(|(_, token)| token.trim()).or_else(|| header("x-authorization"))
}

pub fn query_token(request: &HttpRequest, parameter: &str) -> Option<String> {
    let mut pairs = url::form_urlencoded::parse(request.query_string().as_bytes());
    pairs.find(|(name, _)| name == parameter).map(|(_, token)| token.into_owned())
}
