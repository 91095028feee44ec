//! Every schedule's event trigger, as of one version of them. Any thread can match against a copy.

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::{Affinity, EventTrigger, Hit, Matcher, Verdict};
use downbeat_core::schedule::Revision;
use rustc_hash::FxHashMap;

use crate::catalog::Catalog;
use crate::error::Result;
use crate::sql::Sql;
use crate::tables::journal::Identity;
use crate::tables::schedules::{self, Standing};

pub struct Filters {
    pub version: i64,
    matcher: Matcher,
    listeners: FxHashMap<ScheduleKey, Listener>,
    hears_own_events: bool,
}

pub struct Listener {
    pub revision: Arc<Revision>,
    pub trigger: Arc<EventTrigger>,
    pub paused: bool,
    pub rerouted_at: Option<Time>,
}

/// An event, matched and hashed, so that the one writer has little left to do.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub event: Event,
    /// When it counts as having arrived, if that is before the store was restored from a backup.
    pub arrived_at: Option<Time>,
    pub(super) version: i64,
    pub(super) fingerprint: [u8; 16],
    pub(super) identity: Identity,
    pub(super) matches: Vec<(Arc<Revision>, Verdict)>,
}

impl Prepared {
    /// The schedules that it matched.
    pub fn schedules(&self) -> impl Iterator<Item = &Arc<Revision>> {
        self.matches.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Hit(_))).map(|(revision, _)| revision)
    }
}

impl Filters {
    /// Older than any that a store holds.
    pub fn none() -> Filters {
        Filters::new(-1, Vec::new())
    }

    pub(crate) fn load(sql: &mut Sql, catalog: &Catalog, version: i64) -> Result<Filters> {
        let listening = "JOIN names n ON n.schedule = s.key WHERE n.listens = 1";
        Ok(Filters::new(version, schedules::select(sql, catalog, listening, &[])?))
    }

    fn new(version: i64, standings: Vec<Standing>) -> Filters {
        let matcher = Matcher::new(standings.iter().map(|standing| standing.revision.clone()).collect());
        let listener = |Standing { revision, state }| {
            let trigger = revision.schedule.on.clone()?;
            Some((
                revision.key,
                Listener { revision, trigger, paused: state.paused, rerouted_at: state.extra.rerouted_at },
            ))
        };
        let listeners: FxHashMap<_, _> = standings.into_iter().filter_map(listener).collect();
        let hears_own_events = listeners.values().any(|listener| listener.trigger.hears_own_events());
        Filters { version, matcher, listeners, hears_own_events }
    }

    pub fn prepare(&self, event: Event) -> Prepared {
        let matches = self.matcher.matches(&event);
        let (fingerprint, identity) =
            if matches.is_empty() { Default::default() } else { (event.fingerprint(), Identity::of(&event)) };
        Prepared { event, arrived_at: None, version: self.version, fingerprint, identity, matches }
    }

    /// Whether any schedule starts on events about Downbeat's own runs.
    pub fn hears_own_events(&self) -> bool {
        self.hears_own_events
    }

    pub fn would_match(&self, event: &Event) -> bool {
        !self.matcher.matches(event).is_empty()
    }

    pub fn is_paused(&self, key: ScheduleKey) -> bool {
        self.listener(key).is_some_and(|listener| listener.paused)
    }

    pub(crate) fn listener(&self, key: ScheduleKey) -> Option<&Listener> {
        self.listeners.get(&key)
    }

    pub(crate) fn listeners(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.values()
    }
}

impl Listener {
    /// All copies of an event, and all parts of a join, come to the same shard.
    pub fn shard(&self, hit: &Hit, identity: Identity) -> Shard {
        let spread = match hit.affinity() {
            _ if self.revision.schedule.is_exclusive() => return self.revision.key.shard(),
            Affinity::Whole => return self.revision.key.shard(),
            Affinity::Keyed(keys) => keys,
            Affinity::Stateless => identity.id.cast_unsigned() ^ u64::from(identity.source),
        };
        Shard::of(&(u128::from(spread) << 64 | u128::from(self.revision.key.0.cast_unsigned())).to_le_bytes())
    }

    /// Stored with each waiting event, to tell whether it is still where it belongs.
    pub fn routing(&self) -> i64 {
        downbeat_core::firing::routing(&self.revision.schedule).unwrap_or_default().cast_signed()
    }
}
