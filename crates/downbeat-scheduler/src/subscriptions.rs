//! Every schedule's event trigger, as of one version of them. Any thread can match against a copy.
//!
//! They are kept in levels, each much smaller than the one below it, so that a save rebuilds only a small matcher.

use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::event::Event;
use downbeat_core::key::{ScheduleKey, Shard};
use downbeat_core::on::{Affinity, EventTrigger, Hit, Matcher, Verdict};
use downbeat_core::schedule::Revision;
use downbeat_store::tables::journal::Identity;
use downbeat_store::tables::{schedules, settings};
use downbeat_store::{Catalog, CurrentSchedule, Result, Sql};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

/// The most events that one transaction takes, counting each once for every schedule that it matched.
pub const MOST_WEIGHT: usize = 4000;
const LEVEL_RATIO: usize = 4;
/// A larger merge could hold up the timers, and is left to [`SubscriptionCache::compact`].
const MOST_MERGED_AT_ONCE: usize = 64;

/// What storing so many bytes costs, in small events.
pub fn weight_of(bytes: usize) -> usize {
    1 + bytes / 1024
}

#[derive(Clone)]
pub struct Subscription {
    pub revision: Arc<Revision>,
    pub trigger: Arc<EventTrigger>,
    pub paused: bool,
    /// Stored with each waiting event, to tell whether it is still where it belongs.
    pub routing: i64,
    rerouted_at: Option<Time>,
}

impl Subscription {
    fn of(CurrentSchedule { revision, state }: CurrentSchedule) -> Option<Subscription> {
        let trigger = revision.schedule.on.clone()?;
        let routing = downbeat_core::firing::routing(&revision.schedule).unwrap_or_default().cast_signed();
        Some(Subscription { revision, trigger, paused: state.paused, routing, rerouted_at: state.details.rerouted_at })
    }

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
}

/// An entry with nothing in it hides the schedule's subscription in the levels below.
type Entries = FxHashMap<ScheduleKey, Option<Subscription>>;

struct Level {
    /// The last version that it covers.
    version: i64,
    entries: Entries,
    matcher: Matcher,
    hears_own_events: bool,
    rerouted: Vec<ScheduleKey>,
}

impl Level {
    fn new(version: i64, entries: Entries) -> Arc<Level> {
        let all = || entries.values().flatten();
        let matcher = Matcher::new(all().map(|it| it.revision.clone()).collect());
        let hears_own_events = all().any(|it| it.trigger.hears_own_events());
        let rerouted = all().filter(|it| it.rerouted_at.is_some()).map(|it| it.revision.key).collect();
        Arc::new(Level { version, entries, matcher, hears_own_events, rerouted })
    }
}

/// How many of the top levels are due to be merged, as far as they have `most` entries between them.
fn due_to_merge(levels: &[Arc<Level>], most: usize) -> usize {
    let mut total = 0;
    let joins = |(above, level): &(usize, &Arc<Level>)| {
        let is_near = *above == 0 || level.entries.len() <= total * LEVEL_RATIO;
        total += level.entries.len();
        is_near && total <= most
    };
    levels.iter().rev().enumerate().take_while(joins).count()
}

/// Makes one level of those from `first` up.
fn merge(levels: &[Arc<Level>], first: usize) -> Arc<Level> {
    let mut entries = Entries::default();
    levels[first..].iter().for_each(|level| entries.extend(level.entries.iter().map(|(&key, it)| (key, it.clone()))));
    entries.retain(|_, entry| first > 0 || entry.is_some());
    Level::new(levels[levels.len() - 1].version, entries)
}

#[derive(Default)]
pub struct Subscriptions {
    /// Oldest first.
    levels: Vec<Arc<Level>>,
}

/// An event, matched and hashed by the source that received it.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub event: Event,
    /// When it counts as having arrived, if that is before the store was restored from a backup.
    pub arrived_at: Option<Time>,
    pub(crate) version: i64,
    pub(crate) fingerprint: [u8; 16],
    pub(crate) identity: Identity,
    /// In order of the schedules' keys.
    pub(crate) matches: Vec<(Arc<Revision>, Verdict)>,
}

impl Prepared {
    /// The schedules that it matched.
    pub fn schedules(&self) -> impl Iterator<Item = &Arc<Revision>> {
        self.matches.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Hit(_))).map(|(revision, _)| revision)
    }

    /// See [`MOST_WEIGHT`].
    pub fn weight(&self) -> usize {
        weight_of(self.event.json().len()) * self.matches.len().max(1)
    }
}

