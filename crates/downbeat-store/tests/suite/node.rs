//! A node without threads or a network: a lease, a ledger, and what the engine would keep of their effects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::ScheduleKey;
use downbeat_store::ledger::{Arm, Batch, Change, LedgerSettings, Save, SaveRequest, Ticket};
use downbeat_store::{Lease, Ledger, Refusal, Share, Store, StoreError, WallClock};

use crate::database::Database;

pub const LEASE: Duration = Duration::from_secs(4);

pub struct TestNode {
    pub store: Store,
    pub lease: Lease,
    pub ledger: Ledger,
    pub share: Share,
    pub wakes: BTreeMap<ScheduleKey, Time>,
    /// Unfinished runs, by number.
    pub tickets: BTreeMap<i64, Ticket>,
    /// This node's clock less the database's, in milliseconds.
    pub skew: Arc<AtomicI64>,
    clock: WallClock,
}

impl TestNode {
    pub fn start(database: &Database, configure: impl Fn(&mut LedgerSettings)) -> TestNode {
        let (store, skew, true_clock) = (database.open(), Arc::new(AtomicI64::new(0)), database.clock());
        let offset = skew.clone();
        let clock: WallClock = Arc::new(move || Time::from_millis(true_clock().millis() + offset.load(SeqCst)));
        let lease = Lease::join(&store, "test", LEASE).unwrap();
        let mut settings = LedgerSettings::new(clock.clone());
        configure(&mut settings);
        let ledger = Ledger::new(&store, lease.number(), settings).unwrap();
        TestNode {
            store,
            lease,
            ledger,
            share: Share::default(),
            wakes: BTreeMap::new(),
            tickets: BTreeMap::new(),
            skew,
            clock,
        }
    }

    pub fn now(&self) -> Time {
        (self.clock)()
    }

    /// One round of the lease, and whatever handing over it calls for.
    pub fn keep_lease(&mut self) {
        let share = self.lease.round(&*self.clock).unwrap();
        let is_kept = |shard| share.node == self.share.node && share.keep.contains(&shard);
        self.wakes.retain(|key, _| is_kept(key.shard()));
        self.tickets.retain(|_, ticket| is_kept(ticket.run.shard));
        self.ledger.hold(&share);
        if !share.surplus.is_empty() {
            self.ledger.release(&share.surplus, &[]).unwrap();
        }
        self.share = share;
    }

    /// Loads, reads its mail and settles what is due, until nothing is left to do at this instant.
    pub fn work(&mut self) -> Result<(), StoreError> {
        loop {
            while self.ledger.is_loading() {
                self.ledger.load_some()?;
            }
            let more = self.ledger.poll()? | self.ledger.advance_joins()?;
            self.absorb();
            let due = self.due();
            if !(more
                || self.ledger.has_own_mail()
                || self.ledger.is_loading()
                || (!due.is_empty() && self.settle(&due)?))
            {
                return Ok(());
            }
        }
    }

    pub fn due(&self) -> Vec<ScheduleKey> {
        self.wakes.iter().filter(|&(_, &wake)| wake <= self.now()).map(|(&key, _)| key).collect()
    }

    /// Returns whether any wake-up moved, which none does while the database's clock has yet to reach it.
    pub fn settle(&mut self, keys: &[ScheduleKey]) -> Result<bool, StoreError> {
        let before = self.wakes.clone();
        self.ledger.settle(keys)?;
        self.absorb();
        Ok(self.wakes != before)
    }

    pub fn absorb(&mut self) {
        let effects = self.ledger.take_effects();
        for arm in effects.arms {
            match arm {
                Arm::Wake { revision, at: Some(at) } => self.wakes.insert(revision.key, at),
                Arm::Wake { revision, at: None } => self.wakes.remove(&revision.key),
                Arm::Remove(key) => self.wakes.remove(&key),
            };
        }
        for ticket in effects.tickets {
            match ticket.run.state.has_ended() {
                true => self.tickets.remove(&ticket.run.id.number),
                false => self.tickets.insert(ticket.run.id.number, ticket),
            };
        }
    }

    pub fn save(&mut self, save: Save) -> Result<Vec<Change>, Refusal> {
        self.ledger.save(&[SaveRequest { actor: "test".into(), save }]).remove(0)
    }

    pub fn apply(&mut self, text: &str) -> Result<Vec<Change>, Refusal> {
        let parsed = downbeat_core::definition::read(text).map_err(Refusal::Invalid)?;
        self.save(Save::Apply(parsed, Default::default()))
    }

    pub fn batch(&self, events: &[Event]) -> Batch {
        Batch {
            events: events.iter().map(|event| self.ledger.filters().prepare(event.clone())).collect(),
            ..Batch::default()
        }
    }
}
