//! `downbeat audit`: who changed what.

use anyhow::Result;
use downbeat_engine::AuditEntry;

use super::arguments::at_least_one;
use super::listing::{Listed, or_dash, print_list};
use crate::client::Client;
use crate::terminal::{Line, words};

#[derive(Debug, clap::Args)]
pub struct Audit {
    /// Only changes to this schedule or calendar
    name: Option<String>,
    /// At most this many, newest first
    #[arg(long, short = 'n', value_name = "N", default_value_t = 50, value_parser = at_least_one)]
    limit: usize,
}

impl Audit {
    pub async fn run(self, client: &Client) -> Result<()> {
        print_list::<AuditEntry>(client, &["audit"], &[("schedule", self.name)], self.limit).await
    }
}

impl Listed for AuditEntry {
    const HEADINGS: &[&str] = &["AT", "WHO", "DID", "TO", "NOTE"];
    const PLURAL: &str = "changes";

    fn cells(&self) -> Vec<Line> {
        let (subject, note) = (Some(&self.subject).filter(|subject| !subject.is_empty()), self.note.as_deref());
        let at = words::instant(self.at);
        vec![at.into(), (&self.actor).into(), (&self.action).into(), or_dash(subject), note.unwrap_or_default().into()]
    }
}
