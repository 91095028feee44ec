//! Keys that nothing reads, in the mappings that both dialects leave open. The schema says which keys each one has.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::block::Block;
use super::conductor::MAX_CRONS;
use super::document::BLOCK_PATH;
use super::{Dialect, SCHEMA};
use crate::Invalid;
use crate::expr::Expr;
use crate::fields::{Fields, MAX_MESSAGES, quoted};

const BLOCK: &str = "downbeat";
const METADATA: &str = "document.metadata";
/// Of the unknown keys of one mapping. Each is compared with every known key.
const MOST_EXAMINED: usize = 256;

/// Other schedulers' words, each with the keys that mean the same here. The first that a dialect has is suggested.
const SYNONYMS: [(&[&str], &[&str]); 9] = [
    (&["zone", "zoneId", "timezone", "timezoneId", "timezoneName", "cronTimezone", "tz"], &["zoneId", "zone"]),
    (&["cron", "crons", "crontab", "expression"], &["cronExpression", "cron"]),
    (&["isPaused", "suspend", "suspended", "enabled", "disabled", "active"], &["paused"]),
    (&["start", "startAt", "startDate", "startTime", "scheduleStart"], &["scheduleStartTime"]),
    (&["end", "endAt", "endDate", "endTime", "scheduleEnd"], &["scheduleEndTime"]),
    (
        &["runCatchup", "runCatchupInstances", "runCatchupScheduleInstances"],
        &["runCatchupScheduleInstances", "catchup"],
    ),
    (&["workflowInput", "inputParameters"], &["input"]),
    (&["workflowVersion"], &["version"]),
    (&["retries"], &["retry"]),
];
/// These only describe, so nothing runs differently when one stands elsewhere.
const LABELS: [&str; 6] = ["name", "description", "title", "summary", "tags", "createdBy"];
/// Free-form metadata has no other use for these, whatever their values.
const SCHEDULER_WORDS: [&str; 5] = ["catchup", "overlap", "jitter", "pauseAfterFailures", "whilePaused"];

static ROOT: LazyLock<Value> = LazyLock::new(|| serde_json::from_str(SCHEMA).expect("the schema is JSON"));
static CONDUCTOR: LazyLock<Vec<Known>> = LazyLock::new(|| known_keys("conductorSchedule", BLOCK));
static DOCUMENT: LazyLock<Vec<Known>> = LazyLock::new(|| known_keys("document", BLOCK_PATH));

/// A key that a dialect has.
struct Known {
    /// The path of its mapping, without indexes.
    parent: String,
    key: &'static str,
    /// A server writes it, and nothing reads it.
    is_read_only: bool,
}

#[derive(Default)]
pub(super) struct Ignored {
    /// Each is plainly meant as a setting: misspelt, misplaced, or another scheduler's word.
    pub mistakes: Vec<Invalid>,
    pub others: Vec<Invalid>,
}

pub(super) fn ignored(dialect: Dialect, definition: &Value) -> Ignored {
    let mut found = Ignored::default();
    let mut check = |parent: &str, path: &str, mapping: &Value| {
        let Some(mapping) = mapping.as_object().map(|members| Mapping { dialect, parent, members }) else { return };
        for (key, value) in mapping.ignored() {
            let message = |fix| {
                let message = no_effect(key, fix);
                if path.is_empty() { message } else { message.within(path) }
            };
            if found.mistakes.len() == MAX_MESSAGES {
                break;
            } else if let Some(fix) = mapping.correction(key, value) {
                found.mistakes.push(message(fix));
            } else if parent != METADATA && found.others.len() < MAX_MESSAGES {
                found.others.push(message("remove it, or start it with x- to keep it".into()));
            }
        }
    };
    check("", "", definition);
    if dialect == Dialect::Document {
        check("document", "document", &definition["document"]);
        check(METADATA, METADATA, &definition["document"]["metadata"]);
        find_blocks_in_tasks("do", &definition["do"], &mut found.mistakes);
        for (name, task) in definition["use"]["functions"].as_object().into_iter().flatten() {
            find_blocks_in_task(&format!("use.functions.{name}"), task, &mut found.mistakes);
        }
    } else {
        check("startWorkflowRequest", "startWorkflowRequest", &definition["startWorkflowRequest"]);
        for (index, entry) in definition["cronSchedules"].as_array().into_iter().flatten().take(MAX_CRONS).enumerate() {
            check("cronSchedules", &format!("cronSchedules[{index}]"), entry);
        }
    }
    found
}

