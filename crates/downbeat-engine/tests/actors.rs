//! The actors, running, on a clock that can be stepped and made to panic.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use downbeat_core::Time;
use downbeat_core::run::RunState;
use downbeat_engine::clock::{Clock, SystemClock};
use downbeat_engine::{ApplyOptions, Engine, RunFilter, Settings};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

#[derive(Default)]
struct FaultyClock {
    ahead_seconds: AtomicU64,
    /// The next reading from a thread whose name starts so panics.
    panic_in: Mutex<Option<&'static str>>,
}

impl Clock for FaultyClock {
    fn wall(&self) -> Time {
        let thread = std::thread::current();
        if self.panic_in.lock().take_if(|prefix| thread.name().unwrap_or("unnamed").starts_with(*prefix)).is_some() {
            panic!("an injected fault");
        }
        SystemClock.wall() + Duration::from_secs(self.ahead_seconds.load(SeqCst))
    }

    fn monotonic(&self) -> Duration {
        SystemClock.monotonic()
    }
}

struct Rig {
    engine: Engine,
    clock: Arc<FaultyClock>,
    runtime: Runtime,
    _folder: tempfile::TempDir,
}

impl Rig {
    fn new(schedule: Value, block: Value) -> Rig {
        let (folder, clock) = (tempfile::tempdir().unwrap(), Arc::new(FaultyClock::default()));
        let settings =
            Settings { clock: clock.clone(), ..Settings::new(folder.path().join("store.db").to_str().unwrap()) };
        let rig =
            Rig { engine: Engine::start(settings).unwrap(), clock, runtime: Runtime::new().unwrap(), _folder: folder };
        let header = json!({ "dsl": "1.0.3", "namespace": "test", "name": "job", "version": "1.0.0", "metadata": { "downbeat": block } });
        let document =
            json!({ "document": header, "schedule": schedule, "do": [{ "work": { "set": { "done": true } } }] });
        let parsed = downbeat_core::definition::read(&document.to_string()).unwrap();
        rig.runtime.block_on(rig.engine.apply("test".into(), parsed, ApplyOptions::default())).unwrap();
        rig
    }

    /// The slots of the runs in a state, oldest first.
    fn slots(&self, state: RunState) -> Vec<Time> {
        let page = self.runtime.block_on(self.engine.runs(RunFilter::default(), None, 1000)).unwrap();
        let mut slots: Vec<_> = page
            .items
            .iter()
            .filter(|stored| stored.run.state == state)
            .map(|stored| stored.run.scheduled_at)
            .collect();
        slots.sort();
        slots
    }

    fn wait_for(&self, what: &str, condition: impl Fn() -> bool) {
        let began = Instant::now();
        while !condition() {
            assert!(began.elapsed() < Duration::from_secs(60), "waited a minute for {what}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.runtime.block_on(self.engine.shut_down());
    }
}

fn survives_a_panic_in(thread: &'static str) {
    let rig = Rig::new(json!({ "every": { "milliseconds": 100 } }), json!({ "catchup": "all" }));
    rig.wait_for("a first run", || !rig.slots(RunState::Succeeded).is_empty());
    *rig.clock.panic_in.lock() = Some(thread);
    rig.wait_for("a restart", || rig.engine.metrics().contains("downbeat_actor_restarts_total 1"));
    let restarted_at = rig.engine.now();
    rig.wait_for("every slot, on both sides of the panic", || {
        let slots = rig.slots(RunState::Succeeded);
        slots.last() > Some(&restarted_at) && slots.windows(2).all(|pair| pair[1].since(pair[0]).as_millis() == 100)
    });
}

#[test]
fn a_panicking_schedule_actor_comes_back_from_the_store() {
    survives_a_panic_in("actix-rt|system");
}

#[test]
fn a_panicking_dispatcher_comes_back_from_the_store() {
    survives_a_panic_in("unnamed");
}

#[test]
fn a_panicking_delivery_queue_comes_back_from_the_store() {
    survives_a_panic_in("delivery");
}

#[test]
fn a_panicking_watcher_comes_back() {
    survives_a_panic_in("actors");
}

#[test]
fn a_suspend_does_not_make_a_slot_late_and_a_long_one_is_downtime() {
    let rig = Rig::new(json!({ "every": "PT30M" }), json!({ "catchup": "none" }));
    rig.clock.ahead_seconds.store(30 * 60 - 2, SeqCst);
    rig.wait_for("the slot", || rig.slots(RunState::Succeeded).len() == 1);
    rig.clock.ahead_seconds.store(80 * 60, SeqCst);
    rig.wait_for("the missed slot", || rig.slots(RunState::Missed).len() == 1);
    assert_eq!(rig.slots(RunState::Succeeded).len(), 1);
}
