//! Where a topic or pattern begins when it is first listed. `latest` means that moment, however late the brokers answer.

use std::sync::atomic::Ordering;
use std::time::Duration;

use downbeat_core::Time;
use rdkafka::Offset;

use super::settings::{StartFrom, Subscription};
use super::survey::Offsets;
use super::{Failure, Partition, Shared};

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
        let mut stored = self.stored()?;
        let waiting: Vec<_> = self.subscriptions.iter().filter(|entry| !has_begun(entry, &stored)).collect();
        let unlisted = waiting.iter().map(|entry| (entry.text.clone(), LISTED)).filter(|key| !stored.contains_key(key));
        self.store(Vec::new(), &unlisted.map(|key| (key, self.started_at.millis())).collect())?;
        let mut first = Offsets::new();
        for entry in waiting {
            let Some(mut partitions) = self.partitions(entry)? else { continue };
            let is_followed =
                |topic: &str| self.subscriptions.iter().any(|other| other.covers(topic) && has_begun(other, &stored));
            let ids = self.identify(&partitions)?;
            partitions.retain(|partition| !stored.contains_key(&ids.key(partition)) && !is_followed(&partition.0));
            let listed_earlier = stored.get(&(entry.text.clone(), LISTED)).copied().map(Time::from_millis);
            first.extend(ids.keyed(&self.first_offsets(partitions, listed_earlier)?));
            first.insert((entry.text.clone(), BEGUN), 0);
        }
        self.store(Vec::new(), &first)?;
        stored.extend(first);
        Ok(stored)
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
        let misdated = first_from(self.intake.0.clock.wall() + CLOCK_SLACK)?;
        for (partition, offset) in &mut offsets {
            let found = since_listed.get(partition).filter(|&found| misdated.get(partition) != Some(found));
            *offset = found.map_or(*offset, |&found| found.min(*offset));
        }
        Ok(offsets)
    }
}

pub(super) fn has_begun(entry: &Subscription, stored: &Offsets) -> bool {
    stored.contains_key(&(entry.text.clone(), BEGUN))
}