impl Subscriptions {
    /// Before any are loaded, it is lower than any that a store has.
    pub fn version(&self) -> i64 {
        self.levels.last().map_or(-1, |level| level.version)
    }

    pub fn prepare(&self, event: Event) -> Prepared {
        let mut matches = self.matches(&event);
        matches.sort_unstable_by_key(|(revision, _)| revision.key);
        let (fingerprint, identity) =
            if matches.is_empty() { Default::default() } else { (event.fingerprint(), Identity::of(&event)) };
        Prepared { event, arrived_at: None, version: self.version(), fingerprint, identity, matches }
    }

    pub fn would_match(&self, event: &Event) -> bool {
        !self.matches(event).is_empty()
    }

    fn matches(&self, event: &Event) -> Vec<(Arc<Revision>, Verdict)> {
        let matchers = self.levels.iter().map(|level| &level.matcher);
        Matcher::matches_among(matchers, event, |level, revision| self.is_current(level, revision))
    }

    fn is_current(&self, level: usize, revision: &Revision) -> bool {
        !self.levels[level + 1..].iter().any(|above| above.entries.contains_key(&revision.key))
    }

    /// False if no schedule starts on events about Downbeat's own runs.
    pub fn hears_own_events(&self) -> bool {
        self.levels.iter().any(|level| level.hears_own_events)
    }

    /// It evaluates no expression, so a transaction can ask.
    pub(crate) fn may_match_own(&self, event: &Event) -> bool {
        let mut levels = self.levels.iter().enumerate().filter(|(_, level)| level.hears_own_events);
        levels.any(|(number, level)| level.matcher.may_match_own(event, |revision| self.is_current(number, revision)))
    }

    pub fn is_paused(&self, key: ScheduleKey) -> bool {
        self.get(key).is_some_and(|subscription| subscription.paused)
    }

    pub(crate) fn get(&self, key: ScheduleKey) -> Option<&Subscription> {
        self.levels.iter().rev().find_map(|level| level.entries.get(&key))?.as_ref()
    }

    /// The schedules whose events have moved between shards, each with when they last did.
    pub(crate) fn rerouted(&self) -> impl Iterator<Item = (ScheduleKey, Time)> {
        self.levels.iter().flat_map(|level| &level.rerouted).filter_map(|&key| Some((key, self.get(key)?.rerouted_at?)))
    }
}

/// The latest subscriptions that any of a node's threads has read.
#[derive(Default)]
pub struct SubscriptionCache(RwLock<Arc<Subscriptions>>);

impl SubscriptionCache {
    pub fn current(&self) -> Arc<Subscriptions> {
        self.0.read().clone()
    }

    /// Reads what has changed, unless it already has `version`.
    pub(crate) fn catch_up(&self, sql: &mut Sql, catalog: &Catalog, version: i64) -> Result<()> {
        let known = self.0.read().version();
        if known >= version {
            return Ok(());
        }
        let changed = if known < 0 { None } else { settings::subscription_changes(sql, known, version)? };
        let found = match &changed {
            Some(keys) => schedules::by_key(sql, catalog, keys)?,
            None => schedules::listening(sql, catalog)?,
        };
        let mut entries: Entries = changed.iter().flatten().map(|&key| (key, None)).collect();
        entries.extend(found.into_iter().map(|current| (current.revision.key, Subscription::of(current))));
        let level = Level::new(version, entries);

        let mut current = self.0.write();
        if current.version() < version {
            let mut levels = if changed.is_some() { current.levels.clone() } else { Vec::new() };
            levels.push(level);
            let first = levels.len() - due_to_merge(&levels, MOST_MERGED_AT_ONCE);
            if first + 1 < levels.len() {
                let merged = merge(&levels, first);
                levels.splice(first.., [merged]);
            }
            *current = Arc::new(Subscriptions { levels });
        }
        Ok(())
    }

    /// Makes the large merges. Changes can be added meanwhile.
    pub(crate) fn compact(&self) {
        let before = self.current();
        let is_due = |end: &usize| due_to_merge(&before.levels[..*end], usize::MAX) > 1;
        let Some(end) = (2..=before.levels.len()).rev().find(is_due) else { return };
        let first = end - due_to_merge(&before.levels[..end], usize::MAX);
        let merged = merge(&before.levels[..end], first);

        let mut current = self.0.write();
        if current.levels.get(first).is_some_and(|level| Arc::ptr_eq(level, &before.levels[first])) {
            let newer = current.levels[first..].iter().filter(|level| level.version > merged.version);
            let levels = current.levels[..first].iter().chain([&merged]).chain(newer).cloned().collect();
            *current = Arc::new(Subscriptions { levels });
        }
    }
}
