//! The `downbeat` block, which says what neither dialect can.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::triggers::{self, Triggers};
use super::{Dialect, target};
use crate::Invalid;
use crate::cron::{Dst, Gap, Repeat};
use crate::expr::Expr;
use crate::fields::{self, Fields, Report, choice};
use crate::period::duration;
use crate::schedule::{Catchup, Overlap, Policies, Retry};
use crate::target::Target;
use crate::zone::Zone;

#[rustfmt::skip]
pub(super) const KEYS: [&str; 15] = [
    "target", "schedule", "zone", "dst", "catchup", "grace", "overlap", "jitter", "exclude", "retry", "timeout",
    "pauseAfterFailures", "input", "correlationId", "events",
];
const CATCHUPS: [(&str, Catchup); 3] = [("none", Catchup::None), ("latest", Catchup::Latest), ("all", Catchup::All)];
const OVERLAPS: [(&str, Overlap); 5] = [
    ("allow", Overlap::Allow),
    ("skip", Overlap::Skip),
    ("bufferOne", Overlap::BufferOne),
    ("bufferAll", Overlap::BufferAll),
    ("replace", Overlap::Replace),
];

const GRACE: Duration = Duration::from_secs(60);
const RETRY_FOR: Duration = Duration::from_hours(24);
const CALLBACK_TIMEOUT: Duration = Duration::from_hours(24);

/// What the rest of the definition contributes to the defaults.
pub(super) struct Surroundings {
    pub dialect: Dialect,
    pub zone: Zone,
    pub catchup: Catchup,
}

impl Surroundings {
    pub fn of_document() -> Surroundings {
        Surroundings { dialect: Dialect::Document, zone: Zone::utc(), catchup: Catchup::Latest }
    }
}

pub(super) struct Block<'a> {
    fields: Fields<'a>,
    pub zone: Zone,
    pub target: Option<Target>,
    pub policies: Arc<Policies>,
}

