//! Kafka: consumer actors that feed the intake, and the producer behind the Kafka target.
//!
//! An offset moves only in the transaction that stores what was read up to it. Trouble with a broker, a topic or the
//! store is reported and retried, and holds up nothing else.

mod beginning;
mod context;
mod offsets;
mod pipeline;
mod producer;
mod record;
mod restore;
mod session;
mod settings;
mod status;
mod survey;
mod topic_ids;
mod validation;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use actix::{Actor, Handler, SyncArbiter, SyncContext};
use downbeat_core::{Invalid, Time};
use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::consumer::BaseConsumer;
use tokio::sync::watch;

use self::context::Context;
pub use self::producer::{Producer, SendError};
use self::session::Session;
pub use self::settings::{KafkaSettings, StartFrom};
use self::settings::{Subscription, refusal};
use self::status::Board;
pub use self::status::{KafkaStatus, PartitionStatus};
use self::topic_ids::TopicIds;
use crate::intake::Intake;

const MAX_CONSUMERS: usize = 64;
const FIRST_SURVEY_PATIENCE: Duration = Duration::from_secs(2);
const SURVEY_EVERY: Duration = Duration::from_secs(3);
const REBUILD_PAUSE: Duration = Duration::from_secs(1);
/// Leaving the group can hang while the broker is down, and is only a courtesy.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

const CONSUMER: [(&str, &str); 6] = [
    ("isolation.level", "read_committed"),
    ("enable.auto.commit", "false"),
    ("auto.offset.reset", "error"),
    ("max.poll.interval.ms", "30000"),
    ("fetch.wait.max.ms", "100"),
    // The default leaves a consumer that has a backlog idle for a second each time its queue fills.
    ("fetch.queue.backoff.ms", "10"),
];
/// A killed node's partitions move when its session ends. In the newer group protocol the broker sets these.
const CLASSIC_GROUP: [(&str, &str); 2] = [("session.timeout.ms", "7000"), ("heartbeat.interval.ms", "1000")];

/// A topic and a partition's number.
type Partition = (String, i32);
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The running consumer actors. Dropping this stops them too, without waiting.
pub struct Consumers {
    shared: Arc<Shared>,
    group: String,
    /// Each is closed when the jobs that hold its receivers let go.
    surveying: watch::Sender<()>,
    consuming: watch::Sender<()>,
}

struct Shared {
    settings: KafkaSettings,
    subscriptions: Vec<Subscription>,
    consumer_config: ClientConfig,
    surveyor: Mutex<Arc<BaseConsumer<Context>>>,
    /// How often a leader epoch has gone back. librdkafka never follows one, so its clients must then be made anew.
    epoch_resets: AtomicUsize,
    beginning: Mutex<()>,
    started_at: Time,
    /// The node is still waiting for the first survey, and has not told anyone that it is up.
    is_awaited: AtomicBool,
    /// The topics that the subscriptions cover, as last heard from the brokers.
    topics: Mutex<TopicIds>,
    intake: Intake,
    board: Board,
    stopping: AtomicBool,
}

