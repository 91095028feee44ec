//! Reads `on` into an [`EventTrigger`].

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::correlate::Correlation;
use super::filter::Filter;
use super::join::Plan;
use super::keys::NameSet;
use super::options::{Options, Read};
use super::with::With;
use super::{EventTrigger, MAX_RUN_EVENTS, Strategy, Until};
use crate::Invalid;
use crate::event::raw;
use crate::expr::Expr;
use crate::fields::{Fields, Report};

const MAX_JOINED_FILTERS: usize = 32;
const MAX_FILTERS: usize = 1000;
const STRATEGIES: [&str; 3] = ["one", "any", "all"];

impl EventTrigger {
    /// The fields of errors and warnings start with `on`, `read` or `events`.
    pub fn parse(
        on: &Value,
        read: Option<&Value>,
        options: Option<&Value>,
        warnings: &mut Vec<Invalid>,
    ) -> Result<EventTrigger, Invalid> {
        let fields = object(on, &["one", "any", "all", "until"]).map_err(|invalid| invalid.within("on"))?;
        let names = key_names(on)?;
        let mut reader = Reader { names: &names, warnings };
        let wanted = reader.strategy(fields, "on")?;
        let until = fields.get("until").map(|until| reader.until(until, fields.contains_key("any"))).transpose()?;
        let read = Read::parse(read).map_err(|invalid| invalid.within("read"))?;
        let options = Options::parse(options).map_err(|invalid| invalid.within("events"))?;
        let deciding_read = matches!(until, Some(Until::Condition(_))).then_some(read);
        let identity = json!([on, deciding_read, options.identity()]).to_string();
        let fingerprint = xxh3_64(raw::canonical(&identity).as_bytes());
        let until_throttle = Default::default();
        let mut trigger = EventTrigger { wanted, until, until_throttle, read, options, names, shared: 0, fingerprint };
        trigger.shared = trigger.strategies().fold(NameSet::MAX, |shared, strategy| shared & strategy.steady_keys());
        trigger.check_options()?;
        Ok(trigger)
    }

    /// How many events make one match.
    pub(super) fn width(&self) -> usize {
        if self.wanted.join.is_some() { self.wanted.filters.len() } else { 1 }
    }

    fn check_options(&self) -> Result<(), Invalid> {
        if self.until.is_some() && self.options.groups() {
            let invalid = Invalid::new("`until` already says when a run starts");
            return Err(invalid.fix("use either `until`, or debounce and batch").within("events"));
        }
        let most = MAX_RUN_EVENTS / self.width();
        if self.options.batch.is_some_and(|batch| batch.size.is_some_and(|size| size > most)) {
            let invalid = Invalid::new(format!("a run takes at most {MAX_RUN_EVENTS} events"));
            return Err(invalid.fix(format!("use {most} or less")).within("events.batch.size"));
        }
        Ok(())
    }
}

/// An object with none but the `known` keys.
pub(super) fn object<'a>(value: &'a Value, known: &[&str]) -> Result<&'a Map<String, Value>, Invalid> {
    let mut report = Report::default();
    let fields = Fields::closed(value, known, &mut report);
    Ok(report.finish(fields)?.0)
}

fn listed(filters: &Value) -> &[Value] {
    filters.as_array().map_or(std::slice::from_ref(filters), Vec::as_slice)
}

fn key_names(on: &Value) -> Result<Vec<String>, Invalid> {
    let filters = [on, &on["until"]].into_iter().flat_map(|part| STRATEGIES.iter().flat_map(|key| listed(&part[key])));
    let names: BTreeSet<&String> =
        filters.filter_map(|filter| filter["correlate"].as_object()).flat_map(Map::keys).collect();
    if names.len() > NameSet::BITS as usize {
        return Err(Invalid::new(format!("more than {} correlation keys", NameSet::BITS)).within("on"));
    }
    Ok(names.into_iter().cloned().collect())
}

struct Reader<'a> {
    names: &'a [String],
    warnings: &'a mut Vec<Invalid>,
}

