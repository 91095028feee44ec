//! The inbox: how work reaches a shard's holder from any node, in the sender's own transaction.
//!
//! A holder deletes what it handles. It keeps no cursor, which would skip a row that committed late.

use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::run_id::RunId;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::work::Work;
use super::{Arm, Ledger, Origin};
use crate::error::Result;
use crate::sql::params;
use crate::tables::schedules;
use crate::tables::set_aside::SetAside;

const WEIGH_AGAIN_AFTER: Duration = Duration::from_millis(500);
const MOST_ROWS: usize = 2000;
const MOST_WEIGHT: usize = 8000;
/// Large events weigh more, or a backlog of them would be more than one transaction can ever take.
const BYTES_PER_WEIGHT: usize = 2048;

#[derive(Default)]
pub struct InboxGauge {
    is_full: bool,
    /// The weight that this node has added since it last looked.
    sent_since: usize,
    weighed_at: Time,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mail {
    /// Saved, paused, resumed or deleted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub schedules: Vec<ScheduleKey>,
    /// New or changed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<i64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub matches: Vec<MailedMatch>,
    /// Raised by Downbeat itself, and not yet matched.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<String>,
    /// Schedules whose kept starts need more work, each with the position below which they are to be deleted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<(ScheduleKey, i64)>,
}

/// An event for one schedule. The holder matches it again, since the trigger may have changed on the way.
#[derive(Debug, Serialize, Deserialize)]
pub struct MailedMatch {
    pub schedule: ScheduleKey,
    pub event: Box<RawValue>,
    /// When it first arrived, if the schedule has already accepted it once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accepted_at: Option<Time>,
    /// An operator is replaying it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replayed: bool,
    /// When it counts as having arrived, if that is before a restore.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arrived_at: Option<Time>,
}

impl Mail {
    fn weight(&self) -> usize {
        self.schedules.len()
            + self.runs.len()
            + self.matches.len()
            + self.events.len()
            + self.kept.len() * MOST_WEIGHT / 4
    }
}

impl Ledger {
    /// Whether this node has written to its own inbox, so that it need not wait for the next poll.
    pub fn has_own_mail(&self) -> bool {
        self.books.has_own_mail
    }

    /// Whether so much is waiting for shards' holders that no more events should be taken.
    pub fn inbox_is_full(&self) -> bool {
        self.books.inbox.is_full
    }

    /// Only a node that sends much needs to know, and the sum reads the whole table, so it is seldom asked for.
    fn weigh_inbox(&mut self) -> Result<()> {
        let (most, now) = (self.books.settings.most_queued as usize, (self.books.settings.node_clock)());
        let inbox = &mut self.books.inbox;
        let is_recent = (inbox.weighed_at..inbox.weighed_at + WEIGH_AGAIN_AFTER).contains(&now);
        if inbox.sent_since > most / 10 || (inbox.is_full && !is_recent) {
            let total = self.sql.value::<usize>("SELECT CAST(coalesce(sum(weight), 0) AS BIGINT) FROM inbox", &[])?;
            *inbox = InboxGauge { is_full: total.is_some_and(|total| total >= most), sent_since: 0, weighed_at: now };
        }
        Ok(())
    }

    /// Notices what other nodes have changed, and handles a batch of mail. Returns whether more may be waiting.
    pub fn poll(&mut self) -> Result<bool> {
        self.books.refresh(&mut self.sql, &mut self.joins)?;
        self.books.has_own_mail = false;
        self.weigh_inbox()?;
        let select = "SELECT i.id, i.shard, i.weight FROM inbox i JOIN shards s ON s.shard = i.shard WHERE s.node = $1 ORDER BY i.id LIMIT $2";
        let mut rows: Vec<(i64, Shard, usize)> =
            self.sql
                .query(select, &params![self.books.node, MOST_ROWS], |row| Ok((row.get()?, row.get()?, row.get()?)))?;
        let (found, mut weight) = (rows.len(), 0);
        rows.retain(|&(_, shard, more)| {
            let takes = weight < MOST_WEIGHT && self.books.is_loaded(shard);
            if takes {
                weight += more;
            }
            takes
        });
        if rows.is_empty() {
            return Ok(false);
        }
        self.fire(|work, joins| {
            work.lock_shards(rows.iter().map(|&(_, shard, _)| shard))?;
            let ours: Vec<_> =
                rows.iter().filter(|&&(_, shard, _)| work.holds(shard)).map(|&(id, ..)| params![id]).collect();
            let delete = "DELETE FROM inbox {using rows} WHERE id = $1 {giving id, shard, mail}";
            let mut damaged = Vec::new();
            let mut taken: Vec<(i64, Shard, Mail)> = work.sql.bulk_query(delete, ours, |row| {
                let (id, shard, json) = (row.get()?, row.get()?, row.bytes()?.unwrap_or_default());
                let mail = serde_json::from_slice(json).unwrap_or_else(|error| {
                    damaged.push(SetAside::unreadable("the inbox", &error.to_string(), json.into()));
                    Mail::default()
                });
                Ok((id, shard, mail))
            })?;
            taken.sort_unstable_by_key(|&(id, ..)| id);
            let (mut schedules, mut kept) = (Vec::new(), Vec::new());
            for (_, shard, mail) in &mut taken {
                work.changed_runs.extend(mail.runs.drain(..).map(|number| (*shard, number, Origin::Announced)));
                schedules.append(&mut mail.schedules);
                kept.append(&mut mail.kept);
            }
            work.rearm(schedules)?;
            work.open(kept.iter().map(|&(key, _)| key))?;
            kept.into_iter().try_for_each(|(key, before)| work.delete_kept(key, before))?;
            damaged.into_iter().for_each(|record| work.set_aside(record));
            joins.take_mail(work, taken.iter().map(|(id, _, mail)| (RunId::time_of(*id), mail)))
        })?;
        Ok(found == MOST_ROWS || weight >= MOST_WEIGHT)
    }
}

impl Work<'_> {
    fn rearm(&mut self, mut keys: Vec<ScheduleKey>) -> Result<()> {
        keys.sort_unstable();
        keys.dedup();
        let mut found = schedules::by_key(self.sql, self.books.store.catalog(), &keys, "")?;
        found.sort_unstable_by_key(|standing| standing.revision.key);
        let arm = |key| {
            found
                .binary_search_by_key(&key, |standing| standing.revision.key)
                .map_or(Arm::Remove(key), |at| Arm::of(&found[at]))
        };
        self.outcome.effects.arms.extend(keys.into_iter().map(arm));
        Ok(())
    }

    /// Raises one of Downbeat's own events, if any schedule would hear it.
    pub fn raise(&mut self, shard: Shard, event: impl FnOnce() -> String) {
        if self.books.filters.hears_own_events() {
            let event = event();
            if Event::from_json(event.as_bytes()).is_ok_and(|event| self.books.filters.would_match(&event)) {
                self.mail.entry(shard).or_default().events.push(event);
            }
        }
    }

    pub fn send_mail(&mut self) -> Result<()> {
        let mail = std::mem::take(&mut self.mail);
        self.outcome.mailed_itself = mail.keys().any(|&shard| self.books.holding(shard).is_some());
        let rows = mail.iter().map(|(&shard, mail)| {
            let json = serde_json::to_string(mail).expect("mail has only plain fields");
            let weight = mail.weight().max(json.len() / BYTES_PER_WEIGHT);
            self.books.inbox.sent_since += weight;
            params![self.books.numbers.number(self.now), shard, weight, json]
        });
        self.sql.bulk("INSERT INTO inbox {values $1, $2, $3, $4}", rows)
    }
}