impl Consumers {
    /// Refuses only bad settings: no broker need be up. Call it inside an actix system.
    pub fn start(settings: KafkaSettings, intake: Intake) -> Result<Consumers, Invalid> {
        let subscriptions = settings.subscriptions()?;
        if !(1..=MAX_CONSUMERS).contains(&settings.consumers) {
            return Err(Invalid::new(format!("the number of Kafka consumers must be from 1 to {MAX_CONSUMERS}")));
        }
        let group = settings.group.clone().unwrap_or_else(|| format!("downbeat-{}", intake.store_id()));
        let is_classic =
            !settings.properties.iter().any(|(name, value)| name == "group.protocol" && value == "consumer");
        let timing = if is_classic { &CLASSIC_GROUP[..] } else { &[] };
        let consumer_config = settings.config(&[&CONSUMER, timing, &[("group.id", &group)]].concat())?;
        let group = consumer_config.get("group.id").unwrap_or_default().to_owned();
        let surveyor = Mutex::new(survey::connect(&consumer_config).map_err(refusal)?);

        let count = if subscriptions.is_empty() { 0 } else { settings.consumers };
        let shared = Arc::new(Shared {
            settings,
            subscriptions,
            consumer_config,
            surveyor,
            epoch_resets: AtomicUsize::new(0),
            beginning: Mutex::default(),
            started_at: intake.0.clock.wall(),
            is_awaited: AtomicBool::new(true),
            topics: Mutex::default(),
            intake,
            board: Board::default(),
            stopping: AtomicBool::new(false),
        });
        let (surveying, consuming) = (watch::Sender::new(()), watch::Sender::new(()));
        let for_workers = Arc::clone(&shared);
        let workers = SyncArbiter::start(count + 1, move || Worker(Arc::clone(&for_workers)));
        workers.do_send(Job::Survey(surveying.subscribe()));
        (0..count).for_each(|number| workers.do_send(Job::Consume(number, consuming.subscribe())));
        Ok(Consumers { shared, group, surveying, consuming })
    }

    /// Waits briefly for the first attempt to reach the brokers, which fixes `latest` without trusting timestamps.
    pub fn started(&self) -> impl Future<Output = ()> + use<> {
        let (surveying, shared) = (self.surveying.clone(), self.shared.clone());
        async move {
            let _ = tokio::time::timeout(FIRST_SURVEY_PATIENCE, surveying.closed()).await;
            shared.is_awaited.store(false, Ordering::SeqCst);
        }
    }

    pub fn status(&self) -> KafkaStatus {
        self.shared.board.status(&self.group)
    }

    /// Stores what has been read, and leaves the group. The intake must still be running.
    pub async fn stop(&self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        if tokio::time::timeout(STOP_TIMEOUT, self.consuming.closed()).await.is_err() {
            tracing::warn!("Kafka consumers did not stop in time; what they had not stored will be read again");
        }
    }
}

impl Drop for Consumers {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
    }
}

impl Shared {
    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    /// Cut short by a stop.
    fn sleep(&self, duration: Duration) {
        let began = Instant::now();
        while began.elapsed() < duration && !self.is_stopping() {
            std::thread::sleep(Duration::from_millis(125));
        }
    }

    fn report_consumer(&self, number: usize, problem: Option<String>) {
        self.board.report(&format!("consumer {number}"), problem);
    }
}

struct Worker(Arc<Shared>);

/// Each keeps a worker's thread until the stop.
#[derive(actix::Message)]
#[rtype(result = "()")]
enum Job {
    Survey(watch::Receiver<()>),
    Consume(usize, watch::Receiver<()>),
}

impl Actor for Worker {
    type Context = SyncContext<Self>;
}

impl Handler<Job> for Worker {
    type Result = ();

    fn handle(&mut self, job: Job, _: &mut SyncContext<Self>) {
        let shared = &*self.0;
        match job {
            Job::Survey(first_attempt) => {
                let (mut first_attempt, mut all_begun) = (Some(first_attempt), false);
                while !shared.is_stopping() {
                    all_begun = catch_unwind(AssertUnwindSafe(|| shared.survey(all_begun))).unwrap_or(false);
                    drop(first_attempt.take());
                    shared.sleep(SURVEY_EVERY);
                }
            }
            Job::Consume(number, _running) => {
                give_way();
                while !shared.is_stopping() {
                    let result = catch_unwind(AssertUnwindSafe(|| Session::run(shared, number)));
                    if let Err(failure) = result.unwrap_or_else(|_| Err("it panicked".into())) {
                        shared.report_consumer(number, Some(failure.to_string()));
                        shared.sleep(REBUILD_PAUSE);
                    }
                }
            }
        }
    }
}

/// On a busy node, recording and sending come before reading further ahead. Only Linux has priorities for each thread.
fn give_way() {
    // SAFETY: it takes and gives a plain number.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::nice(5)
    };
}
