//! Event triggers: which events a schedule wants, and when enough of them have come to start a run.
//!
//! [`Matcher`] and [`EventTrigger::test`] look at one event and keep nothing. [`Pool`] holds what must wait.

mod awaiting;
mod bursts;
mod collections;
mod comparisons;
mod correlate;
mod filter;
mod groups;
mod join;
mod keys;
mod matcher;
mod options;
mod parse;
mod pool;
#[cfg(test)]
mod tests;
mod view;
mod with;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::awaiting::Awaiting;
use self::filter::Filter;
use self::join::{Plan, Role};
use self::keys::{Keys, NameSet};
pub use self::matcher::Matcher;
use self::options::{Options, Read};
pub use self::pool::{Dropped, Ids, Outcome, Pool};
use self::view::View;
use crate::event::Event;
use crate::expr::{Expr, Throttle};

/// The most events that a collection or a batch holds.
pub const MAX_RUN_EVENTS: usize = 10_000;
/// The most bytes of events that a collection or a batch holds, unless it is a single larger event or set.
pub const MAX_RUN_BYTES: usize = 8 << 20;

/// A schedule's `on`, with its `read` and its `events` options.
#[derive(Clone, Debug)]
pub struct EventTrigger {
    wanted: Strategy,
    until: Option<Until>,
    until_throttle: Arc<Throttle>,
    read: Read,
    options: Options,
    /// Every correlation key's name, sorted. Elsewhere a name is its index in here.
    names: Vec<String>,
    /// The keys on which all events of one run agree, so that they can choose the shard.
    shared: NameSet,
    fingerprint: u64,
}

#[derive(Clone, Debug)]
struct Strategy {
    filters: Vec<Filter>,
    /// Present if every filter needs an event of its own. Otherwise one event for any filter is enough.
    join: Option<Plan>,
}

#[derive(Clone, Debug)]
enum Until {
    Condition(Expr),
    Events(Strategy),
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Miss,
    Hit(Hit),
    /// No match, for a reason that the operator should see: a failed expression, a missing key.
    Fault(String),
}

/// How an event matched a trigger. It is stored while the event is on its way to another node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hit {
    /// Whether it matched `until`, and not the filters that collect.
    closes: bool,
    /// The filters that it can fill. Never empty.
    #[serde(with = "as_list")]
    roles: SmallVec<[Role; 1]>,
    /// The first role's keys as text, in name order.
    #[serde(skip)]
    texts: SmallVec<[Box<str>; 1]>,
    affinity: Affinity,
    note: Option<Box<str>>,
}

/// Which hits of a trigger must meet in one [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Affinity {
    /// None: the event starts a run by itself.
    Stateless,
    /// Those with this hash, which is the same in every release.
    Keyed(u64),
    /// All of them.
    Whole,
}

impl Hit {
    pub fn affinity(&self) -> Affinity {
        self.affinity
    }

    /// Something to record although the event matched: another filter failed on it, or a filter read two ways.
    pub fn note(&self) -> Option<&str> {
        self.note.as_deref()
    }
}

