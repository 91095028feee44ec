//! Labels on a schedule. They stand beside its definition, so changing them makes no revision.

use downbeat_core::Invalid;
use serde::{Deserialize, Serialize};

use super::{Ledger, Mode};
use crate::error::{Refusal, Result};
use crate::sql::params;

const MOST_TAGS: usize = 100;

/// A label on a schedule, as Conductor's clients send it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Tag {
    pub key: String,
    pub value: String,
    #[serde(rename = "type", default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}

impl Ledger {
    /// Adds tags, or removes them.
    pub fn tag(&mut self, actor: &str, name: &str, tags: &[Tag], add: bool) -> Result<(), Refusal> {
        self.write(Mode::Changing, |work, _| {
            work.open_named(name)?;
            let stored = work.sql.first("SELECT tags FROM names WHERE name = $1", &params![name], |row| row.json())?;
            let mut kept: Vec<Tag> = stored.flatten().unwrap_or_default();
            for tag in tags {
                kept.retain(|other| (&other.key, &other.value) != (&tag.key, &tag.value));
                if add {
                    kept.push(tag.clone());
                }
                if kept.len() > MOST_TAGS {
                    return Err(Invalid::new(format!("a schedule can have {MOST_TAGS} tags at most"))
                        .about(name)
                        .into());
                }
            }
            let json = (!kept.is_empty()).then(|| serde_json::to_string(&kept).expect("tags are plain text"));
            work.audit(actor, "tag", name, json.clone());
            Ok(work.sql.execute("UPDATE names SET tags = $2 WHERE name = $1", &params![name, json])?)
        })
    }
}
