//! Which days of a month an expression's three date fields pick.

use chrono::{Datelike, NaiveDate};

use super::field::Set;

const SUNDAY: u32 = 0;
const SATURDAY: u32 = 6;

pub(super) struct Days {
    pub months: Set,
    pub of_month: DayField,
    /// Sunday is 0.
    pub of_week: DayField,
    /// Unix's rule: a day needs to match only one of the two fields.
    pub either: bool,
}

#[derive(Default)]
pub(super) struct DayField {
    pub plain: Set,
    pub rules: Vec<DayRule>,
}

#[derive(Clone, Copy)]
pub(super) enum DayRule {
    /// `L` and `L-n`.
    BeforeLast(u32),
    /// `nW`.
    WorkdayNearest(u32),
    /// `LW`.
    LastWorkday,
    /// `dL`.
    Last { weekday: u32 },
    /// `d#n`.
    Nth { weekday: u32, n: u32 },
}

impl Days {
    /// The matching days of the month that starts on `first`.
    pub fn in_month(&self, first: NaiveDate) -> Set {
        if !self.months.has(first.month()) {
            return Set::default();
        }
        let month =
            Month { length: first.num_days_in_month().into(), first_weekday: first.weekday().num_days_from_sunday() };
        let picked = |field: &DayField| field.rules.iter().filter_map(|rule| month.pick(*rule)).collect::<Set>().0;
        let by_date = self.of_month.plain.0 | picked(&self.of_month);
        let by_weekday = month.days_on(self.of_week.plain).0 | picked(&self.of_week);
        let days = if self.either { by_date | by_weekday } else { by_date & by_weekday };
        Set(days & Set::range(1, month.length).0)
    }

    pub fn ever_match(&self) -> bool {
        // Twenty-eight years hold every month at every length, starting on every weekday.
        let mut months =
            (2001..=2028).flat_map(|year| (1..=12).filter_map(move |month| NaiveDate::from_ymd_opt(year, month, 1)));
        months.any(|first| self.in_month(first).len() > 0)
    }
}

struct Month {
    length: u32,
    first_weekday: u32,
}

impl Month {
    fn first(&self, weekday: u32) -> u32 {
        1 + (weekday + 7 - self.first_weekday) % 7
    }

    /// May run past the end of the month.
    fn days_on(&self, weekdays: Set) -> Set {
        const FIVE_WEEKS: u64 = 1 | 1 << 7 | 1 << 14 | 1 << 21 | 1 << 28;
        Set(weekdays.iter().fold(0, |days, weekday| days | FIVE_WEEKS << self.first(weekday)))
    }

    fn pick(&self, rule: DayRule) -> Option<u32> {
        match rule {
            DayRule::BeforeLast(days) => self.length.checked_sub(days),
            DayRule::WorkdayNearest(day) => (day <= self.length).then(|| self.workday_nearest(day)),
            DayRule::LastWorkday => Some(self.workday_nearest(self.length)),
            DayRule::Last { weekday } => Some(self.length - (self.length - self.first(weekday)) % 7),
            DayRule::Nth { weekday, n } => Some(self.first(weekday) + 7 * (n - 1)),
        }
    }

    /// Never leaves the month.
    fn workday_nearest(&self, day: u32) -> u32 {
        match (self.first_weekday + day - 1) % 7 {
            SATURDAY if day == 1 => 3,
            SATURDAY => day - 1,
            SUNDAY if day == self.length => day - 2,
            SUNDAY => day + 1,
            _ => day,
        }
    }
}
