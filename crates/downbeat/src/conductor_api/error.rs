//! Errors in Conductor's shape.

use std::fmt;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError};
use downbeat_core::Invalid;
use downbeat_engine::Refusal;
use serde_json::json;

use crate::problem::Problem;

pub type Reply = Result<HttpResponse, Fault>;

#[derive(Debug)]
pub struct Fault(Problem);

pub fn no_schedule(name: &str) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, format!("Schedule '{name}' not found"))
}

/// Words a refusal that concerns one schedule as Conductor does.
pub fn about(name: &str) -> impl Fn(Refusal) -> Problem {
    move |refusal| if let Refusal::NotFound(_) = refusal { no_schedule(name) } else { refusal.into() }
}

impl<Cause: Into<Problem>> From<Cause> for Fault {
    fn from(cause: Cause) -> Fault {
        Fault(cause.into())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ResponseError for Fault {
    fn status_code(&self) -> StatusCode {
        self.0.status_code()
    }

    fn error_response(&self) -> HttpResponse {
        let (status, Problem { detail, errors, .. }) = (self.status_code(), &self.0);
        let retryable = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        let mut body = json!({ "status": status.as_u16(), "message": detail, "retryable": retryable });
        if errors.is_empty() {
            body["instance"] = "downbeat".into();
        } else {
            let entry = |Invalid { field, cause, .. }: &Invalid| json!({ "path": field, "message": cause });
            body["validationErrors"] = errors.iter().map(entry).collect();
        }
        if status == StatusCode::UNAUTHORIZED {
            // The clients log in again when they see this.
            body["error"] = "INVALID_TOKEN".into();
        }
        let mut response = HttpResponse::build(status);
        for header in self.0.error_response().headers() {
            response.insert_header(header);
        }
        response.content_type("application/json").body(body.to_string())
    }
}
