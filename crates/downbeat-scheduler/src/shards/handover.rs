//! Passing shards, and hints about them, from one node to another.

use downbeat_core::key::{Shard, ShardSet};
use downbeat_store::Result;
use downbeat_store::tables::{ROWS_PER_PAGE, notices, runs, shards};

use crate::effects::Origin;
use crate::runs::senders;
use crate::scheduler::Scheduler;

const MOST_NOTICES: usize = 500;

impl Scheduler {
    /// Hands shards over. The runs `in_flight` name this node as their sender, until it reports or rereads them.
    pub fn release(&mut self, released: &[Shard], in_flight: &[i64]) -> Result<()> {
        self.fire(|tx| {
            // Another node reads this time, and must not take this one's slow clock for downtime.
            let (node, now) = (tx.node_id(), tx.sql().now()?);
            senders::sign(tx, in_flight.iter().copied())?;
            shards::release(tx.sql(), node, released, now)
        })
    }

    /// Of runs that other nodes were sending, gives updates for those whose sender is gone.
    /// Returns those that are still to be left alone.
    pub fn reclaim(&mut self, numbers: &[i64]) -> Result<Vec<i64>> {
        let (mut sent, nodes) =
            self.read(|sql, _| Ok((runs::by_number(sql, numbers.iter().copied())?, shards::nodes(sql)?)))?;
        sent.retain(|run| run.sender().is_some() && self.owns(run.shard));
        let is_gone = |sender| !nodes.contains(&sender);
        let (abandoned, out): (Vec<_>, Vec<_>) = sent.iter().partition(|run| run.sender().is_some_and(is_gone));
        if !abandoned.is_empty() {
            self.fire(|tx| {
                senders::clear(tx, abandoned.iter().map(|run| run.id.number), is_gone)?;
                abandoned.iter().for_each(|run| tx.reread(run.shard, run.id.number, Origin::Found));
                Ok(())
            })?;
        }
        Ok(out.into_iter().map(|run| run.id.number).collect())
    }

    /// Handles a page of the notices that other nodes have left for this one. Returns whether more may be waiting.
    pub fn take_notices(&mut self) -> Result<bool> {
        let node = self.node_id();
        let mut found = self.read(|sql, _| notices::oldest(sql, node, MOST_NOTICES))?;
        let (mut has_more, mut hints) = (found.len() == MOST_NOTICES, 0);
        found.retain(|(_, shard, notice)| {
            has_more |= hints >= ROWS_PER_PAGE;
            let takes = hints < ROWS_PER_PAGE && self.owns(*shard);
            hints += if takes { notice.schedules.len() + notice.runs.len() } else { 0 };
            takes
        });
        if found.is_empty() {
            return Ok(false);
        }
        let locked: ShardSet = found.iter().map(|&(_, shard, _)| shard).collect();
        self.fire_in(locked, |tx| {
            let ours: Vec<_> = found.iter().filter(|&&(_, shard, _)| tx.owns(shard)).collect();
            notices::delete(tx.sql(), ours.iter().map(|&&(id, ..)| id))?;
            for (_, shard, notice) in &ours {
                notice.runs.iter().for_each(|&number| tx.reread(*shard, number, Origin::Announced));
            }
            tx.rearm(ours.iter().flat_map(|(.., notice)| &notice.schedules).copied().collect())
        })?;
        Ok(has_more)
    }
}