impl<'a> Block<'a> {
    /// Reads the block that `parent` holds, or gives the defaults.
    pub fn read(parent: Fields<'a>, around: Surroundings, report: &mut Report) -> Block<'a> {
        report.within("downbeat", |report| {
            let fields = parent.get("downbeat").and_then(|block| Fields::closed(block, &KEYS, report));
            let fields = fields.unwrap_or(Fields::none());
            let zone = fields.optional("zone", report, |zone| match around.dialect {
                Dialect::Document => Zone::parse(fields::text(zone)?),
                Dialect::Conductor => Err(Invalid::new("a Conductor schedule has its own zone").fix("use zoneId")),
            });
            let around = Surroundings { zone: zone.unwrap_or(around.zone), ..around };
            let target = fields.nested("target", report, target::read);
            let policies = policies(fields, &around, target.as_ref(), report);
            Block { fields, zone: around.zone, target, policies: shared(policies) }
        })
    }

    /// Whether a document's block could hold this member.
    pub fn takes(key: &str, value: &Value) -> bool {
        let parent = Map::from_iter([("downbeat".into(), json!({ key: value }))]);
        let mut report = Report::default();
        Block::read(Fields(&parent), Surroundings::of_document(), &mut report);
        report.errors.is_empty()
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.has(key)
    }

    /// The block's triggers if it has any, otherwise the definition's `own`. `path` is where the block stands.
    pub fn triggers(
        &self,
        path: &str,
        has_own: bool,
        report: &mut Report,
        own: impl FnOnce(&mut Report) -> Triggers,
    ) -> Triggers {
        let first_messages = (report.errors.len(), report.warnings.len());
        let triggers = match self.fields.get("schedule") {
            Some(value) => report.within(format_args!("{path}.schedule"), |report| {
                if has_own {
                    let warning = Invalid::new("this takes the place of the definition's own trigger");
                    report.warnings.push(warning.fix("remove that one, unless something else reads it"));
                }
                self.schedule(value, triggers::BLOCK_KEYS, report).unwrap_or_default()
            }),
            None => own(report),
        };
        // The event options are read with `on`, wherever that stands, but are written in the block.
        for message in report.errors[first_messages.0..].iter_mut().chain(&mut report.warnings[first_messages.1..]) {
            let in_schedule = message.field.strip_prefix(path).unwrap_or(&message.field).trim_start_matches('.');
            let option = in_schedule.strip_prefix("schedule.events");
            if let Some(option) = option.filter(|_| self.has("events")) {
                message.field = format!("{path}.events{option}");
            }
        }
        triggers
    }

    /// Reads a `schedule` mapping with this block's zone and event options.
    pub fn schedule(&self, value: &Value, keys: &[&str], report: &mut Report) -> Option<Triggers> {
        triggers::read(value, keys, &self.zone, self.fields.get("events"), report)
    }
}

fn defaults(dialect: Dialect, catchup: Catchup) -> Policies {
    Policies {
        dst: Dst { gap: if dialect == Dialect::Conductor { Gap::Skip } else { Gap::Run }, repeat: Repeat::Once },
        zone: Zone::utc(),
        catchup,
        one_off_runs_late: true,
        grace: GRACE,
        overlap: Overlap::Allow,
        jitter: None,
        exclude: Vec::new(),
        retry: Retry { attempts: None, max_age: RETRY_FOR, is_explicit: false },
        timeout: None,
        pause_after_failures: None,
        input: None,
        correlation_id: None,
    }
}

/// Most schedules change no policy, and all those hold the same copy.
fn shared(policies: Policies) -> Arc<Policies> {
    static COMMON: LazyLock<Vec<Arc<Policies>>> = LazyLock::new(|| {
        let of_dialect = |dialect| CATCHUPS.map(|(_, catchup)| Arc::new(defaults(dialect, catchup)));
        [Dialect::Conductor, Dialect::Document].into_iter().flat_map(of_dialect).collect()
    });
    COMMON.iter().find(|common| ***common == policies).cloned().unwrap_or_else(|| Arc::new(policies))
}

fn policies(fields: Fields, around: &Surroundings, target: Option<&Target>, report: &mut Report) -> Policies {
    let default = defaults(around.dialect, around.catchup);
    let dst = fields.nested("dst", report, |value, report| dst(value, default.dst, report));
    let catchup = fields.optional("catchup", report, |word| choice("catch-up rule", fields::text(word)?, &CATCHUPS));
    let overlap = fields.optional("overlap", report, |word| choice("overlap rule", fields::text(word)?, &OVERLAPS));
    let exclude = fields.nested("exclude", report, |names, report| {
        report.items(names, |name, report| report.keep(fields::name(name).map(str::to_owned)))
    });
    let callback_timeout = target.is_some_and(Target::ends_by_callback).then_some(CALLBACK_TIMEOUT);
    Policies {
        dst: dst.unwrap_or(default.dst),
        // Leaving it alone where nothing reads it lets schedules of every zone share their policies.
        zone: if reads_zone(fields) { around.zone.clone() } else { default.zone },
        catchup: catchup.unwrap_or(default.catchup),
        one_off_runs_late: catchup != Some(Catchup::None),
        grace: fields.optional("grace", report, duration).unwrap_or(default.grace),
        overlap: overlap.unwrap_or(default.overlap),
        jitter: fields.optional("jitter", report, duration),
        exclude: exclude.unwrap_or_default(),
        retry: fields.nested("retry", report, retry).unwrap_or(default.retry),
        timeout: fields.optional("timeout", report, duration).or(callback_timeout),
        pause_after_failures: fields.optional("pauseAfterFailures", report, count),
        input: fields.optional("input", report, expression),
        correlation_id: fields.optional("correlationId", report, expression),
    }
}

/// Whether anything in the block needs the zone, apart from a cron: a calendar, or an expression over the run.
pub(super) fn reads_zone(block: Fields) -> bool {
    ["exclude", "input", "correlationId"].into_iter().any(|key| block.has(key))
        || block.get("target").is_some_and(|target| !target["kafka"]["key"].is_null())
}

fn dst(value: &Value, default: Dst, report: &mut Report) -> Option<Dst> {
    let fields = Fields::closed(value, &["gap", "repeat"], report)?;
    Some(Dst {
        gap: fields.optional("gap", report, |word| fields::text(word)?.parse()).unwrap_or(default.gap),
        repeat: fields.optional("repeat", report, |word| fields::text(word)?.parse()).unwrap_or(default.repeat),
    })
}

fn retry(value: &Value, report: &mut Report) -> Option<Retry> {
    let fields = Fields::closed(value, &["attempts", "maxAge"], report)?;
    let attempts = fields.optional("attempts", report, count);
    let max_age = fields.optional("maxAge", report, duration).unwrap_or(RETRY_FOR);
    Some(Retry { attempts, max_age, is_explicit: true })
}

fn count(value: &Value) -> Result<u32, Invalid> {
    fields::integer(value, 1..=1_000_000_000)
}

/// A jq expression over the run.
pub(super) fn expression(value: &Value) -> Result<Expr, Invalid> {
    const FIX: &str = "write jq, such as '${ {day: .slot} }', or '${ \"text\" }' for a constant";
    let text = value.as_str().ok_or_else(|| fields::expected("an expression", value).fix(FIX))?;
    Expr::compile(text, &[]).map_err(|error| if Expr::is_wrapped(text) { error } else { error.fix(FIX) })
}
