//! Decides what to do next, and keeps memory true to the store when a commit fails.
//!
//! It goes on deciding while its earlier changes are being committed. If some fail, all later ones fail too: it takes
//! back their duplicate keys, loads the shards that they touched again, and decides their batches again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use downbeat_core::Time;
use downbeat_core::key::{Shard, ShardSet};
use downbeat_core::run_id::Numbers;
use downbeat_store::tables::{inbox, settings, waiting};
use downbeat_store::{Result, Sql, Store, StoreError};

use super::batch::{Batch, BatchQueue, Cursor, EventCursor};
use super::changes::{Changes, Receipt};
use super::router::{Memory, Router, Undo};
use crate::settings::SchedulerSettings;
use crate::shards::OwnedShards;
use crate::subscriptions::{MOST_WEIGHT, SubscriptionCache, Subscriptions};

/// One is being committed while the next is ready.
const MOST_UNSETTLED: usize = 2;
const MOST_BATCHES: usize = 10_000;
const MOST_MESSAGES: usize = 2000;
/// How often a batch is decided again when the shards or the triggers change under it.
const TRIES: u32 = 5;
/// Batches wait this long for a load, which keeps them in order. After that they go to the inbox.
const WAIT_FOR_LOAD: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const MOST_DOUBLINGS: u32 = 6;
const WEIGH_INBOX_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// The kinds of work, which take turns. Each backs off by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Load,
    Backlogs,
    Inbox,
    Deadlines,
    Batches,
}

const KINDS: [Kind; 5] = [Kind::Load, Kind::Backlogs, Kind::Inbox, Kind::Deadlines, Kind::Batches];

/// Changes that have been handed over, and have no receipt yet.
struct Unsettled {
    sequence: u64,
    kind: Kind,
    undo: Undo,
    fills_own_inbox: bool,
    /// How far the batches are stored once it is.
    through: Cursor,
}

#[derive(Clone, Copy, Debug)]
pub struct CorrelatorStatus {
    pub waiting: usize,
    /// Whether it has read all that it needs in order to take events for its shards.
    pub is_loaded: bool,
    /// Whether so much is waiting for shards' owners that no more events should be taken.
    pub inbox_is_full: bool,
    /// How far back duplicates are recognised, which is less than the setting once there are too many keys.
    pub duplicate_window: Duration,
    /// No duplicate key from before this counts.
    pub horizon: Time,
}

pub struct Correlator {
    store: Store,
    sql: Sql,
    settings: SchedulerSettings,
    cache: Arc<SubscriptionCache>,
    /// Those that its pools were made for.
    subscriptions: Arc<Subscriptions>,
    terms: Arc<OwnedShards>,
    memory: Memory,
    horizon: Time,
    batches: BatchQueue,
    inbox: Inbox,
    unsettled: VecDeque<Unsettled>,
    sequence: u64,
    /// A load must see the changes up to this sequence number.
    load_after: u64,
    loading_since: Option<Time>,
    last_kind: usize,
    /// For each kind, its failures in a row and when it may go on.
    backoffs: [(u32, Time); KINDS.len()],
}

#[derive(Default)]
struct Inbox {
    may_have_events: bool,
    /// A message that is partly done.
    unfinished: Option<(i64, EventCursor)>,
    is_full: bool,
    sent_since_weighed: usize,
    weighed_at: Time,
}

impl Correlator {
    /// `number` is the lease's, and keeps this node's ids apart from the others'.
    pub fn new(
        store: &Store,
        number: u8,
        settings: SchedulerSettings,
        cache: Arc<SubscriptionCache>,
    ) -> Result<Correlator> {
        let mut sql = store.reader()?;
        let (ids, (load, keys, buffers, recent)) =
            (Numbers::new(number, waiting::last_id(&mut sql)?, 0), Default::default());
        Ok(Correlator {
            memory: Memory { load, keys, buffers, recent, ids, sampled_until: Time::MIN },
            store: store.clone(),
            sql,
            settings,
            cache,
            subscriptions: Arc::default(),
            terms: Arc::default(),
            horizon: Time::MIN,
            batches: BatchQueue::default(),
            inbox: Inbox::default(),
            unsettled: VecDeque::new(),
            sequence: 0,
            load_after: 0,
            loading_since: None,
            last_kind: KINDS.len() - 1,
            backoffs: [(0, Time::MIN); KINDS.len()],
        })
    }