impl Reader<'_> {
    fn strategy(&mut self, fields: &Map<String, Value>, place: &str) -> Result<Strategy, Invalid> {
        let given: Vec<_> = STRATEGIES.iter().filter_map(|&key| Some((key, fields.get(key)?))).collect();
        let [(key, value)] = given[..] else {
            return Err(Invalid::new("needs exactly one of `one`, `any` and `all`").within(place));
        };
        let place = format!("{place}.{key}");
        if key == "one" {
            return Ok(Strategy { filters: vec![self.filter(value, &place)?], join: None });
        }
        let most = if key == "all" { MAX_JOINED_FILTERS } else { MAX_FILTERS };
        let refuse = |cause: &str, fix: &str| Err(Invalid::new(cause).fix(fix).within(&place));
        let list = match value.as_array() {
            None => return refuse("expected a list of filters", "start each with `- with:`"),
            Some(list) if list.len() > most => return refuse("too many filters", &format!("use {most} or fewer")),
            Some(list) if list.is_empty() && place == "on.any" => {
                let label = "any event".to_owned();
                let everything = Filter { label, ..Filter::default() };
                return Ok(Strategy { filters: vec![everything], join: None });
            }
            Some(list) if list.is_empty() => return refuse("the list is empty", "add a filter"),
            Some(list) => list,
        };
        let filters = list.iter().enumerate().map(|(index, filter)| self.filter(filter, &format!("{place}[{index}]")));
        let filters = filters.collect::<Result<Vec<_>, _>>()?;
        let names: Vec<NameSet> = filters.iter().map(Filter::names).collect();
        let join = (key == "all" && filters.len() > 1).then(|| Plan::new(&names));
        if let Some(apart) = join.as_ref().and_then(|_| unconnected(&names)) {
            let warning = Invalid::new(format!(
                "no key connects filter {apart} with filter 0, so their events pair in order of arrival"
            ));
            self.warnings.push(warning.fix("give them a `correlate` key of the same name").within(&place));
        }
        Ok(Strategy { filters, join })
    }

    fn until(&mut self, until: &Value, follows_any: bool) -> Result<Until, Invalid> {
        let located = |invalid: Invalid| invalid.within("on.until");
        match until {
            _ if !follows_any => Err(located(Invalid::new("`until` goes only with `any`"))),
            Value::String(text) if text.trim() != "false" => {
                Expr::compile(text, &[]).map(Until::Condition).map_err(located)
            }
            Value::Object(_) => {
                self.strategy(object(until, &STRATEGIES).map_err(located)?, "on.until").map(Until::Events)
            }
            _ => Err(located(
                Invalid::new("expected a condition that can become true, or events to wait for")
                    .fix("leave `until` out to start a run for each event"),
            )),
        }
    }

    fn filter(&mut self, value: &Value, place: &str) -> Result<Filter, Invalid> {
        let fields = object(value, &["with", "correlate"]).map_err(|invalid| invalid.within(place))?;
        let with_place = format!("{place}.with");
        let with = fields.get("with").and_then(Value::as_object).filter(|with| !with.is_empty()).ok_or_else(|| {
            Invalid::new("a filter needs at least one attribute")
                .fix("name a `type`, or write `any: []` for every event")
                .within(&with_place)
        })?;
        let mut reader = With { conditions: Vec::new(), warnings: self.warnings };
        reader.read(with, &with_place)?;
        let conditions = reader.conditions;
        let kind = with.get("type").and_then(Value::as_str).unwrap_or_default();
        Ok(Filter {
            label: label(with),
            conditions,
            keys: self.keys(fields.get("correlate"), &format!("{place}.correlate"))?,
            hears_own_events: kind.strip_prefix('^').unwrap_or(kind).starts_with("downbeat"),
            throttle: Default::default(),
        })
    }

    fn keys(&self, correlate: Option<&Value>, place: &str) -> Result<Vec<Correlation>, Invalid> {
        let Some(correlate) = correlate.filter(|value| !value.is_null()) else { return Ok(Vec::new()) };
        let entries = correlate.as_object().ok_or_else(|| {
            Invalid::new("expected a mapping of key names")
                .fix("write it as `order: { from: .data.order }`")
                .within(place)
        })?;
        let given = self.names.iter().enumerate().filter_map(|(index, name)| Some((index, name, entries.get(name)?)));
        given
            .map(|(index, name, value)| {
                let place = format!("{place}.{name}");
                Correlation::parse(value, index, place.clone()).map_err(|invalid| invalid.within(place))
            })
            .collect()
    }
}

/// A filter that no chain of keys joins to the first. With no keys at all, pairing by arrival is plainly what is meant.
fn unconnected(names: &[NameSet]) -> Option<usize> {
    let mut reached = names[0];
    for _ in names {
        reached = names.iter().fold(reached, |reached, set| if set & reached == 0 { reached } else { reached | set });
    }
    (1..names.len()).find(|&index| names[index] & reached == 0).filter(|_| names.iter().any(|&set| set != 0))
}

fn label(with: &Map<String, Value>) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let rest = with.iter().filter(|(name, _)| *name != "type").map(|(name, value)| format!("{name} {}", text(value)));
    let rest = rest.collect::<Vec<_>>().join(", ");
    let kind = with.get("type").map_or_else(|| "any event".to_owned(), text);
    if rest.is_empty() { kind } else { format!("{kind} ({rest})") }
}