fn find_blocks_in_tasks(path: &str, tasks: &Value, mistakes: &mut Vec<Invalid>) {
    for (index, item) in tasks.as_array().into_iter().flatten().enumerate() {
        for (name, task) in item.as_object().into_iter().flatten() {
            find_blocks_in_task(&format!("{path}[{index}].{name}"), task, mistakes);
        }
    }
}

/// A task has metadata too, but the block is read only from the document's.
fn find_blocks_in_task(path: &str, task: &Value, mistakes: &mut Vec<Invalid>) {
    if !task["metadata"][BLOCK].is_null() && mistakes.len() < MAX_MESSAGES {
        let fix = format!("put it under {METADATA}, where it holds for every task");
        mistakes.push(no_effect(BLOCK, fix).within("metadata").within(path));
    }
    let (catch, branches) = (&task["catch"]["do"], &task["fork"]["branches"]);
    for (key, tasks) in [("do", &task["do"]), ("try", &task["try"]), ("catch.do", catch), ("fork.branches", branches)] {
        if tasks.is_array() {
            find_blocks_in_tasks(&format!("{path}.{key}"), tasks, mistakes);
        }
    }
}

fn no_effect(key: &str, fix: String) -> Invalid {
    Invalid::new(format!("the key {} has no effect here", quoted(key))).fix(fix).within(key)
}

/// The members of one mapping of a Conductor schedule that [`ignored`] counts as mistakes.
pub(super) fn mistakes_in(parent: &str, members: &Map<String, Value>) -> Vec<(String, Value)> {
    let mapping = Mapping { dialect: Dialect::Conductor, parent, members };
    let mistakes = mapping.ignored().filter(|(key, value)| mapping.correction(key, value).is_some());
    mistakes.map(|(key, value)| (key.clone(), value.clone())).collect()
}

struct Mapping<'a> {
    dialect: Dialect,
    /// As [`Known::parent`].
    parent: &'a str,
    members: &'a Map<String, Value>,
}