    fn now(&self) -> Time {
        (self.settings.node_clock)()
    }

    pub fn status(&self) -> CorrelatorStatus {
        CorrelatorStatus {
            waiting: self.memory.buffers.waiting(),
            is_loaded: self.memory.load.is_done(),
            inbox_is_full: self.inbox.is_full,
            duplicate_window: self.memory.keys.window().unwrap_or(self.settings.duplicate_window),
            horizon: self.horizon,
        }
    }

    // What it is told

    /// `reply` is called once all of the batch is durable. One that fails may be stored in part, and can be sent again.
    pub fn submit(&mut self, batch: Arc<Batch>, reply: impl FnOnce(Result<()>) + Send + 'static) {
        match self.batches.len() < MOST_BATCHES {
            true => self.batches.push(batch, Box::new(reply)),
            false => reply(Err(StoreError::Unavailable("too many events are waiting for it".into()))),
        }
    }

    pub fn check_inbox(&mut self) {
        self.inbox.may_have_events = true;
    }

    /// It decides nothing more for a shard that is left out, and loads each whose term is new.
    pub fn own(&mut self, owned: &OwnedShards) {
        let changed: ShardSet = Shard::all().filter(|&shard| owned.term(shard) != self.terms.term(shard)).collect();
        if !changed.is_empty() {
            (self.terms, self.load_after) = (Arc::new(owned.clone()), self.sequence);
            self.disown(changed);
            self.memory.load.adopt(changed.iter().filter(|&shard| owned.term(shard).is_some()).collect());
        }
    }

    pub fn settle(&mut self, Receipt { sequence, result, lost }: Receipt) {
        let Some(Unsettled { kind, undo, through, .. }) = self.unsettled.pop_front_if(|it| it.sequence == sequence)
        else {
            return;
        };
        let Err(error) = result else {
            self.backoffs[kind as usize] = (0, Time::MIN);
            return self.batches.confirm_through(through);
        };
        let later: Vec<_> = self.unsettled.drain(..).map(|later| later.undo).collect();
        later.into_iter().chain([undo]).for_each(|undo| self.undo(undo));
        self.disown(
            lost.into_iter().filter(|&(shard, term)| self.terms.term(shard) == Some(term)).map(|it| it.0).collect(),
        );
        self.batches.rewind();
        self.back_off(kind, &error);
    }

    /// Call after a panic in any method: it starts again from the store.
    pub fn recover(&mut self) {
        (self.memory.load, self.memory.keys, self.memory.buffers, self.memory.recent) = Default::default();
        self.memory.load.adopt(self.terms.shards());
        (self.subscriptions, self.load_after, self.inbox.unfinished) = (Arc::default(), self.sequence, None);
        self.back_off(KINDS[self.last_kind], &StoreError::Unavailable("joining the events failed".into()));
    }

    /// Call several times a second: it lets old duplicate keys go, and notices a full inbox.
    pub fn maintain(&mut self) -> Result<()> {
        let (now, most) = (self.now(), self.settings.most_queued as usize);
        self.horizon = self.memory.keys.age(now, self.settings.duplicate_window, self.settings.most_duplicate_keys);
        // Only a node that sends much needs to know, and the sum reads the whole table.
        let inbox = &mut self.inbox;
        let is_recent = (inbox.weighed_at..inbox.weighed_at + WEIGH_INBOX_AGAIN_AFTER).contains(&now);
        if inbox.sent_since_weighed > most / 10 || (inbox.is_full && !is_recent) {
            inbox.is_full = inbox::total_weight(&mut self.sql)? >= most;
            (inbox.sent_since_weighed, inbox.weighed_at) = (0, now);
        }
        self.follow_subscriptions();
        Ok(())
    }

    // What it does

    /// When [`Correlator::step`] next has something to do, unless it is told something first.
    pub fn next_step_at(&self) -> Option<Time> {
        KINDS.into_iter().filter_map(|kind| self.ready_at(kind)).min()
    }

