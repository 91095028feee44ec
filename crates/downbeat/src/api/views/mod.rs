//! The JSON of Downbeat's own API, for the server, the command line and the console alike.

mod events;
mod node;
mod runs;
mod schedules;

use downbeat_engine::Page;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub use self::events::*;
pub use self::node::*;
pub use self::runs::*;
pub use self::schedules::*;

/// A search stops after a bounded effort, so a page may be short or empty and still have a `next`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct List<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page.
    pub next: Option<String>,
}

/// For a list that is short enough to be read whole.
#[derive(Clone, Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// All by default.
    #[param(minimum = 1)]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

impl<T> List<T> {
    pub fn of<Stored, Cursor: ToString>(page: Page<Stored, Cursor>, view: impl FnMut(Stored) -> T) -> List<T> {
        List { items: page.items.into_iter().map(view).collect(), next: page.next.map(|cursor| cursor.to_string()) }
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<Items: IntoIterator<Item = T>>(items: Items) -> List<T> {
        List { items: items.into_iter().collect(), next: None }
    }
}
