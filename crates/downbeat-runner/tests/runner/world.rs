//! A host whose servers are a function, whose store is a list, and whose clock jumps over waits.

use std::time::{Duration, Instant};

use downbeat_core::Time;
use downbeat_core::schedule::{Overlap, Retry};
use downbeat_runner::{
    Checkpoint, Ending, Host, Interrupted, NoReply, Program, Request, Response, Secret, Start, Step, WorkflowError, run,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub const STARTED_AT: &str = "2027-01-04T09:00:00Z";

/// `None` never answers.
pub type Answer = Option<Result<Response, NoReply>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Crash {
    BeforeCommit,
    AfterCommit,
}

#[derive(Default)]
pub struct Log {
    pub requests: Vec<Request>,
    /// The keys of requests sent again although a stored step shows that they had ended.
    pub repeated: Vec<String>,
    pub states: Vec<String>,
    pub steps: Vec<Step>,
    pub emits: Vec<Value>,
    /// Calls of `Host::checkpoint`.
    pub checkpoints: usize,
    pub waits: Vec<Duration>,
    /// What was given to `Host::back_off`.
    pub failures: Vec<(u32, String)>,
    /// Stores attempted, of checkpoints, waits and the ending.
    pub commits: usize,
    pub crashes: usize,
    skipped: Duration,
}

pub struct World {
    serve: Box<dyn Fn(&Request) -> Answer + Send + Sync>,
    pub secrets: Vec<(&'static str, Secret)>,
    /// At which commit.
    pub crash: Option<(usize, Crash)>,
    /// How late each wait is resumed.
    pub downtime: Duration,
    /// Whether time also passes between waits.
    pub ticking: Option<Instant>,
    /// Changes each `Start`.
    pub adjust: fn(&mut Start),
    pub log: Mutex<Log>,
}

pub fn reply(status: u16, body: Value) -> Answer {
    typed(status, "application/json; charset=utf-8", body.to_string().as_bytes())
}

pub fn typed(status: u16, media_type: &str, body: &[u8]) -> Answer {
    let (headers, retry_after) =
        (vec![("Content-Type".into(), media_type.into())], (status == 503).then_some(Duration::ZERO));
    Some(Ok(Response { status, headers, body: body.into(), retry_after, was_resent: false }))
}

pub fn header<'a>(request: &'a Request, name: &str) -> &'a str {
    request.headers.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
}

pub fn body(request: &Request) -> String {
    String::from_utf8(request.body.clone()).unwrap()
}

pub fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

pub fn program(document: &str) -> Program {
    Program::compile(&yaml(document)).unwrap()
}

pub fn start(input: &Value, state: Option<String>) -> Start {
    let (input, started_at) = (input.to_string(), STARTED_AT.parse().unwrap());
    Start {
        run_id: "run-1".into(),
        input,
        started_at,
        metadata: json!({"cause": "cron"}),
        retry: Retry { attempts: None, max_age: Duration::from_hours(24), is_explicit: false },
        overlap: Overlap::Allow,
        deadline: None,
        starts_over: false,
        held: None,
        state,
    }
}

/// Runs a workflow that calls nothing.
pub async fn pure(document: &str, input: Value) -> Result<Value, Box<WorkflowError>> {
    World::new(|request| panic!("called {}", request.url)).run(document, input).await
}

impl World {
    pub fn new(serve: impl Fn(&Request) -> Answer + Send + Sync + 'static) -> World {
        let (serve, log) = (Box::new(serve), Mutex::default());
        World { serve, secrets: Vec::new(), crash: None, downtime: Duration::ZERO, ticking: None, adjust: |_| {}, log }
    }

    /// Answers every request with the request.
    pub fn echo() -> World {
        World::new(|request| reply(200, json!({"url": request.url, "headers": request.headers, "body": body(request)})))
    }

    pub fn urls(&self) -> Vec<String> {
        self.log.lock().requests.iter().map(|request| request.url.clone()).collect()
    }

    pub fn step_names(&self) -> Vec<String> {
        self.log.lock().steps.iter().map(|step| step.name.clone()).collect()
    }

    /// Whether it was stored, and whether the process lived on.
    fn commit(&self, state: Option<String>, steps: Vec<Step>, emits: Vec<String>) -> (bool, bool) {
        let mut log = self.log.lock();
        let crash = self.crash.filter(|(at, _)| *at == log.commits).map(|(_, crash)| crash);
        log.commits += 1;
        log.crashes += usize::from(crash.is_some());
        let stored = crash != Some(Crash::BeforeCommit);
        if stored {
            log.states.extend(state);
            log.steps.extend(serde_json::from_str::<Vec<Step>>(&serde_json::to_string(&steps).unwrap()).unwrap());
            log.emits.extend(emits.iter().map(|event| serde_json::from_str::<Value>(event).unwrap()));
        }
        (stored, crash.is_none())
    }

    /// Runs to the end. Each resumption compiles the document afresh, as another node would.
    pub async fn run(&self, document: &str, input: Value) -> Result<Value, Box<WorkflowError>> {
        loop {
            let mut start = start(&input, self.log.lock().states.last().cloned());
            (self.adjust)(&mut start);
            let (result, steps, emits) = match run(&program(document), start, self).await {
                Ending::Completed { output, steps, emits } => {
                    (Ok(serde_json::from_str(&output).unwrap()), steps, emits)
                }
                Ending::Faulted { error, steps, emits } => (Err(error.into()), steps, emits),
                Ending::Interrupted => continue,
                Ending::Waiting { until, checkpoint: Checkpoint { state, steps, emits, .. } } => {
                    if self.commit(Some(state), steps, emits).0 {
                        let wait = until.since(self.now());
                        let mut log = self.log.lock();
                        log.waits.push(wait);
                        log.skipped += wait + self.downtime;
                    }
                    continue;
                }
            };
            if self.commit(None, steps, emits).0 {
                return result;
            }
        }
    }
}

impl Host for World {
    fn now(&self) -> Time {
        let passed = self.ticking.map_or(Duration::ZERO, |since| since.elapsed());
        STARTED_AT.parse::<Time>().unwrap() + self.log.lock().skipped + passed
    }

    async fn http(&self, request: Request) -> Result<Response, NoReply> {
        {
            let (mut log, key) = (self.log.lock(), header(&request, "Idempotency-Key"));
            let shows_key = |step: &Step| step.output.as_ref().is_some_and(|output| output.get().contains(key));
            if log.steps.iter().any(|step| step.kind == "call" && shows_key(step)) {
                log.repeated.push(key.into());
            }
            log.requests.push(request.clone());
        }
        // Replies take different times, so that calls overlap and end out of order.
        for _ in 0..request.url.len() % 4 * 3 {
            tokio::task::yield_now().await;
        }
        match (self.serve)(&request) {
            Some(answer) => answer,
            None => std::future::pending().await,
        }
    }

    /// One second after the first attempt, two after the second, and so on.
    fn back_off(&self, attempt: u32, error: &WorkflowError, asked: Duration) -> Time {
        self.log.lock().failures.push((attempt, error.to_string()));
        self.now() + asked.max(Duration::from_secs(attempt.into()))
    }

    fn secret(&self, name: &str) -> Option<Secret> {
        self.secrets.iter().find(|(known, _)| *known == name).map(|(_, secret)| secret.clone())
    }

    async fn checkpoint(&self, checkpoint: Checkpoint) -> Result<(), Interrupted> {
        self.log.lock().checkpoints += 1;
        let (_, alive) = self.commit(Some(checkpoint.state), checkpoint.steps, checkpoint.emits);
        if alive { Ok(()) } else { Err(Interrupted) }
    }
}