impl Mapping<'_> {
    fn ignored(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.members.iter().filter(|(key, value)| self.ignores(key, value)).take(MOST_EXAMINED)
    }

    fn known(&self) -> &'static [Known] {
        if self.dialect == Dialect::Document { &DOCUMENT } else { &CONDUCTOR }
    }

    fn ignores(&self, key: &str, value: &Value) -> bool {
        // People keep YAML anchors and their tools' settings under such keys.
        let is_deliberate = key.starts_with(['.', '$', '_']) || key.starts_with("x-");
        let is_known = || self.known().iter().any(|known| known.key == key && known.parent == self.parent);
        !(value.is_null() || is_deliberate || is_known())
    }

    /// What to write instead, if the key is plainly meant as a setting.
    fn correction(&self, key: &str, value: &Value) -> Option<String> {
        // What `schedule get --json` prints can be saved again. These two are then descriptions in words.
        if matches!(key, "zone" | "target") && ["dialect", "source"].iter().all(|key| self.members.contains_key(*key)) {
            return None;
        }
        let spelling = Spelling::of(key)?;
        let Some(meant) = self.meant(&spelling, value) else {
            if value[BLOCK].is_object() {
                let place = if self.dialect == Dialect::Document { BLOCK_PATH } else { "the top level" };
                return Some(format!("move the downbeat block in it to {place}"));
            }
            let is_conductors =
                |known: &Known| known.parent.is_empty() && known.is_setting() && spelling.means(known.key);
            let is_meant = self.parent != METADATA || (spelling.letters == "paused" && *value == true);
            let lacking = CONDUCTOR.iter().find(|known| is_meant && is_conductors(known))?;
            let instead = if lacking.key == "paused" { ", and use `downbeat schedule pause`" } else { "" };
            return Some(format!("only a Conductor schedule has {}, so remove it{instead}", lacking.key));
        };
        let place = if meant.parent.is_empty() { "at the top level".into() } else { format!("under {}", meant.parent) };
        Some(match (meant.parent == self.parent, meant.key == key) {
            (true, _) => format!("did you mean {:?}?", meant.key),
            (false, true) => format!("put it {place}"),
            (false, false) => format!("write {:?} {place}", meant.key),
        })
    }

    fn meant(&self, spelling: &Spelling, value: &Value) -> Option<&'static Known> {
        let synonyms = spelling.synonyms;
        let is_expression = value.as_str().is_some_and(Expr::is_wrapped);
        let candidates = self.known().iter().filter(|known| {
            // A short word is often one letter from another, as `trace` is from `grace`.
            let is_clear = known.key.len() > 5 || spelling.letters == known.key || synonyms.contains(&known.key);
            let could_be =
                if known.parent == self.parent { !known.is_read_only } else { known.is_setting() && is_clear };
            could_be && spelling.means(known.key)
        });
        let candidates = candidates.filter(|known| self.parent != METADATA || self.is_meant_in_metadata(known, value));
        // Of equals, the first is the least deeply nested.
        candidates.min_by_key(|known| {
            let synonym = synonyms.iter().position(|synonym| *synonym == known.key).unwrap_or(synonyms.len());
            (synonym, known.parent != self.parent, is_expression && known.parent != BLOCK)
        })
    }

    /// Metadata is free-form, so a word such as `zone` or `target` counts only with a value that the block would take.
    fn is_meant_in_metadata(&self, known: &Known, value: &Value) -> bool {
        if known.parent != BLOCK_PATH {
            return known.key == BLOCK || SCHEDULER_WORDS.contains(&known.key);
        }
        let path = format!("{BLOCK_PATH}.{}", known.key);
        let is_inner = |key: &String| DOCUMENT.iter().any(|inner| inner.parent == path && inner.key == key);
        let block_has_it = Fields(self.members).get(BLOCK).is_some_and(|block| !block[known.key].is_null());
        let would_take = || match known.key {
            "schedule" | "events" => value.as_object().is_some_and(|members| members.keys().any(is_inner)),
            key => Block::takes(key, value),
        };
        SCHEDULER_WORDS.contains(&known.key) || (!block_has_it && would_take())
    }
}

impl Known {
    fn is_setting(&self) -> bool {
        !self.is_read_only && !LABELS.contains(&self.key)
    }
}

struct Spelling {
    /// The key without its case and separators.
    letters: String,
    synonyms: &'static [&'static str],
}

impl Spelling {
    /// Nothing for a key that is too long to resemble any.
    fn of(key: &str) -> Option<Spelling> {
        let letters = (key.len() <= 40).then(|| key.replace(['_', '-', ' '], "").to_lowercase())?;
        let found = SYNONYMS.iter().find(|(words, _)| words.iter().any(|word| resembles(&letters, word)));
        Some(Spelling { synonyms: found.map(|(_, keys)| *keys).unwrap_or_default(), letters })
    }

    fn means(&self, known: &str) -> bool {
        self.synonyms.contains(&known) || resembles(&self.letters, known)
    }
}

fn resembles(letters: &str, known: &str) -> bool {
    let slips = match known.len() {
        ..4 => 0,
        4..8 => 1,
        _ => 2,
    };
    letters.len().abs_diff(known.len()) <= slips && strsim::osa_distance(letters, &known.to_lowercase()) <= slips
}

/// The keys of a definition, outermost first, down to those of the mappings in its block.
fn known_keys(definition: &str, block_path: &str) -> Vec<Known> {
    let deepest = block_path.split('.').count() + 1;
    let (mut found, mut level) = (Vec::new(), vec![(String::new(), &ROOT["$defs"][definition])]);
    for _ in 0..=deepest {
        for (parent, schema) in std::mem::take(&mut level) {
            let schema = schema["$ref"].as_str().and_then(|pointer| ROOT.pointer(&pointer[1..])).unwrap_or(schema);
            for (key, inner) in schema.get("items").unwrap_or(schema)["properties"].as_object().into_iter().flatten() {
                level.push((if parent.is_empty() { key.clone() } else { format!("{parent}.{key}") }, inner));
                found.push(Known { parent: parent.clone(), key, is_read_only: inner["readOnly"] == true });
            }
        }
    }
    found
}
