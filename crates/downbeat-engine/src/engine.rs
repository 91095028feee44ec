//! Start-up and shutdown, in order.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use actix::{Actor, Arbiter, Handler, Recipient, SyncArbiter, SyncContext, System};
use downbeat_core::Invalid;
use downbeat_scheduler::{Correlator, Scheduler};
use downbeat_store::{Lease, Refusal, Share, Store, StoreError};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::actors::{CorrelatorActor, Dispatcher, Heartbeat, LeaseRenewer, Registry, supervise};
use crate::delivery::DeliveryHandle;
use crate::mailbox::{Wake, tell};
use crate::node::Node;
use crate::settings::Settings;
use crate::sources::{self, Intake, Source};
use crate::targets::Targets;

/// A running node. Clones are handles on the same one.
#[derive(Clone)]
pub struct Engine {
    pub(crate) node: Arc<Node>,
    pub(crate) targets: Arc<Targets>,
    pub(crate) sources: Arc<OnceLock<Vec<Box<dyn Source>>>>,
    system: System,
    threads: Arc<Mutex<Option<Threads>>>,
}

struct Threads {
    lease: JoinHandle<()>,
    runtimes: [Runtime; 2],
}

impl Engine {
    /// Opens the store, takes a share of the shards, and sets the actors loading them. It blocks, so call it outside
    /// any async runtime.
    pub fn start(settings: Settings) -> Result<Engine, Refusal> {
        let clock = settings.clock.clone();
        let store = Store::open(&settings.store, settings.store_schema.as_deref(), Arc::new(move || clock.wall()))?;
        let lease = Lease::join(&store, &settings.node_name, settings.lease)?;
        let node = Arc::new(Node::new(settings, store));
        let scheduler =
            Scheduler::new(&node.store, lease.number(), node.scheduler_settings(), node.subscriptions.clone())?;
        let correlator =
            Correlator::new(&node.store, lease.number(), node.scheduler_settings(), node.subscriptions.clone())?;
        if let Some(at) = scheduler.restored_at() {
            node.restored_at.get_or_init(|| at);
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // Sends that hop between cores cost more than they gain while the writer needs one too.
        let (sending, running) = (runtime("delivery", cores.div_ceil(2))?, runtime("runner", cores)?);
        let targets = Arc::new(Targets::new(node.clone(), sending.handle().clone(), running.handle().clone())?);

        let mut renewer = LeaseRenewer { node: node.clone(), lease };
        let share = renewer.renew()?;
        let delivery = DeliveryHandle::start(node.clone(), targets.clone(), sending.handle());
        let system = start_actors(&node, scheduler, correlator, share, delivery)?;
        let threads = Threads { lease: thread("lease", move || renewer.run())?, runtimes: [sending, running] };
        Ok(Engine { node, targets, sources: Arc::default(), system, threads: Arc::new(Mutex::new(Some(threads))) })
    }

    /// Call after the first apply, so that no record is read before the schedules that want it exist.
    pub async fn start_sources(&self) -> Result<(), Invalid> {
        let (node, (sender, started)) = (self.node.clone(), oneshot::channel());
        self.system
            .arbiter()
            .spawn_fn(move || tell(sender, sources::start_all(&node.settings, &Intake::new(node.clone()))));
        let sources = started.await.map_err(|_| Invalid::new("the node has stopped"))??;
        join_all(self.sources.get_or_init(|| sources).iter().map(|source| source.started())).await;
        Ok(())
    }

    /// Stops taking events, hands the shards over at once, and waits for the attempts that are out.
    /// Requests are still served meanwhile, so stop the API afterwards.
    pub async fn shut_down(&self) {
        let Some(Threads { lease, runtimes }) = self.threads.lock().take() else { return };
        let (node, deadline) = (&self.node, Instant::now() + self.node.settings.drain);
        node.leaving.store(true, SeqCst);
        lease.thread().unpark();
        let stopping = self.sources.get().into_iter().flatten().map(|source| source.stop());
        let _ = tokio::time::timeout_at(deadline.into(), join_all(stopping)).await;
        let is_drained = || {
            node.shards_owned.load(SeqCst) == 0
                && node.unfinished_runs.load(SeqCst) == 0
                && node.dispatcher.is_drained()
        };
        if !wait_until(deadline, is_drained).await {
            tracing::warn!("some attempts are still out, and are cut off");
            node.out_of_time.send_replace(true);
            wait_until(Instant::now() + Duration::from_secs(1), is_drained).await;
        }
        node.stopped.store(true, SeqCst);
        lease.thread().unpark();
        wait_until(Instant::now() + Duration::from_secs(1), || lease.is_finished()).await;
        runtimes.into_iter().for_each(Runtime::shutdown_background);
        node.dispatcher.close();
        node.correlator.close();
        self.system.stop();
    }
}

/// The schedules' actors have a thread to themselves, so that a hundred thousand waking at once hold up nothing else.
fn start_actors(
    node: &Arc<Node>,
    scheduler: Scheduler,
    correlator: Correlator,
    share: Share,
    delivery: DeliveryHandle,
) -> Result<System, StoreError> {
    let (node, (sender, started)) = (node.clone(), mpsc::channel());
    thread("actors", move || {
        let system = System::new();
        let registry = system.block_on(async {
            let (node, (sender, registry)) = (node.clone(), oneshot::channel());
            Arbiter::new().spawn_fn(move || tell(sender, supervise(Registry::new(node))));
            registry.await.expect("a new arbiter runs what it is given")
        });
        // This blocks on the store, which cannot be done inside the system's runtime.
        let dispatcher = match Dispatcher::new(node.clone(), scheduler, share, (registry.clone(), delivery)) {
            Ok(dispatcher) => dispatcher,
            Err(error) => return drop(sender.send(Err(error))),
        };
        system.block_on(async {
            node.dispatcher.connect(on_own_thread(dispatcher));
            node.correlator.connect(on_own_thread(CorrelatorActor::new(node.clone(), correlator)));
            let heartbeat = supervise(Heartbeat::new(node.clone(), registry));
            // An actor can be restarted only while something holds its address.
            actix::spawn(async move {
                std::future::pending::<()>().await;
                drop(heartbeat)
            });
            let _ = sender.send(Ok(System::current()));
        });
        let _ = system.run();
    })?;
    started.recv().map_err(|_| StoreError::Unusable("the actors did not start".into()))?
}

/// For an actor that blocks, and that recovers from its own panics.
fn on_own_thread<A: Actor<Context = SyncContext<A>> + Handler<Wake> + Send>(actor: A) -> Recipient<Wake> {
    let actor = Mutex::new(Some(actor));
    SyncArbiter::start(1, move || actor.lock().take().expect("it never stops itself")).recipient()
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
