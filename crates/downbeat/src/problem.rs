//! The one error that routes return, sent as `application/problem+json`.

use std::fmt;

use actix_web::http::StatusCode;
use actix_web::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use actix_web::{HttpResponse, ResponseError};
use downbeat_core::{Invalid, event};
use downbeat_engine::{Refusal, StoreError};
use serde::{Deserialize, Serialize};

pub const CONTENT_TYPE: &str = "application/problem+json";

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Problem {
    pub status: u16,
    pub title: String,
    pub detail: String,
    /// Each fault in the input.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<Invalid>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Problem {
        let title = status.canonical_reason().unwrap_or_default().into();
        Problem { status: status.as_u16(), title, detail: detail.into(), errors: Vec::new() }
    }

    pub fn forbidden(detail: impl Into<String>) -> Problem {
        Problem::new(StatusCode::FORBIDDEN, detail)
    }

    fn of_input(status: StatusCode, errors: Vec<Invalid>) -> Problem {
        let detail = errors.iter().map(Invalid::to_string).collect::<Vec<_>>().join("\n");
        Problem { errors, ..Problem::new(status, detail) }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Problem {}

impl ResponseError for Problem {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        match self.status_code() {
            StatusCode::UNAUTHORIZED => response.insert_header((WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => response.insert_header((RETRY_AFTER, 1)),
            _ => &mut response,
        };
        response.content_type(CONTENT_TYPE).json(self)
    }
}

impl From<Vec<Invalid>> for Problem {
    fn from(errors: Vec<Invalid>) -> Problem {
        Problem::of_input(StatusCode::BAD_REQUEST, errors)
    }
}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Problem {
        vec![invalid].into()
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Problem {
        let status = match refusal {
            Refusal::Invalid(errors) => return errors.into(),
            Refusal::NotFound(_) => StatusCode::NOT_FOUND,
            Refusal::Conflict(_) => StatusCode::CONFLICT,
            Refusal::Full(_) => StatusCode::TOO_MANY_REQUESTS,
            Refusal::Store(StoreError::Unavailable(_) | StoreError::Contended(_)) => StatusCode::SERVICE_UNAVAILABLE,
            Refusal::Store(ref error) => {
                tracing::error!("{error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        Problem::new(status, refusal.to_string())
    }
}

impl From<event::Refusal> for Problem {
    fn from(refusal: event::Refusal) -> Problem {
        let (status, invalid) = match refusal {
            event::Refusal::Malformed(invalid) => (StatusCode::BAD_REQUEST, invalid),
            event::Refusal::TooLarge(invalid) => (StatusCode::PAYLOAD_TOO_LARGE, invalid),
            event::Refusal::UnsupportedFormat(invalid) => (StatusCode::UNSUPPORTED_MEDIA_TYPE, invalid),
        };
        Problem::of_input(status, vec![invalid])
    }
}

impl From<actix_web::error::BlockingError> for Problem {
    fn from(error: actix_web::error::BlockingError) -> Problem {
        Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl From<tokio::task::JoinError> for Problem {
    fn from(error: tokio::task::JoinError) -> Problem {
        Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}