    /// Does one bounded piece of work. What it returns is for [`crate::Scheduler::commit`].
    pub fn step(&mut self) -> Result<Option<Changes>> {
        let now = self.now();
        let mut in_turn = (1..=KINDS.len()).map(|ahead| KINDS[(self.last_kind + ahead) % KINDS.len()]);
        let Some(kind) = in_turn.find(|&kind| self.ready_at(kind).is_some_and(|at| at <= now)) else { return Ok(None) };
        self.last_kind = kind as usize;
        self.memory.recent.trim(self.sequence, self.settled());
        let mut undo = Undo::default();
        let decided = if kind == Kind::Load { self.load().map(|()| None) } else { self.decide(kind, &mut undo) };
        match decided {
            Ok(Some(changes)) => Ok(Some(self.hand_over(kind, changes, undo))),
            Ok(None) => {
                self.backoffs[kind as usize] = (0, Time::MIN);
                Ok(None)
            }
            Err(error) => {
                self.undo(undo);
                self.back_off(kind, &error);
                Err(error)
            }
        }
    }

    fn ready_at(&self, kind: Kind) -> Option<Time> {
        let Memory { load, buffers, .. } = &self.memory;
        let now_if = |is_ready: bool| is_ready.then_some(Time::MIN);
        let at = match kind {
            Kind::Load => now_if(!load.is_done() && self.settled() >= self.load_after),
            _ if self.unsettled.len() >= MOST_UNSETTLED => None,
            Kind::Backlogs => now_if(buffers.has_any_backlog() && !load.is_listing()),
            // Messages stay in the inbox until their changes are committed, and must not be read twice.
            Kind::Inbox if load.is_gathering() || self.unsettled.iter().any(|it| it.kind == Kind::Inbox) => None,
            Kind::Inbox => now_if(self.inbox.may_have_events),
            Kind::Deadlines => buffers.next_deadline().map(|(at, ..)| at),
            Kind::Batches => self.batches.get(self.batches.decided()).map(|_| match load.is_done() {
                true => Time::MIN,
                false if self.backoffs[Kind::Load as usize].0 > 0 => Time::MAX,
                false => self.loading_since.map_or(Time::MAX, |since| since + WAIT_FOR_LOAD),
            }),
        };
        at.map(|at| at.max(self.backoffs[kind as usize].1))
    }

    /// The sequence number up to which no changes are still on their way.
    fn settled(&self) -> u64 {
        self.unsettled.front().map_or(self.sequence, |first| first.sequence - 1)
    }

    fn load(&mut self) -> Result<()> {
        self.loading_since = self.loading_since.or(Some(self.now()));
        let Memory { load, keys, buffers, ids, .. } = &mut self.memory;
        load.step(&mut self.sql, keys, buffers, ids)?;
        if load.is_done() {
            (self.loading_since, self.inbox.may_have_events) = (None, true);
        }
        Ok(())
    }

    fn decide(&mut self, kind: Kind, undo: &mut Undo) -> Result<Option<Changes>> {
        let messages = if kind == Kind::Inbox { self.read_inbox()? } else { Vec::new() };
        if kind == Kind::Inbox && messages.is_empty() {
            return Ok(None);
        }
        // An event must meet every schedule that was saved before it came, whichever node saved it.
        let (controls, has_messages) = settings::read_with_inbox(&mut self.sql, self.terms.shards())?;
        self.inbox.may_have_events |= has_messages;
        self.cache.catch_up(&mut self.sql, self.store.catalog(), controls.subscriptions)?;
        self.follow_subscriptions();

        let mut router = Router::new(&mut self.memory, undo, &self.subscriptions, &self.settings, controls.restored_at);
        let mut cursor = self.batches.decided();
        match kind {
            Kind::Load => {}
            Kind::Backlogs => router.take_backlogs(&mut self.sql)?,
            Kind::Deadlines => router.take_deadlines(),
            Kind::Inbox => {
                for (id, shard, json) in messages {
                    let from = self.inbox.unfinished.take_if(|(unfinished, _)| *unfinished == id).unwrap_or_default().1;
                    if let Some(next) = router.take_message(id, shard, &json, from) {
                        self.inbox.unfinished = Some((id, next));
                        break;
                    }
                }
            }
            Kind::Batches => {
                if has_messages || self.unsettled.iter().any(|it| it.fills_own_inbox) {
                    router.stay_behind_inbox();
                }
                while let Some(batch) = self.batches.get(cursor).filter(|_| !router.is_full()) {
                    cursor = match router.take_batch(batch, cursor.within) {
                        Some(within) => Cursor { within, ..cursor },
                        None => Cursor { batch: cursor.batch + 1, within: EventCursor::default() },
                    };
                }
            }
        }
        let changes = router.finish(&mut self.sql)?;
        self.batches.decide_through(cursor);
        let only_read = matches!(kind, Kind::Backlogs | Kind::Deadlines) && changes.is_empty();
        Ok((!only_read).then_some(changes))
    }

