//! Where a run stands, and how that is stored.

use std::collections::HashMap;
use std::sync::Arc;

use downbeat_core::Time;
use downbeat_core::expr::Datum;
use downbeat_core::run::Held;
use futures::channel::oneshot;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::WorkflowError;
use crate::error::{Fallible, Standard};
use crate::limits::STATE_BYTES;

const FORMAT: u32 = 1;

/// `V` is a value in memory, and its place in the list of values when stored.
#[derive(Serialize, Deserialize)]
pub struct State<V = Datum> {
    #[serde(rename = "ledger")]
    pub counters: Counters,
    pub context: V,
    pub root: Option<Frame<V>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counters {
    /// What the markers of secrets are tagged with.
    pub tag: String,
    pub tasks: u32,
    pub steps: u32,
}

/// A task that has begun and not ended.
#[derive(Serialize, Deserialize)]
pub struct Frame<V = Datum> {
    pub started_at: Time,
    pub deadline: Option<Time>,
    pub raw_input: V,
    pub input: V,
    pub progress: Progress<V>,
}

#[derive(Serialize, Deserialize)]
pub enum Progress<V = Datum> {
    /// A task that ends in the turn in which it begins.
    Instant,
    Call(Calling<V>),
    Wait(Time),
    List(Cursor<V>),
    For(Loop<V>),
    Fork(Vec<Branch<V>>),
    Try(Trial<V>),
}

#[derive(Serialize, Deserialize)]
pub struct Calling<V = Datum> {
    /// Dropping the receiver cancels the call. A resumed run has none, and so makes the call again.
    #[serde(skip)]
    pub reply: Option<oneshot::Receiver<Fallible<Datum>>>,
    #[serde(skip)]
    pub may_have_been_sent: bool,
    /// `$context` when the call began. Stored only once it has failed, as each branch may hold a different one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<V>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retrying: Option<Box<Retrying>>,
}

/// A call that has failed for a passing reason.
#[derive(Clone, Serialize, Deserialize)]
pub struct Retrying {
    /// How many have failed.
    pub attempts: u32,
    /// How many of those got no answer in time.
    pub unanswered: u32,
    pub next: Time,
    /// No attempt starts after this.
    pub until: Time,
    /// The last one's.
    pub error: WorkflowError,
}

/// A place in a list of tasks.
#[derive(Serialize, Deserialize)]
pub struct Cursor<V = Datum> {
    pub position: usize,
    /// How many of the list's tasks have ended. It tells one visit to a task from the next.
    pub turn: usize,
    /// The input of the task at `position`.
    pub data: V,
    pub current: Option<Box<Frame<V>>>,
}

#[derive(Serialize, Deserialize)]
pub struct Loop<V = Datum> {
    pub items: V,
    pub index: usize,
    /// Whether `while` has let this item in.
    pub admitted: bool,
    pub cursor: Cursor<V>,
}

#[derive(Serialize, Deserialize)]
pub enum Branch<V = Datum> {
    Running(Option<Box<Frame<V>>>),
    Done(V),
    Failed(Box<WorkflowError>),
}

#[derive(Serialize, Deserialize)]
pub struct Trial<V = Datum> {
    pub retries: u32,
    pub stage: Stage,
    /// The last error that was caught.
    pub error: V,
    pub cursor: Cursor<V>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Stage {
    Trying { deadline: Option<Time> },
    Resting { until: Time },
    Catching,
}

impl Calling {
    pub fn new(may_have_been_sent: bool) -> Calling {
        Calling { reply: None, may_have_been_sent, context: None, retrying: None }
    }
}

impl Cursor {
    pub fn new(data: Datum) -> Cursor {
        Cursor { position: 0, turn: 0, data, current: None }
    }
}

/// What a run that cannot go on is waiting for.
#[derive(Default)]
pub struct Awaited<'a> {
    /// The first wait or time-out to come.
    pub earliest: Option<Time>,
    /// The first time-out.
    pub deadline: Option<Time>,
    pub reply: bool,
    /// The first call that is being tried again.
    pub retrying: Option<&'a Retrying>,
}

impl<'a> Awaited<'a> {
    pub fn by(root: Option<&'a Frame>) -> Awaited<'a> {
        let mut awaited = Awaited::default();
        root.into_iter().for_each(|root| root.note_awaited(&mut awaited));
        awaited
    }
}

impl Frame {
    /// Puts off the time limits that had not come when the hold began to keep the run waiting.
    pub fn discount(&mut self, held: Held) {
        let put_off = |limit: &mut Time| {
            if *limit > held.from {
                *limit = *limit + held.until.since(held.from);
            }
        };
        self.deadline.iter_mut().for_each(put_off);
        if let Progress::Try(Trial { stage: Stage::Trying { deadline: Some(of_attempt) }, .. }) = &mut self.progress {
            put_off(of_attempt);
        }
        match &mut self.progress {
            Progress::Instant | Progress::Wait(_) => {}
            Progress::Call(calling) => calling.retrying.iter_mut().for_each(|retrying| put_off(&mut retrying.until)),
            Progress::List(cursor) | Progress::For(Loop { cursor, .. }) | Progress::Try(Trial { cursor, .. }) => {
                cursor.current.iter_mut().for_each(|frame| frame.discount(held));
            }
            Progress::Fork(branches) => {
                for branch in branches {
                    if let Branch::Running(Some(frame)) = branch {
                        frame.discount(held);
                    }
                }
            }
        }
    }