impl EventTrigger {
    /// Changes whenever waiting events must be matched again. The same in every release.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub fn describe(&self) -> String {
        let mut parts = vec![self.wanted.describe()];
        parts.extend((!self.names.is_empty()).then(|| format!("by {}", self.names.join(" and "))));
        parts.extend(self.until.as_ref().map(|until| format!("until {}", until.describe())));
        parts.extend(self.options.describe());
        parts.join(", ")
    }

    /// Whether every run has exactly one event.
    pub fn is_single(&self) -> bool {
        self.wanted.join.is_none() && self.until.is_none() && self.options.batch.is_none()
    }

    /// Whether the definition asks for events that come during a pause to be dropped.
    pub fn skips_while_paused(&self) -> bool {
        self.options.skips_while_paused
    }

    pub fn hears_own_events(&self) -> bool {
        self.filters().any(|filter| filter.hears_own_events)
    }

    /// Whether its runs differ if its events come in another order. Those of a plain `all` only pair up otherwise.
    pub fn depends_on_order(&self) -> bool {
        self.until.is_some() || self.options.groups()
    }

    /// Whether offering an event to its pool evaluates a user's expression.
    pub fn has_condition(&self) -> bool {
        matches!(self.until, Some(Until::Condition(_)))
    }

    /// Whether a hit that was stored could have come from this trigger.
    pub fn could_give(&self, hit: &Hit) -> bool {
        let filters = &self.strategy(hit.closes).filters;
        let fits = |role: &Role| {
            filters.get(role.filter).is_some_and(|filter| role.keys.names().eq(filter.keys.iter().map(|key| key.name)))
        };
        !hit.roles.is_empty() && hit.roles.iter().all(fits) && hit.affinity == self.affinity(&hit.roles[0].keys)
    }

    pub fn test(&self, event: &Event) -> Verdict {
        self.test_view(&View::new(event))
    }

    /// The JSON array that a run gets. Each of `events` is an [`Event::json`].
    pub fn input(&self, events: &[&str]) -> String {
        let mut input = String::with_capacity(events.iter().map(|event| event.len() + 1).sum::<usize>() + 2);
        input.push('[');
        for (index, event) in events.iter().enumerate() {
            input.extend([if index == 0 { "" } else { "," }, &self.read.item(event)]);
        }
        input.push(']');
        input
    }

    fn closers(&self) -> Option<&Strategy> {
        if let Some(Until::Events(strategy)) = &self.until { Some(strategy) } else { None }
    }

    fn strategy(&self, closes: bool) -> &Strategy {
        self.closers().filter(|_| closes).unwrap_or(&self.wanted)
    }

    fn strategies(&self) -> impl Iterator<Item = &Strategy> {
        [&self.wanted].into_iter().chain(self.closers())
    }

    fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.strategies().flat_map(|strategy| &strategy.filters)
    }

    fn test_view(&self, view: &View) -> Verdict {
        let mut note = None;
        let closing = self.closers().and_then(|closers| self.test_strategy(closers, true, view, &mut note));
        match (closing.or_else(|| self.test_strategy(&self.wanted, false, view, &mut note)), note) {
            (Some(hit), note) => Verdict::Hit(Hit { note: note.map(String::into_boxed_str), ..hit }),
            (None, Some(note)) => Verdict::Fault(note),
            (None, None) => Verdict::Miss,
        }
    }

    fn test_strategy(&self, strategy: &Strategy, closes: bool, view: &View, note: &mut Option<String>) -> Option<Hit> {
        let mut matches = strategy.filters.iter().enumerate().filter_map(|(filter, test)| {
            let texts = test.test(view, note)?;
            let keys = test.keys.iter().zip(&texts).map(|(key, text)| (key.name, &**text)).collect();
            Some((Role { filter, keys }, texts))
        });
        let (first, texts) = matches.next()?;
        let affinity = self.affinity(&first.keys);
        let mut roles = SmallVec::from_buf([first]);
        if strategy.join.is_some() {
            roles.extend(matches.map(|(role, _)| role));
        }
        Some(Hit { closes, roles, texts, affinity, note: None })
    }

    fn affinity(&self, keys: &Keys) -> Affinity {
        if self.is_single() && self.options.debounce.is_none() {
            Affinity::Stateless
        } else if self.shared == 0 {
            Affinity::Whole
        } else {
            Affinity::Keyed(keys.digest(0, self.shared).0)
        }
    }
}

impl Strategy {
    fn describe(&self) -> String {
        let labels: Vec<&str> = self.filters.iter().map(|filter| filter.label.as_str()).collect();
        labels.join(if self.join.is_some() { " and " } else { " or " })
    }

    /// The keys that have one value for an event, whichever filter takes it.
    fn steady_keys(&self) -> NameSet {
        let mut steady = self.filters.iter().fold(NameSet::MAX, |names, filter| names & filter.names());
        for (index, first) in self.filters.iter().enumerate().filter(|_| self.join.is_some()) {
            for second in self.filters[..index].iter().filter(|second| !first.excludes(second)) {
                let read_alike = first.keys.iter().filter(|key| second.keys.iter().any(|other| key.reads_like(other)));
                steady &= keys::name_set(read_alike.map(|key| key.name));
            }
        }
        steady
    }
}

impl Until {
    fn describe(&self) -> String {
        match self {
            Until::Condition(condition) => condition.text().to_owned(),
            Until::Events(strategy) => strategy.describe(),
        }
    }
}

mod as_list {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use smallvec::SmallVec;

    pub fn serialize<T: Serialize, S: Serializer>(items: &[T], serializer: S) -> Result<S::Ok, S::Error> {
        items.serialize(serializer)
    }

    pub fn deserialize<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<SmallVec<[T; 1]>, D::Error> {
        Vec::deserialize(from).map(SmallVec::from_vec)
    }
}
