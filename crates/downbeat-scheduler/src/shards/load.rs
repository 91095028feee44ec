//! Brings the timers and unfinished runs of a node's shards into memory, a page at a time.

use downbeat_core::key::{Shard, ShardSet};
use downbeat_core::run::RunState;
use downbeat_store::Result;
use downbeat_store::tables::{runs, schedules};

use crate::effects::{Arm, Effects, Origin, RunUpdate};
use crate::scheduler::Scheduler;

#[derive(Default)]
pub struct ShardLoader {
    /// The shards whose schedules are being armed, and the next key.
    schedules: Option<(ShardSet, i64)>,
    /// The shards whose unfinished runs are being read, and how far that has got.
    runs: Option<(ShardSet, RunState, i64)>,
    next_to_sweep: u8,
}

impl ShardLoader {
    /// Whether [`ShardLoader::step`] has anything to do.
    pub fn is_loading(&self, scheduler: &Scheduler) -> bool {
        scheduler.has_shards_to_adopt() || self.schedules.is_some() || self.runs.is_some()
    }

    /// Timers come first, since they can be late.
    pub fn step(&mut self, scheduler: &mut Scheduler) -> Result<()> {
        if scheduler.has_shards_to_adopt() {
            let adopted = scheduler.adopt()?;
            self.begin(adopted, adopted);
        } else if let Some((shards, from)) = self.schedules {
            self.schedules = arm_page(scheduler, shards, from)?.map(|next| (shards, next));
        } else if let Some((shards, state, after)) = self.runs {
            self.runs = match (read_runs(scheduler, shards, state, after)?, state) {
                (Some(last), _) => Some((shards, state, last)),
                (None, RunState::Pending) => Some((shards, RunState::Running, 0)),
                (None, _) => None,
            };
        }
        Ok(())
    }

    /// Makes up for a hint that was lost: loads one shard's timers again, and after the last shard all unfinished runs.
    pub fn sweep(&mut self, scheduler: &Scheduler) {
        let owned = scheduler.owned_shards().shards();
        let next = owned.iter().find(|shard| shard.0 >= self.next_to_sweep);
        self.next_to_sweep = next.map_or(0, |shard| shard.0.wrapping_add(1));
        self.begin(next.into_iter().collect(), if self.next_to_sweep == 0 { owned } else { ShardSet::default() });
    }

    fn begin(&mut self, mut timers: ShardSet, mut runs: ShardSet) {
        if !timers.is_empty() {
            let unfinished = |(shards, from): (ShardSet, i64)| shards.iter().filter(move |it| *it.keys().end() >= from);
            timers.extend(self.schedules.into_iter().flat_map(unfinished));
            self.schedules = Some((timers, Shard(0).key(0)));
        }
        if !runs.is_empty() {
            runs.extend(self.runs.into_iter().flat_map(|(shards, ..)| shards.iter()));
            self.runs = Some((runs, RunState::Pending, 0));
        }
    }
}

fn arm_page(scheduler: &mut Scheduler, mut shards: ShardSet, from: i64) -> Result<Option<i64>> {
    shards.retain(|shard| scheduler.owns(shard));
    let (found, next) = scheduler.read(|sql, catalog| schedules::page(sql, catalog, shards, from))?;
    scheduler.add_effects(Effects { arms: found.iter().map(Arm::of).collect(), ..Effects::default() });
    Ok(next)
}

fn read_runs(scheduler: &mut Scheduler, mut shards: ShardSet, state: RunState, after: i64) -> Result<Option<i64>> {
    shards.retain(|shard| scheduler.owns(shard));
    let (updates, last) = scheduler.read(|sql, catalog| {
        let (numbers, last) = runs::page_in_state(sql, shards, state, after)?;
        let found = runs::by_number(sql, numbers)?;
        let now = if found.is_empty() { None } else { Some(sql.now()?) };
        let updates = runs::with_revisions(sql, catalog, found)?.into_iter().map(|stored| {
            let origin = if stored.run.due_at > now { Origin::FoundEarly } else { Origin::Found };
            RunUpdate::of(stored, origin)
        });
        Ok((updates.collect(), last))
    })?;
    scheduler.add_effects(Effects { updates, ..Effects::default() });
    Ok(last)
}
