//! The record of one task that ran.

use std::fmt::{self, Write};

use downbeat_core::Time;
use downbeat_core::expr::Datum;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::WorkflowError;
use crate::limits::SHOWN_BYTES;
use crate::secrets::Vault;

/// Steps come in the order in which they ended, so a task follows the tasks inside it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    /// Its path, such as `/do/0/getPet`.
    pub task: String,
    pub name: String,
    /// `call`, `do`, `emit`, `for`, `fork`, `raise`, `set`, `switch`, `try` or `wait`.
    pub kind: String,
    pub started_at: Time,
    pub ended_at: Time,
    /// A large value is a string that holds the start of its JSON.
    pub input: Box<RawValue>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<RawValue>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<WorkflowError>,
}

/// Takes text until it is full, and then fails, which stops whatever is writing.
struct Start(String);

impl Write for Start {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fits = text.floor_char_boundary(SHOWN_BYTES - self.0.len());
        self.0.push_str(&text[..fits]);
        if fits == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

pub fn shown(value: &Datum, vault: &Vault) -> Box<RawValue> {
    let mut start = Start(String::with_capacity(value.size().min(SHOWN_BYTES)));
    let whole = write!(start, "{}", vault.publish(value)).is_ok();
    let json = match whole {
        true => RawValue::from_string(start.0),
        false => to_raw_value(&format!("{}... (about {} bytes)", start.0, value.size())),
    };
    json.unwrap_or_default()
}

pub fn shown_error(error: &WorkflowError, vault: &Vault) -> WorkflowError {
    error.map_text(|text| cut(&vault.publish_text(text), SHOWN_BYTES))
}

pub fn cut(text: &str, bytes: usize) -> String {
    if text.len() <= bytes { text.to_owned() } else { format!("{}...", &text[..text.floor_char_boundary(bytes)]) }
}
