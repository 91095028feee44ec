//! A cron's times of day, as the `cron` crate finds them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use chrono::DateTime;

use crate::Invalid;

pub(super) const DAY: i64 = 86_400;
const ANY_MIDNIGHT: i64 = 10 * DAY;
const ANSWERS_KEPT: usize = 5;

pub(super) struct Clock {
    daily: cron::Schedule,
    /// Schedules that fall due together ask the same few questions. Each is kept in the upper half, with its answer.
    answers: [AtomicU64; ANSWERS_KEPT],
}

impl Clock {
    pub fn parse(daily: &str) -> Result<Clock, Invalid> {
        let daily = daily.parse().map_err(|error: cron::error::Error| Invalid::new(error.to_string()))?;
        Ok(Clock { daily, answers: [const { AtomicU64::new(u64::MAX) }; ANSWERS_KEPT] })
    }

    /// The first matching second of a day that is not before `from`.
    pub fn first_from(&self, from: i64) -> Option<i64> {
        let (question, place) = (from.cast_unsigned(), &self.answers[from as usize % ANSWERS_KEPT]);
        let mut known = place.load(Relaxed);
        if known >> 32 != question {
            let found = self.daily.after(&DateTime::from_timestamp(ANY_MIDNIGHT + from - 1, 0)?).next()?;
            known = question << 32 | (found.timestamp() - ANY_MIDNIGHT).cast_unsigned();
            place.store(known, Relaxed);
        }
        Some(i64::from(known as u32)).filter(|second| *second < DAY)
    }
}
