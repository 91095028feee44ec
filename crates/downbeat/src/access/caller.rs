//! Roles and scopes, and the extractors that enforce them.

use std::future::{Ready, ready};
use std::ops::Deref;
use std::sync::Arc;

use actix_web::dev::Payload;
use actix_web::{FromRequest, HttpRequest};
use downbeat_core::definition::Definition;
use downbeat_core::target::Destination;
use downbeat_engine::Scope;

use super::{app_of, header_token, query_token};
use crate::app::App;
use crate::problem::Problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// May do everything.
    Admin,
    Read,
    /// May only send events.
    Publish,
}

/// As an extractor: someone who may read.
#[derive(Clone, Debug)]
pub struct Caller {
    pub name: Arc<str>,
    pub role: Role,
    pub scope: Scope,
}

/// Someone who may make changes, within their scope.
pub struct Admin(pub Caller);

/// Someone who may send events.
pub struct Publisher(pub Caller);

impl Caller {
    /// For the audit log.
    pub fn actor(&self) -> String {
        self.name.to_string()
    }

    /// Refuses the name of a schedule, calendar or set, or an event's type, that is outside the scope.
    pub fn check(&self, name: &str) -> Result<(), Problem> {
        if self.scope.covers(name) {
            return Ok(());
        }
        Err(Problem::forbidden(format!("{name:?} is out of reach: {}", self.describe_scope())))
    }

    /// Refuses what concerns every schedule, unless the scope does too.
    pub fn check_unscoped(&self) -> Result<(), Problem> {
        if self.scope.is_everything() {
            return Ok(());
        }
        Err(Problem::forbidden(format!("this concerns every schedule, and {}", self.describe_scope())))
    }

    /// Refuses to save a schedule that is outside the scope, or that would use a secret or run a document which is.
    pub fn check_definition(
        &self,
        Definition { schedule, secrets, .. }: &Definition,
        app: &App,
    ) -> Result<(), Problem> {
        self.check(&schedule.name)?;
        secrets.iter().try_for_each(|secret| self.check_secret(secret, app))?;
        match Destination::of(schedule, app.engine.settings().conductor.is_some()) {
            Destination::Workflow(document) => self.check(document),
            _ => Ok(()),
        }
    }

    /// The refusal is the same whether or not the secret exists.
    fn check_secret(&self, name: &str, app: &App) -> Result<(), Problem> {
        let mut prefixes = app.access.secret_prefixes.get(name).into_iter().flatten();
        if self.scope.covers(name) || prefixes.any(|prefix| self.scope.covers(prefix)) {
            return Ok(());
        }
        Err(Problem::forbidden(format!(
            "the secret {name:?} is out of reach: {}; to share the secret, add one of those to its prefixes in the \
             server's configuration",
            self.describe_scope()
        )))
    }

    fn describe_scope(&self) -> String {
        format!("the token {:?} covers only names that start with one of {:?}", self.name, self.scope.prefixes())
    }

    fn needing(role: Role, request: &HttpRequest, token: Option<&str>) -> Result<Caller, Problem> {
        let caller = app_of(request).access.identify(request, token, role == Role::Read)?;
        if caller.role == role || caller.role == Role::Admin {
            return Ok(caller);
        }
        let action = match role {
            Role::Admin => "make changes",
            Role::Read => "read",
            Role::Publish => "send events",
        };
        Err(Problem::forbidden(format!("the role of the token {:?} does not let it {action}", caller.name)))
    }
}

impl FromRequest for Caller {
    type Error = Problem;
    type Future = Ready<Result<Caller, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Caller::needing(Role::Read, request, header_token(request)))
    }
}

impl FromRequest for Admin {
    type Error = Problem;
    type Future = Ready<Result<Admin, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Caller::needing(Role::Admin, request, header_token(request)).map(Admin))
    }
}

impl FromRequest for Publisher {
    type Error = Problem;
    type Future = Ready<Result<Publisher, Problem>>;

    /// Some webhook senders can set nothing but the URL.
    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let in_query = query_token(request, "access_token");
        ready(Caller::needing(Role::Publish, request, in_query.as_deref().or(header_token(request))).map(Publisher))
    }
}

impl Deref for Admin {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.0
    }
}
