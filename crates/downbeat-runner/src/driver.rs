//! Runs the machine against a host: makes its calls, keeps its time, and decides when a checkpoint is due.
//!
//! What has happened outside is stored before anything more happens outside, and before the run sits idle. So a
//! call that is followed only by computing and the end needs no checkpoint of its own.

use std::collections::VecDeque;
use std::mem::take;
use std::time::{Duration, Instant};

use downbeat_core::Time;
use downbeat_core::expr::Datum;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use crate::call::Outgoing;
use crate::error::{Fallible, Standard};
use crate::machine::Machine;
use crate::machine::state::{self, Awaited, Counters, Frame, State};
use crate::secrets::Vault;
use crate::step::shown_error;
use crate::{Checkpoint, Ending, Host, Program, Start, limits};

/// A loop that only emits hands its events over once it holds this many bytes of them.
const HELD_EVENT_BYTES: usize = 256 << 10;
/// The host's clock may step, so a long sleep is taken in stretches.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Runs a workflow, or resumes it, until it ends or has nothing to do but wait. Dropping the future cancels it.
pub async fn run(program: &Program, start: Start, host: &impl Host) -> Ending {
    let (vault, input, State { counters, context, root }) = match prepare(program, &start, host) {
        Ok(prepared) => prepared,
        Err(error) => return Ending::Faulted { error: *error, steps: Vec::new(), emits: Vec::new() },
    };
    let mut machine = Machine {
        program,
        start: &start,
        vault: &vault,
        back_off: &|attempt, error, asked| host.back_off(attempt, error, asked),
        workflow_input: input,
        context,
        slice: (Instant::now(), counters.tasks),
        counters,
        now: start.started_at,
        horizon: Time::MIN,
        calls: VecDeque::new(),
        steps: Vec::new(),
        emits: Vec::new(),
        unsaved: false,
        has_checkpoint: start.state.is_some(),
        gave_way: false,
    };
    drive(&mut machine, root, host).await.unwrap_or_else(|error| Ending::Faulted {
        error: shown_error(&error, &vault),
        steps: machine.steps,
        emits: machine.emits,
    })
}

fn prepare(program: &Program, start: &Start, host: &impl Host) -> Fallible<(Vault, Datum, State)> {
    let mut state = match &start.state {
        Some(stored) => state::load(stored, &program.fingerprint)?,
        None => {
            let tag =
                if program.secrets.is_empty() { String::new() } else { uuid::Uuid::new_v4().simple().to_string() };
            State { counters: Counters { tag, ..Counters::default() }, context: Datum::Null, root: None }
        }
    };
    if let Some((root, held)) = state.root.as_mut().zip(start.held) {
        root.discount(held);
    }
    let vault = Vault::open(&program.secrets, &state.counters.tag, start.state.is_some(), host)?;
    let input =
        Datum::parse(&start.input).map_err(|error| Standard::Validation.error(format_args!("the input is {error}")))?;
    let input = vault.conceal(&input, &[]);
    Ok((vault, input, state))
}

fn checkpoint(machine: &mut Machine, root: Option<&Frame>) -> Fallible<Checkpoint> {
    let state = state::save(&machine.counters, &machine.context, root, &machine.program.fingerprint)?;
    machine.unsaved = false;
    machine.has_checkpoint = true;
    let reason = Awaited::by(root).retrying.map(|retrying| {
        format!("attempt {} failed: {}", retrying.attempts, shown_error(&retrying.error, machine.vault))
    });
    Ok(Checkpoint { state, steps: take(&mut machine.steps), emits: take(&mut machine.emits), reason })
}

async fn drive(machine: &mut Machine<'_>, mut root: Option<Frame>, host: &impl Host) -> Fallible<Ending> {
    let mut under_way = FuturesUnordered::new();
    let mut computing = Duration::ZERO;
    loop {
        machine.now = host.now();
        let began = Instant::now();
        if let Some(output) = machine.advance(&mut root)? {
            let output = machine.vault.publish(&output).to_json();
            return Ok(Ending::Completed { output, steps: take(&mut machine.steps), emits: take(&mut machine.emits) });
        }
        computing += began.elapsed();
        if computing > limits::COMPUTING {
            let limit = limits::COMPUTING.as_secs();
            return Err(
                Standard::Runtime.error(format_args!("the run went past the limit of {limit} seconds of computing"))
            );
        }

        let awaited = Awaited::by(root.as_ref());
        let due = awaited.earliest.filter(|earliest| *earliest <= machine.now);
        machine.horizon = due.unwrap_or(Time::MIN);
        let can_go_on = due.is_some() || machine.gave_way;
        if let (Some(until), false, false) = (awaited.earliest, awaited.reply, can_go_on) {
            return Ok(Ending::Waiting { until, checkpoint: checkpoint(machine, root.as_ref())? });
        }

        // A time-out that has come must cancel its calls before they are sent.
        let has_expired = awaited.deadline.is_some_and(|deadline| deadline <= machine.now);
        machine.calls.retain(Outgoing::is_wanted);
        let sending = if has_expired { 0 } else { machine.calls.len().min(limits::CALLS_AT_ONCE - under_way.len()) };
        let holds_much = || machine.emits.iter().map(String::len).sum::<usize>() >= HELD_EVENT_BYTES;
        if machine.unsaved && (sending > 0 || !can_go_on || holds_much()) {
            let checkpoint = checkpoint(machine, root.as_ref())?;
            if host.checkpoint(checkpoint).await.is_err() {
                return Ok(Ending::Interrupted);
            }
        }
        under_way.extend(machine.calls.drain(..sending).map(|call| call.deliver(machine.vault, host)));

        if can_go_on {
            tokio::task::yield_now().await;
        } else if let Some(earliest) = awaited.earliest {
            let _elapsed = tokio::time::timeout(earliest.since(host.now()).min(LONGEST_SLEEP), under_way.next()).await;
        } else {
            under_way.next().await;
        }
        // Replies that are in by now share the next checkpoint.
        while let Some(Some(())) = under_way.next().now_or_never() {}
    }
}
