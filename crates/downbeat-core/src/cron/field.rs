//! One field of an expression: its values, names, ranges and steps.

use crate::Invalid;

/// A set of numbers below 64.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Set(pub u64);

impl Set {
    pub fn range(first: u32, last: u32) -> Set {
        Set((2 << last) - (1 << first))
    }

    pub fn has(self, value: u32) -> bool {
        self.0 >> value & 1 == 1
    }

    pub fn len(self) -> u32 {
        self.0.count_ones()
    }

    /// The members that are `value` or more.
    pub fn from(self, value: u32) -> Set {
        Set(self.0 >> value << value)
    }

    pub fn count_below(self, value: u32) -> u32 {
        self.len() - self.from(value).len()
    }

    pub fn iter(mut self) -> impl Iterator<Item = u32> {
        std::iter::from_fn(move || {
            let lowest = (self.0 != 0).then(|| self.0.trailing_zeros())?;
            self.0 &= self.0 - 1;
            Some(lowest)
        })
    }
}

impl FromIterator<u32> for Set {
    fn from_iter<I: IntoIterator<Item = u32>>(values: I) -> Set {
        Set(values.into_iter().fold(0, |set, value| set | 1 << value))
    }
}

#[derive(PartialEq)]
pub(super) struct Field {
    pub name: &'static str,
    pub min: u32,
    pub max: u32,
    /// The names of the values from `min` on.
    pub names: &'static [&'static str],
}

pub(super) const SECOND: Field = Field { name: "second", min: 0, max: 59, names: &[] };
pub(super) const MINUTE: Field = Field { name: "minute", min: 0, max: 59, names: &[] };
pub(super) const HOUR: Field = Field { name: "hour", min: 0, max: 23, names: &[] };
pub(super) const DAY: Field = Field { name: "day of month", min: 1, max: 31, names: &[] };
#[rustfmt::skip]
pub(super) const MONTH: Field = Field { name: "month", min: 1, max: 12, names: &[
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
] };
const WEEKDAYS: [&str; 8] = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
/// Unix's week runs from Sunday, 0.
pub(super) const UNIX_WEEKDAY: Field = Field { name: "weekday", min: 0, max: 7, names: &WEEKDAYS };
/// Spring's week runs from Monday to Sunday, 7.
pub(super) const SPRING_WEEKDAY: Field = Field { name: "weekday", min: 1, max: 7, names: WEEKDAYS.split_at(1).1 };

impl Field {
    pub fn list(&self, text: &str) -> Result<Set, Invalid> {
        text.split(',').try_fold(Set::default(), |set, item| Ok(Set(set.0 | self.item(item)?.0)))
    }

    /// `*`, `a` or `a-b`, each with an optional `/step`.
    pub fn item(&self, text: &str) -> Result<Set, Invalid> {
        let (range, step) = match text.split_once('/') {
            Some((range, step)) => (range, Some(self.step(step)?)),
            None => (text, None),
        };
        let (first, last) = match range.split_once('-') {
            Some((first, last)) => self.range(first, last)?,
            None if range == "*" => (self.min, self.max),
            None => self.value(range).map(|first| (first, if step.is_some() { self.max } else { first }))?,
        };
        Ok((first..=last).step_by(step.unwrap_or(1)).collect())
    }

    pub fn value(&self, text: &str) -> Result<u32, Invalid> {
        let is_named = |name: &&str| name.eq_ignore_ascii_case(text) || name[..3].eq_ignore_ascii_case(text);
        let named = self.names.iter().position(is_named).map(|index| self.min + index as u32);
        let (name, min, max) = (self.name, if self.is_weekday() { 0 } else { self.min }, self.max);
        let names = self.names.get(1).map(|name| format!(", or a name such as {}", name[..3].to_uppercase()));
        let fix = || format!("use a number from {min} to {max}{}", names.unwrap_or_default());
        match named.or_else(|| number(text)) {
            Some(value) if (min..=max).contains(&value) => Ok(value),
            Some(value) => Err(Invalid::new(format!("{name} {value} is outside {min}-{max}")).fix(fix())),
            None if text.is_empty() => Err(Invalid::new(format!("the {name} field has an empty value"))
                .fix("remove the stray comma, dash or slash, and any space after it")),
            None if text == "?" => Err(Invalid::new(format!("? cannot stand there in the {name} field"))
                .fix("use *; a ? may only be the whole of a day field")),
            None => Err(Invalid::new(format!("{text:?} is not a valid {name}")).fix(fix())),
        }
    }

    fn range(&self, first_text: &str, last_text: &str) -> Result<(u32, u32), Invalid> {
        let (first, last) = match (self.value(first_text)?, self.value(last_text)?) {
            // Sunday opens or closes a range, whichever number it has. Spring reads 7-7 as the whole week.
            (7, last) if *self == SPRING_WEEKDAY || (*self == UNIX_WEEKDAY && last < 7) => (0, last),
            (first @ 1.., 0) if self.is_weekday() => (first, 7),
            range => range,
        };
        if first > last {
            let (name, min, max) = (self.name, self.min, self.max);
            return Err(Invalid::new(format!("the {name} range {first_text}-{last_text} runs backwards"))
                .fix(format!("write two ranges: {first}-{max},{min}-{last}")));
        }
        Ok((first, last))
    }

    fn step(&self, text: &str) -> Result<usize, Invalid> {
        number(text).filter(|step| *step > 0).map(|step| step as usize).ok_or_else(|| {
            Invalid::new(format!("{text:?} is not a valid step for the {}", self.name))
                .fix("use a number of 1 or more, as in */5")
        })
    }

    fn is_weekday(&self) -> bool {
        self.name == UNIX_WEEKDAY.name
    }
}

/// Digits alone, without a sign.
pub(super) fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}
