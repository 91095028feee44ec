//! A run whose shard changes hands while an attempt is out names the node that is sending it.

use downbeat_core::run::RunState;
use downbeat_store::tables::runs;
use downbeat_store::{Result, StoredRun};

use crate::transaction::Transaction;

/// Names this node as the sender of these runs.
pub fn sign(tx: &mut Transaction, numbers: impl Iterator<Item = i64>) -> Result<()> {
    let mut locked = runs::lock(tx.sql(), numbers)?;
    locked.retain(|run| !run.state.has_ended() && run.sender().is_none());
    locked.iter_mut().for_each(|run| run.detail_mut().sender = Some(tx.node_id()));
    runs::store_detail(tx.sql(), &locked)
}

/// Frees the runs whose sender `has_quit` without a word on how the attempt went.
pub fn clear(tx: &mut Transaction, numbers: impl Iterator<Item = i64>, has_quit: impl Fn(i64) -> bool) -> Result<()> {
    let mut locked = runs::lock(tx.sql(), numbers)?;
    locked.retain(|run| run.sender().is_some_and(&has_quit));
    let mut freed = tx.with_revisions(locked)?;
    for StoredRun { run, revision } in &mut freed {
        run.detail_mut().sender = None;
        if run.state == RunState::Pending && tx.settings().goes_to_conductor(&revision.schedule) {
            run.doubt();
        }
    }
    runs::store_detail(tx.sql(), freed.iter().map(|stored| &stored.run))
}

/// Frees those that name this node.
pub fn resign(tx: &mut Transaction, numbers: impl Iterator<Item = i64>) -> Result<()> {
    let node = tx.node_id();
    clear(tx, numbers, |sender| sender == node)
}
