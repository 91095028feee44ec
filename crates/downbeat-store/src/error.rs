//! How the store fails, and how it refuses.

use downbeat_core::Invalid;

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// Out of reach, out of space or too slow. It may work later.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// Another node's transaction got in the way. Trying again at once is likely to work.
    #[error("the store is busy: {0}")]
    Contended(String),
    #[error("the store is damaged: {0}")]
    Damaged(String),
    /// It cannot be used as it is set up, and waiting will not help.
    #[error("{0}")]
    Unusable(String),
}

/// Why a request changed nothing.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    NotFound(String),
    /// The request is sound, but not in the state that things are in.
    #[error("{0}")]
    Conflict(String),
    #[error("{}", .0.iter().map(Invalid::to_string).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Invalid>),
    #[error("the backlog of {0:?} is full")]
    Full(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Refusal {
    pub fn no_schedule(name: &str) -> Refusal {
        Refusal::NotFound(format!("there is no schedule named {name:?}"))
    }

    pub fn no_run(id: impl std::fmt::Display) -> Refusal {
        Refusal::NotFound(format!("there is no run {id}; it may have been pruned from history"))
    }
}

impl From<Invalid> for Refusal {
    fn from(invalid: Invalid) -> Refusal {
        Refusal::Invalid(vec![invalid])
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> StoreError {
        StoreError::Damaged(format!("a stored value is not the JSON it should be: {error}"))
    }
}
