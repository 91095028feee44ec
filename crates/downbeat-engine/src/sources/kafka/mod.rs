//! Kafka as a source: consumer actors that feed the intake.
//!
//! An offset moves only in the transaction that stores what was read up to it. Trouble with a broker, a topic or the
//! store is reported and retried, and holds up nothing else.

mod beginning;
mod discovery;
mod offsets;
mod pipeline;
mod record;
mod restore;
mod session;
mod status;
mod topic_ids;
mod validation;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use actix::{Actor, Handler, SyncArbiter, SyncContext};
use downbeat_core::{Invalid, Time};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::consumer::BaseConsumer;
use tokio::sync::watch;

use self::session::Session;
use self::status::StatusReports;
use self::topic_ids::TopicIds;
use super::intake::Intake;
use super::source::Source;
use super::status::SourcesStatus;
use crate::kafka::context::Context;
use crate::kafka::settings::{Subscription, refusal};
use crate::kafka::{Failure, KafkaSettings};

const MAX_CONSUMERS: usize = 64;
const FIRST_DISCOVERY_TIMEOUT: Duration = Duration::from_secs(2);
const DISCOVER_EVERY: Duration = Duration::from_secs(3);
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

/// The running consumer actors. Dropping this stops them too, without waiting.
pub struct KafkaSource {
    shared: Arc<Shared>,
    group: String,
    /// Each is closed when the jobs that hold its receivers let go.
    discovering: watch::Sender<()>,
    consuming: watch::Sender<()>,
}

struct Shared {
    settings: KafkaSettings,
    subscriptions: Vec<Subscription>,
    consumer_config: ClientConfig,
    metadata_client: Mutex<Arc<BaseConsumer<Context>>>,
    /// How often a leader epoch has gone back. librdkafka never follows one, so its clients must then be made anew.
    epoch_resets: AtomicUsize,
    beginning: Mutex<()>,
    started_at: Time,
    /// The node is still waiting for the first discovery, and has not told anyone that it is up.
    is_awaited: AtomicBool,
    /// The topics that the subscriptions cover, as last heard from the brokers.
    topics: Mutex<TopicIds>,
    intake: Intake,
    status: StatusReports,
    stopping: AtomicBool,
}

impl KafkaSource {
    /// Refuses only bad settings: no broker need be up. Call it inside an actix system.
    pub fn start(settings: KafkaSettings, intake: Intake) -> Result<KafkaSource, Invalid> {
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
        let metadata_client = Mutex::new(discovery::connect(&consumer_config).map_err(refusal)?);

        let count = if subscriptions.is_empty() { 0 } else { settings.consumers };
        let shared = Arc::new(Shared {
            settings,
            subscriptions,
            consumer_config,
            metadata_client,
            epoch_resets: AtomicUsize::new(0),
            beginning: Mutex::default(),
            started_at: intake.wall_time(),
            is_awaited: AtomicBool::new(true),
            topics: Mutex::default(),
            intake,
            status: StatusReports::default(),
            stopping: AtomicBool::new(false),
        });
        let (discovering, consuming) = (watch::Sender::new(()), watch::Sender::new(()));
        let for_workers = Arc::clone(&shared);
        let workers = SyncArbiter::start(count + 1, move || Worker(Arc::clone(&for_workers)));
        workers.do_send(Job::Discover(discovering.subscribe()));
        (0..count).for_each(|number| workers.do_send(Job::Consume(number, consuming.subscribe())));
        Ok(KafkaSource { shared, group, discovering, consuming })
    }
}

impl Source for KafkaSource {
    /// The first attempt to reach the brokers fixes `latest` without trusting timestamps.
    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let _ = tokio::time::timeout(FIRST_DISCOVERY_TIMEOUT, self.discovering.closed()).await;
            self.shared.is_awaited.store(false, Ordering::SeqCst);
        })
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        self.shared.stopping.store(true, Ordering::Relaxed);
        Box::pin(async {
            if tokio::time::timeout(STOP_TIMEOUT, self.consuming.closed()).await.is_err() {
                tracing::warn!("Kafka consumers did not stop in time; what they had not stored will be read again");
            }
        })
    }

    fn describe(&self, status: &mut SourcesStatus) {
        status.kafka = Some(self.shared.status.status(&self.group));
    }
}

impl Drop for KafkaSource {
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
        self.status.report(&format!("consumer {number}"), problem);
    }
}

struct Worker(Arc<Shared>);

/// Each keeps a worker's thread until the stop.
#[derive(actix::Message)]
#[rtype(result = "()")]
enum Job {
    Discover(watch::Receiver<()>),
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
            Job::Discover(first_attempt) => {
                let (mut first_attempt, mut all_begun) = (Some(first_attempt), false);
                while !shared.is_stopping() {
                    all_begun = catch_unwind(AssertUnwindSafe(|| shared.discover(all_begun))).unwrap_or(false);
                    drop(first_attempt.take());
                    shared.sleep(DISCOVER_EVERY);
                }
            }
            Job::Consume(number, _running) => {
                lower_priority();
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
fn lower_priority() {
    // SAFETY: it takes and gives a plain number.
    #[cfg(target_os = "linux")]
    unsafe {
        libc::nice(5)
    };
}