    fn read_inbox(&mut self) -> Result<Vec<(i64, Shard, Vec<u8>)>> {
        let found = inbox::oldest(&mut self.sql, self.memory.load.loaded(), MOST_MESSAGES)?;
        let mut total = 0;
        let fitting = found.iter().take_while(|(_, weight)| {
            total += weight;
            total - weight < MOST_WEIGHT
        });
        let ids: Vec<_> = fitting.map(|&(id, _)| id).collect();
        let messages = inbox::by_id(&mut self.sql, &ids)?;
        self.inbox.may_have_events = !found.is_empty();
        Ok(messages)
    }

    fn follow_subscriptions(&mut self) {
        if self.cache.current().version() == self.subscriptions.version() {
            return;
        }
        self.cache.compact();
        self.subscriptions = self.cache.current();
        self.memory.buffers.follow(&self.subscriptions);
        if !self.store.is_exclusive() {
            let horizon = self.now() - self.settings.duplicate_window;
            self.memory.load.follow(self.subscriptions.rerouted().filter(|&(_, at)| at > horizon));
        }
    }

    fn hand_over(&mut self, kind: Kind, changes: Changes, undo: Undo) -> Changes {
        let follows = self.unsettled.back().map(|earlier| earlier.sequence);
        let fills_own_inbox = changes.outgoing.iter().any(|message| self.terms.term(message.shard).is_some());
        self.sequence += 1;
        self.unsettled.push_back(Unsettled {
            sequence: self.sequence,
            kind,
            undo,
            fills_own_inbox,
            through: self.batches.decided(),
        });
        self.inbox.sent_since_weighed += changes.outgoing.iter().map(|message| message.weight).sum::<usize>();
        Changes { sequence: self.sequence, follows, terms: self.terms.clone(), ..changes }
    }

    fn undo(&mut self, Undo { keys, shards }: Undo) {
        keys.iter().for_each(|key| self.memory.keys.remove(key));
        (self.inbox.unfinished, self.inbox.may_have_events) = (None, true);
        if !shards.is_empty() {
            self.forget(shards);
            self.memory.load.list_again(shards);
            self.load_after = self.sequence;
        }
    }

    fn disown(&mut self, shards: ShardSet) {
        if !shards.is_empty() {
            self.forget(shards);
            self.memory.load.disown(shards);
        }
    }

    fn forget(&mut self, shards: ShardSet) {
        self.memory.buffers.forget(shards);
        self.memory.recent.forget(shards);
    }

    /// Batches do not back off: they are decided again at once, or refused.
    fn back_off(&mut self, kind: Kind, error: &StoreError) {
        let now = self.now();
        let (failures, until) = &mut self.backoffs[kind as usize];
        let is_passing = matches!(error, StoreError::Contended(_)) && *failures + 1 < TRIES;
        match kind {
            _ if is_passing => *failures += 1,
            Kind::Batches => {
                *failures = 0;
                self.batches.refuse_all(error);
            }
            _ => {
                *until = now + FIRST_BACKOFF * (1 << MOST_DOUBLINGS.min(*failures));
                *failures += 1;
                // No event is acknowledged that might never be joined.
                if kind == Kind::Load {
                    self.batches.refuse_all(error);
                }
            }
        }
    }
}
