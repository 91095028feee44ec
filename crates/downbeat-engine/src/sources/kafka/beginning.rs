//! Where a topic or pattern begins when it is first listed. `latest` means that moment, however late the brokers answer.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use downbeat_core::Time;
use rdkafka::Offset;

use super::offsets::{OffsetAndEpoch, Offsets, positions};
use super::{Failure, Partition, Shared, topic_ids};
use crate::kafka::settings::{StartFrom, Subscription};
use downbeat_scheduler::Batch;

/// A stored position under this partition number says that the subscription of that text has begun. From then on a
/// partition without a position must be new, and is read from its start, also if it appeared while no node ran.
const BEGUN: i32 = -1;
/// The position under this number is the time at which the subscription was first listed.
const LISTED: i32 = -2;
/// A record stamped further ahead than this says nothing of when it was written.
const CLOCK_SLACK: Duration = Duration::from_secs(60);

impl Shared {
    /// Stores the first positions of the subscriptions that have not begun. Returns all stored positions.
    pub(super) fn begin(&self) -> Result<Offsets, Failure> {
        let _one_at_a_time = self.beginning.lock();
        let stored = self.stored()?;
        let waiting: Vec<_> = self.subscriptions.iter().filter(|entry| !has_begun(entry, &stored)).collect();
        let unlisted = waiting.iter().map(|entry| (entry.text.clone(), LISTED)).filter(|key| !stored.contains_key(key));
        let listed_at = OffsetAndEpoch { offset: self.started_at.millis(), epoch: None };
        self.store_first(unlisted.map(|key| (key, listed_at)).collect())?;
        // A topic that was read under another entry goes on, also in partitions that are new.
        let read_before: BTreeSet<&str> =
            stored.keys().filter(|(_, number)| *number >= 0).map(|(name, _)| topic_ids::topic_of(name)).collect();
        let mut first = Offsets::new();
        for entry in waiting {
            let Some(mut partitions) = self.partitions(entry)? else { continue };
            let is_followed =
                |topic: &str| self.subscriptions.iter().any(|other| other.covers(topic) && has_begun(other, &stored));
            let ids = self.identify(&partitions)?;
            partitions.retain(|(topic, _)| !read_before.contains(&**topic) && !is_followed(topic));
            let listed_earlier = stored.get(&(entry.text.clone(), LISTED)).map(|at| Time::from_millis(at.offset));
            first.extend(ids.keyed(&self.first_offsets(partitions, listed_earlier)?));
            first.insert((entry.text.clone(), BEGUN), OffsetAndEpoch::default());
        }
        self.store_first(first)?;
        self.stored()
    }

    pub(super) fn store_first(&self, offsets: Offsets) -> Result<(), Failure> {
        self.store(Batch { first_positions: positions(offsets), ..Batch::default() })
    }

    /// The ends are exact, but only while no node has yet said that it is reading. After that, timestamps must do.
    fn first_offsets(&self, partitions: Vec<Partition>, listed_earlier: Option<Time>) -> Result<Offsets, Failure> {
        if self.settings.from == StartFrom::Earliest {
            return self.offsets(partitions, Offset::Beginning);
        }
        let mut offsets = self.offsets(partitions.clone(), Offset::End)?;
        if listed_earlier.is_none() && self.is_awaited.load(Ordering::SeqCst) {
            return Ok(offsets);
        }
        let first_from = |time: Time| self.offsets(partitions.clone(), Offset::Offset(time.millis()));
        let since_listed = first_from(listed_earlier.unwrap_or(self.started_at))?;
        let misdated = first_from(self.intake.wall_time() + CLOCK_SLACK)?;
        for (partition, end) in &mut offsets {
            let found = since_listed.get(partition).filter(|&found| misdated.get(partition) != Some(found));
            end.offset = found.map_or(end.offset, |found| found.offset.min(end.offset));
        }
        Ok(offsets)
    }
}

pub(super) fn has_begun(entry: &Subscription, stored: &Offsets) -> bool {
    stored.contains_key(&(entry.text.clone(), BEGUN))
}