    fn note_awaited<'a>(&'a self, awaited: &mut Awaited<'a>) {
        let (mut wake, mut deadline) = (None, None);
        match &self.progress {
            Progress::Instant => {}
            Progress::Call(Calling { reply, retrying, .. }) => {
                wake = retrying.as_ref().filter(|_| reply.is_none()).map(|retrying| retrying.next);
                awaited.reply |= wake.is_none();
                awaited.retrying = awaited.retrying.or(retrying.as_deref());
            }
            Progress::Wait(until) | Progress::Try(Trial { stage: Stage::Resting { until }, .. }) => wake = Some(*until),
            Progress::List(cursor) | Progress::For(Loop { cursor, .. }) | Progress::Try(Trial { cursor, .. }) => {
                cursor.current.iter().for_each(|frame| frame.note_awaited(awaited));
            }
            Progress::Fork(branches) => {
                for branch in branches {
                    if let Branch::Running(Some(frame)) = branch {
                        frame.note_awaited(awaited);
                    }
                }
            }
        }
        if let Progress::Try(Trial { stage: Stage::Trying { deadline: of_attempt }, .. }) = self.progress {
            deadline = of_attempt;
        }
        awaited.deadline = [awaited.deadline, self.deadline, deadline].into_iter().flatten().min();
        awaited.earliest = [awaited.earliest, awaited.deadline, wake].into_iter().flatten().min();
    }
}

impl<V> Frame<V> {
    fn map<W>(&self, f: &mut impl FnMut(&V) -> W) -> Frame<W> {
        let progress = match &self.progress {
            Progress::Instant => Progress::Instant,
            Progress::Call(Calling { context, retrying, .. }) => Progress::Call(Calling {
                reply: None,
                may_have_been_sent: true,
                context: context.as_ref().filter(|_| retrying.is_some()).map(&mut *f),
                retrying: retrying.clone(),
            }),
            Progress::Wait(until) => Progress::Wait(*until),
            Progress::List(cursor) => Progress::List(cursor.map(f)),
            Progress::For(Loop { items, index, admitted, cursor }) => {
                Progress::For(Loop { items: f(items), index: *index, admitted: *admitted, cursor: cursor.map(f) })
            }
            Progress::Fork(branches) => Progress::Fork(branches.iter().map(|branch| branch.map(f)).collect()),
            Progress::Try(Trial { retries, stage, error, cursor }) => {
                Progress::Try(Trial { retries: *retries, stage: *stage, error: f(error), cursor: cursor.map(f) })
            }
        };
        let (raw_input, input) = (f(&self.raw_input), f(&self.input));
        Frame { started_at: self.started_at, deadline: self.deadline, raw_input, input, progress }
    }
}

impl<V> Cursor<V> {
    fn map<W>(&self, f: &mut impl FnMut(&V) -> W) -> Cursor<W> {
        let current = self.current.as_ref().map(|frame| frame.map(f).into());
        Cursor { position: self.position, turn: self.turn, data: f(&self.data), current }
    }
}

impl<V> Branch<V> {
    fn map<W>(&self, f: &mut impl FnMut(&V) -> W) -> Branch<W> {
        match self {
            Branch::Running(frame) => Branch::Running(frame.as_ref().map(|frame| frame.map(f).into())),
            Branch::Done(output) => Branch::Done(f(output)),
            Branch::Failed(error) => Branch::Failed(error.clone()),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    format: u32,
    program: &'a str,
    state: State<usize>,
    /// Most frames hold the very value that their parent holds, so each is written once.
    values: Vec<Box<RawValue>>,
}

fn address(value: &Datum) -> Option<usize> {
    match value {
        Datum::String(text) => Some(Arc::as_ptr(text).addr()),
        Datum::Array(array) => Some(Arc::as_ptr(array).addr()),
        Datum::Object(object) => Some(Arc::as_ptr(object).addr()),
        _ => None,
    }
}

pub fn save(counters: &Counters, context: &Datum, root: Option<&Frame>, program: &str) -> Fallible<String> {
    let (mut values, mut places) = (Vec::new(), HashMap::new());
    let mut place = |value: &Datum| {
        let next = values.len();
        let place = address(value).map_or(next, |address| *places.entry(address).or_insert(next));
        values.extend((place == next).then(|| value.clone()));
        place
    };
    let state =
        State { counters: counters.clone(), context: place(context), root: root.map(|root| root.map(&mut place)) };
    if values.iter().map(Datum::size).sum::<usize>() > STATE_BYTES {
        let limit = STATE_BYTES >> 20;
        return Err(
            Standard::Runtime.error(format_args!("the run's data went past the limit of {limit} MiB for a checkpoint"))
        );
    }
    let values = values.iter().map(|value| RawValue::from_string(value.to_json())).collect::<Result<_, _>>();
    let stored = values.and_then(|values| serde_json::to_string(&Stored { format: FORMAT, program, state, values }));
    stored.map_err(|error| Standard::Runtime.error(error))
}

pub fn load(json: &str, program: &str) -> Fallible<State> {
    let unreadable = || Standard::Runtime.error("the run's checkpoint cannot be read");
    let stored =
        serde_json::from_str::<Stored>(json).ok().filter(|stored| stored.format == FORMAT).ok_or_else(unreadable)?;
    if stored.program != program {
        return Err(Standard::Runtime.error("the workflow's tasks have changed since the run's checkpoint"));
    }
    let values: Vec<_> = stored.values.iter().map(|value| Datum::parse(value.get()).ok()).collect();
    let mut whole = true;
    let mut value = |place: &usize| {
        let value = values.get(*place).cloned().flatten();
        whole &= value.is_some();
        value.unwrap_or_default()
    };
    let State { counters, context, root } = stored.state;
    let state = State { counters, context: value(&context), root: root.map(|root| root.map(&mut value)) };
    if whole { Ok(state) } else { Err(unreadable()) }
}
