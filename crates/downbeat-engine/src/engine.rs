//! Start-up and shutdown, in order.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use actix::{Arbiter, SyncArbiter, System};
use downbeat_core::Invalid;
use downbeat_store::ledger::{Filters, LedgerSettings};
use downbeat_store::{Lease, Ledger, Refusal, Share, Store, StoreError};
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::actors::{Dispatcher, Keeper, Registry, Watcher, supervise};
use crate::clock::NodeClock;
use crate::courier::{CourierHandle, FullLanes};
use crate::intake::Intake;
use crate::kafka::Consumers;
use crate::node::Node;
use crate::settings::Settings;
use crate::targets::Targets;

/// A running node. Clones are handles on the same one.
#[derive(Clone)]
pub struct Engine {
    pub(crate) node: Arc<Node>,
    pub(crate) targets: Arc<Targets>,
    pub(crate) consumers: Arc<Mutex<Option<Consumers>>>,
    system: System,
    threads: Arc<Mutex<Option<Threads>>>,
}

struct Threads {
    keeper: JoinHandle<()>,
    runtimes: [Runtime; 2],
}

impl Engine {
    /// Opens the store, takes a share of the shards, and sets the actors loading them. It blocks, so call it outside
    /// any async runtime.
    pub fn start(settings: Settings) -> Result<Engine, Refusal> {
        let clock = Arc::new(NodeClock::new(settings.clock.clone()));
        let wall = settings.clock.clone();
        let store = Store::open(&settings.store, settings.store_schema.as_deref(), Arc::new(move || wall.wall()))?;
        let lease = Lease::join(&store, &settings.node_name, settings.lease)?;
        let node = Arc::new(Node {
            settings,
            store,
            clock,
            metrics: Default::default(),
            mailbox: Default::default(),
            filters: RwLock::new(Arc::new(Filters::none())),
            full_lanes: Arc::new(FullLanes::default()),
            tenure: Default::default(),
            on_hold: Default::default(),
            released_at: Default::default(),
            restored_at: Default::default(),
            inbox_is_full: Default::default(),
            armed: Default::default(),
            leaving: Default::default(),
            out_of_time: Default::default(),
            stopped: Default::default(),
            unfinished_runs: Default::default(),
        });
        let mut ledger = Ledger::new(&node.store, lease.number(), ledger_settings(&node))?;
        if let Some(at) = ledger.restored_at() {
            node.restored_at.get_or_init(|| at);
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // Sends that hop between cores cost more than they gain while the writer needs one too.
        let (sending, running) = (runtime("courier", cores.div_ceil(2))?, runtime("runner", cores)?);
        let targets = Arc::new(Targets::new(node.clone(), sending.handle().clone(), running.handle().clone())?);

        let mut keeper = Keeper { node: node.clone(), lease };
        let share = keeper.round()?;
        ledger.hold(&share);
        // Adopted before anything is saved, so that a save at start-up knows what was downtime.
        ledger.load_some()?;
        node.tenure.working_as.store(share.node, SeqCst);
        node.metrics.shards_held.set(share.keep.len() as i64);

        let courier = CourierHandle::start(node.clone(), targets.clone(), sending.handle());
        let system = start_actors(&node, ledger, share, courier)?;
        let threads = Threads { keeper: thread("lease", move || keeper.run())?, runtimes: [sending, running] };
        Ok(Engine { node, targets, consumers: Arc::default(), system, threads: Arc::new(Mutex::new(Some(threads))) })
    }

    /// Call after the first apply, so that no record is read before the schedules that want it exist.
    pub async fn start_consumers(&self) -> Result<(), Invalid> {
        let Some(kafka) =
            self.node.settings.kafka.clone().filter(|kafka| !kafka.topics.is_empty() || !kafka.plain_topics.is_empty())
        else {
            return Ok(());
        };
        let intake = Intake(self.node.clone());
        let (sender, started) = oneshot::channel();
        self.system.arbiter().spawn_fn(move || {
            let _ = sender.send(Consumers::start(kafka, intake));
        });
        let consumers = started.await.map_err(|_| Invalid::new("the node has stopped"))??;
        let surveyed = consumers.started();
        *self.consumers.lock() = Some(consumers);
        surveyed.await;
        Ok(())
    }

    /// Stops taking events, hands the shards over at once, and waits for the attempts that are out.
    /// Requests are still served meanwhile, so stop the API afterwards.
    pub async fn shut_down(&self) {
        let Some(Threads { keeper, runtimes }) = self.threads.lock().take() else { return };
        let (node, deadline) = (&self.node, Instant::now() + self.node.settings.drain);
        node.leaving.store(true, SeqCst);
        keeper.thread().unpark();
        let consumers = self.consumers.lock().take();
        if let Some(consumers) = consumers {
            let _ = tokio::time::timeout_at(deadline.into(), consumers.stop()).await;
        }
        let is_drained = || {
            node.metrics.shards_held.get() == 0 && node.unfinished_runs.load(SeqCst) == 0 && node.mailbox.is_drained()
        };
        if !wait_until(deadline, is_drained).await {
            tracing::warn!("some attempts are still out, and are cut off");
            node.out_of_time.send_replace(true);
            wait_until(Instant::now() + Duration::from_secs(1), is_drained).await;
        }
        node.stopped.store(true, SeqCst);
        keeper.thread().unpark();
        wait_until(Instant::now() + Duration::from_secs(1), || keeper.is_finished()).await;
        runtimes.into_iter().for_each(Runtime::shutdown_background);
        node.mailbox.close();
        self.system.stop();
    }
}

fn ledger_settings(node: &Node) -> LedgerSettings {
    let (settings, clock, full_lanes) = (&node.settings, node.clock.clone(), node.full_lanes.clone());
    let has_conductor = settings.conductor.is_some();
    LedgerSettings {
        node_clock: Arc::new(move || clock.now()),
        is_full: Arc::new(move |schedule| full_lanes.holds(schedule, has_conductor)),
        has_conductor,
        start_on_hold: settings.paused,
        most_queued: settings.most_pending.try_into().unwrap_or(u32::MAX),
        most_waiting: settings.most_waiting,
        duplicate_window: settings.duplicate_window,
        most_duplicate_keys: settings.most_duplicate_keys,
        samples_per_second: settings.samples_per_second,
        history: settings.history,
    }
}

/// The schedules' actors have a thread to themselves, so that a hundred thousand waking at once hold up nothing else.
fn start_actors(node: &Arc<Node>, ledger: Ledger, share: Share, courier: CourierHandle) -> Result<System, StoreError> {
    let node = node.clone();
    let (sender, started) = mpsc::channel();
    thread("actors", move || {
        let system = System::new();
        system.block_on(async {
            let registry_node = node.clone();
            let (registry_sender, registry) = oneshot::channel();
            Arbiter::new().spawn_fn(move || {
                let _ = registry_sender.send(supervise(Registry::new(registry_node)));
            });
            let registry = registry.await.expect("a new arbiter runs what it is given");
            let watcher = supervise(Watcher::new(node.clone(), registry.clone()));
            let dispatcher = Mutex::new(Some(Dispatcher::new(node.clone(), ledger, share, registry, courier)));
            node.mailbox.connect(SyncArbiter::start(1, move || {
                dispatcher.lock().take().expect("the dispatcher never stops itself")
            }));
            // An actor can be restarted only while something holds its address.
            actix::spawn(async move {
                std::future::pending::<()>().await;
                drop(watcher)
            });
            let _ = sender.send(System::current());
        });
        let _ = system.run();
    })?;
    started.recv().map_err(|_| StoreError::Unusable("the actors did not start".into()))
}

fn thread(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, StoreError> {
    std::thread::Builder::new().name(name.into()).spawn(run).map_err(no_thread)
}

fn runtime(name: &str, threads: usize) -> Result<Runtime, StoreError> {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name(name)
        .enable_all()
        .build()
        .map_err(no_thread)
}

fn no_thread(error: std::io::Error) -> StoreError {
    StoreError::Unusable(format!("a thread could not be started: {error}"))
}

async fn wait_until(deadline: Instant, condition: impl Fn() -> bool) -> bool {
    while !condition() && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    condition()
}
