//! Events that are posted to the API.

use downbeat_core::event::Event;
use downbeat_scheduler::{Batch, MOST_WEIGHT};
use downbeat_store::Refusal;

use super::Intake;
use crate::mailbox::answer;

/// A request that weighs more is submitted in parts, which bounds its memory and lets other events in between.
const MOST_AT_ONCE: usize = 4 * MOST_WEIGHT;

/// Returns once the events are durable. If it fails, some may be, and sending all again is safe.
pub async fn publish(intake: &Intake, events: Vec<Event>) -> Result<(), Refusal> {
    let mut events = events.into_iter().peekable();
    while events.peek().is_some() {
        let (mut batch, mut weight) = (Batch::default(), 0);
        while weight < MOST_AT_ONCE
            && let Some(event) = events.next()
        {
            let prepared = intake.prepare(event);
            if let Some(full) = intake.blocked_at(&prepared) {
                return Err(Refusal::Full(full.to_owned()));
            }
            weight += prepared.weight();
            batch.events.push(prepared);
        }
        answer(intake.submit(batch)).await?;
    }
    Ok(())
}
