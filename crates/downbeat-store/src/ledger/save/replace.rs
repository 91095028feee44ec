//! Moving a schedule from one definition to the next, without losing a slot or a turn.

use std::sync::Arc;

use downbeat_core::schedule::Revision;

use crate::error::Result;
use crate::ledger::work::Work;
use crate::sql::params;
use crate::tables::runs;

/// When a schedule gains an overlap policy, so many of its unfinished runs count as having their turn.
const MOST_ADOPTED_RUNS: usize = 1000;

impl Work<'_> {
    /// Settles what is due under the old definition, then moves to the new one. Returns the old one.
    pub fn replace_revision(&mut self, revision: Arc<Revision>) -> Result<Arc<Revision>> {
        let key = revision.key;
        self.decide(key, |decider| decider.settle_fully())?;
        if self.accounts[&key].standing.revision.schedule.one_off() != revision.schedule.one_off() {
            self.remember_one_off(key)?;
        }
        let account = self.accounts.get_mut(&key).expect("the caller saw that it is open");
        let old = std::mem::replace(&mut account.standing.revision, revision.clone());
        account.older.push(old.clone());
        let mut under_way = Vec::new();
        if revision.schedule.is_exclusive() && !old.schedule.is_exclusive() {
            self.insert_runs()?;
            under_way = runs::open_of(self.sql, key, 0, MOST_ADOPTED_RUNS)?;
            self.sql.bulk(
                "UPDATE runs SET tracked = 1 {from rows} WHERE id = $1",
                under_way.iter().map(|run| params![run.id.number]),
            )?;
        }
        self.decide(key, |decider| {
            decider.state.extra.running.extend(under_way.iter().filter(|run| !run.is_queued()).map(|run| run.id));
            decider.take_over_from(&old);
        })?;
        Ok(old)
    }
}
