//! The end of a transaction: writes what it decided, and tells each shard's holder.

use std::collections::BTreeMap;

use downbeat_core::key::ScheduleKey;

use super::{Account, Outcome, Work};
use crate::error::Result;
use crate::ledger::effects::{Arm, Origin, Ticket};
use crate::sql::params;
use crate::tables::runs;
use crate::tables::schedules;

impl Work<'_> {
    pub fn finish(mut self) -> Result<Outcome> {
        self.insert_runs()?;
        while self.cancel_replaced()? || self.give_turns()? {
            self.insert_runs()?;
        }
        self.start_kept()?;
        self.insert_runs()?;
        self.write_event_records()?;
        self.runs_added += self.new_runs.len() as i64;
        let accounts = std::mem::take(&mut self.accounts);
        let changed = self.write_accounts(&accounts)?;
        self.announce(&accounts, &changed)?;
        self.send_mail()?;
        self.write_tally_and_audit()?;
        Ok(self.outcome)
    }

    fn write_accounts<'s>(&mut self, accounts: &'s BTreeMap<ScheduleKey, Account>) -> Result<Vec<&'s Account>> {
        let is_changed = |Account { standing, stored, .. }: &&Account| {
            stored
                .as_ref()
                .is_none_or(|(revision, state)| *revision != standing.revision.id || *state != standing.state)
        };
        let changed: Vec<&Account> = accounts.values().filter(is_changed).collect();
        let standings =
            |stored: bool| changed.iter().filter(move |a| a.stored.is_some() == stored).map(|a| &a.standing);
        schedules::insert(self.sql, standings(false))?;
        schedules::update(self.sql, standings(true))?;
        let listener_paused_or_resumed = |Account { standing, stored, .. }: &&Account| {
            standing.revision.schedule.on.is_some()
                && stored.as_ref().is_some_and(|(_, state)| state.paused != standing.state.paused)
        };
        if changed.iter().any(listener_paused_or_resumed) {
            self.change_filters()?;
        }
        Ok(changed)
    }

    /// Tells each shard's holder what changed: this node through its effects, another through its inbox.
    fn announce(&mut self, accounts: &BTreeMap<ScheduleKey, Account>, changed: &[&Account]) -> Result<()> {
        let mut to_send = std::mem::take(&mut self.new_runs);
        to_send.retain(|new| !new.run.state.has_ended() && !new.run.is_queued());
        let (changed_runs, removed) = (std::mem::take(&mut self.changed_runs), std::mem::take(&mut self.removed));
        let keys = || changed.iter().map(|account| account.standing.revision.key).chain(removed.iter().copied());
        let run_shards = to_send.iter().map(|new| new.run.shard).chain(changed_runs.iter().map(|(shard, ..)| *shard));
        self.lock_shards(keys().map(ScheduleKey::shard).chain(run_shards))?;
        for key in keys().filter(|key| !self.holds(key.shard())).collect::<Vec<_>>() {
            self.mail.entry(key.shard()).or_default().schedules.push(key);
        }
        let to_arm = changed
            .iter()
            .copied()
            .filter(|account| !account.rearm && self.holds(account.standing.revision.key.shard()));
        let arms =
            to_arm.chain(accounts.values().filter(|account| account.rearm)).map(|account| Arm::of(&account.standing));
        let arms: Vec<Arm> = arms.chain(removed.iter().copied().map(Arm::Remove)).collect();
        self.outcome.effects.arms.extend(arms);
        let mut to_read = BTreeMap::new();
        for new in to_send {
            if self.holds(new.run.shard) {
                self.outcome.effects.tickets.push(Ticket::of(new, Origin::Announced));
            } else {
                self.mail.entry(new.run.shard).or_default().runs.push(new.run.id.number);
            }
        }
        for (shard, number, origin) in changed_runs {
            if self.holds(shard) {
                to_read.insert(number, origin);
            } else {
                self.mail.entry(shard).or_default().runs.push(number);
            }
        }
        let read = runs::by_number(self.sql, to_read.keys().copied(), "")?;
        for stored in runs::with_revisions(self.sql, self.books.store.catalog(), read)? {
            let origin = to_read[&stored.run.id.number];
            self.outcome.effects.tickets.push(Ticket::of(stored, origin));
        }
        Ok(())
    }

    fn write_tally_and_audit(&mut self) -> Result<()> {
        if (self.schedules_added, self.runs_added) != (0, 0) {
            let tally = params![u32::from(self.books.number), self.schedules_added, self.runs_added];
            self.sql
                .execute("UPDATE tallies SET schedules = schedules + $2, runs = runs + $3 WHERE node = $1", &tally)?;
        }
        let rows = self.audit.drain(..).map(|(actor, action, subject, note)| {
            params![self.books.numbers.number(self.now), self.now, actor, action, subject, note]
        });
        self.sql.bulk("INSERT INTO audit {values $1, $2, $3, $4, $5, $6}", rows)
    }
}
