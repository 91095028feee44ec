//! What a ledger keeps in memory between transactions.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::Shard;
use downbeat_core::run_id::Numbers;
use downbeat_core::schedule::Schedule;
use downbeat_core::target::Target;

use super::events::{Filters, Joins};
use super::holding::{Holding, Loaded, RunScan};
use super::mail::InboxGauge;
use super::run_log::RunLog;
use crate::error::{Result, StoreError};
use crate::sql::Sql;
use crate::store::{Store, WallClock};

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct LedgerSettings {
    pub node_clock: WallClock,
    /// Whether a schedule's target has as many runs waiting as it may.
    pub is_full: Arc<dyn Fn(&Schedule) -> bool + Send + Sync>,
    pub has_conductor: bool,
    /// Holds every start from the outset, until an operator releases them.
    pub start_on_hold: bool,
    /// Runs that may wait for their turn at one schedule, and events that may wait for their shards' holders.
    pub most_queued: u32,
    /// Events that may wait at one schedule on one node.
    pub most_waiting: usize,
    pub duplicate_window: Duration,
    pub most_duplicate_keys: usize,
    /// How many of the events that match nothing are kept each second.
    pub samples_per_second: u32,
    pub history: History,
}

#[derive(Clone, Copy, Debug)]
pub struct History {
    pub age: Duration,
    pub per_schedule: usize,
    pub total: usize,
    /// A failed run is kept this long, whatever the other limits say.
    pub failed_age: Duration,
}

impl Default for History {
    fn default() -> History {
        History { age: DAY * 30, per_schedule: 1000, total: 20_000_000, failed_age: DAY * 7 }
    }
}

impl LedgerSettings {
    pub fn new(node_clock: WallClock) -> LedgerSettings {
        LedgerSettings {
            node_clock,
            is_full: Arc::new(|_| false),
            has_conductor: false,
            start_on_hold: false,
            most_queued: 1_000_000,
            most_waiting: 5_000_000,
            duplicate_window: DAY,
            most_duplicate_keys: 10_000_000,
            samples_per_second: 1,
            history: History::default(),
        }
    }

    /// Whether cancelling a run means telling Conductor first.
    pub(super) fn goes_to_conductor(&self, schedule: &Schedule) -> bool {
        self.has_conductor && matches!(schedule.target, Target::Conductor { .. } | Target::Requested)
    }
}

pub struct Books {
    pub store: Store,
    pub settings: LedgerSettings,
    pub number: u8,
    pub numbers: Numbers,
    pub run_log: RunLog,
    pub node: i64,
    pub holdings: Vec<Option<Holding>>,
    /// Leased, but not yet adopted.
    pub wanted: BTreeSet<Shard>,
    pub run_scan: Option<RunScan>,
    pub next_to_sweep: Shard,
    pub has_own_mail: bool,
    pub inbox: InboxGauge,
    pub filters: Arc<Filters>,
    pub on_hold: bool,
    pub stepped_until: Time,
    /// The first start of a store that was made from a backup, or [`Time::MIN`].
    pub restored_at: Time,
    /// The time of the last transaction, which unlike the node's own clock cannot be ahead of the database's.
    pub last_write: Time,
    pub released_at: Time,
    started_at: Time,
    /// When the samples taken so far will have been paid for.
    sampled_until: Time,
}

impl Books {
    pub fn new(store: Store, number: u8, numbers: Numbers, settings: LedgerSettings, started_at: Time) -> Books {
        Books {
            store,
            settings,
            number,
            numbers,
            run_log: RunLog::default(),
            node: 0,
            holdings: vec![None; Shard::COUNT],
            wanted: BTreeSet::new(),
            run_scan: None,
            next_to_sweep: Shard(0),
            has_own_mail: false,
            inbox: InboxGauge::default(),
            filters: Arc::new(Filters::none()),
            on_hold: false,
            stepped_until: Time::MIN,
            restored_at: Time::MIN,
            last_write: started_at,
            released_at: Time::MIN,
            started_at,
            sampled_until: Time::MIN,
        }
    }

    /// Catches up with what other nodes may have changed: the hold, and the event triggers.
    pub fn refresh(&mut self, sql: &mut Sql, joins: &mut Joins) -> Result<()> {
        let settings = sql.first("SELECT filters, held, released_at, restored_at FROM settings", &[], |row| {
            Ok((row.get()?, row.get()?, row.get()?, row.get()?))
        })?;
        let (version, held, released_at, restored_at): (i64, bool, Time, Option<Time>) =
            settings.ok_or_else(|| StoreError::Damaged("its settings are missing".into()))?;
        self.on_hold = held || (self.settings.start_on_hold && released_at < self.started_at);
        self.released_at = released_at;
        self.restored_at = restored_at.unwrap_or(Time::MIN);
        if version != self.filters.version {
            let filters = Filters::load(sql, self.store.catalog(), version)?;
            joins.follow(&filters, sql, self)?;
            self.filters = Arc::new(filters);
        }
        Ok(())
    }

    /// Whether to keep an event that matched nothing. A quiet minute earns a minute's samples.
    pub fn take_sample(&mut self, now: Time) -> bool {
        let Some(price) = Duration::from_secs(1).checked_div(self.settings.samples_per_second) else { return false };
        let paid_until = self.sampled_until.clamp(now - Duration::from_secs(60), now) + price;
        if paid_until <= now {
            self.sampled_until = paid_until;
        }
        paid_until <= now
    }

    pub fn holding(&self, shard: Shard) -> Option<&Holding> {
        self.holdings[shard.index()].as_ref()
    }

    /// Whether all of a shard is in memory, so that its events can be joined here.
    pub fn is_loaded(&self, shard: Shard) -> bool {
        self.holding(shard).is_some_and(|holding| holding.loaded == Loaded::All)
    }

    pub fn held(&self) -> impl Iterator<Item = (Shard, &Holding)> {
        Shard::all().filter_map(|shard| Some((shard, self.holding(shard)?)))
    }

    /// Slots of this shard up to the result came due while nobody was starting them.
    pub fn down_until(&self, shard: Shard, now: Time) -> Time {
        let taken = self.holding(shard).map_or(Time::MIN, |holding| holding.since);
        if self.on_hold { now } else { taken.max(self.stepped_until).max(self.released_at) }
    }
}
