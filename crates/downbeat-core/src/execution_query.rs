//! The `query` of Conductor's execution search: clauses joined by `AND`, in the spellings of all Conductor's clients.

use std::collections::BTreeSet;

use crate::run::RunState::{self, *};
use crate::run_id::RunId;
use crate::{Invalid, Time, fields};

const FIELDS: [&str; 8] =
    ["scheduleName", "workflowName", "workflowType", "state", "status", "executionId", "scheduledTime", "startTime"];

/// A run's state, and whether it must have started, or must not have.
pub type Selection = (RunState, Option<bool>);

/// Conductor's three states, then Downbeat's and the workflow statuses that Conductor's command line offers.
const STATES: [(&str, &[Selection]); 13] = [
    ("POLLED", &[(Pending, None)]),
    ("EXECUTED", &[(Running, None), (Succeeded, None), (Failed, Some(true)), (Cancelled, Some(true))]),
    ("FAILED", &[(Failed, Some(false)), (Cancelled, Some(false)), (Skipped, None), (Missed, None)]),
    ("PENDING", &[(Pending, None)]),
    ("RUNNING", &[(Running, None)]),
    ("SUCCEEDED", &[(Succeeded, None)]),
    ("CANCELLED", &[(Cancelled, None)]),
    ("SKIPPED", &[(Skipped, None)]),
    ("MISSED", &[(Missed, None)]),
    ("COMPLETED", &[(Succeeded, None)]),
    ("TERMINATED", &[(Cancelled, Some(true))]),
    ("TIMED_OUT", &[]),
    ("PAUSED", &[]),
];

/// What a query asks for. A field that it does not name is nothing.
#[derive(Debug, Default)]
pub struct ExecutionQuery {
    pub names: Option<BTreeSet<String>>,
    pub workflows: Option<BTreeSet<String>>,
    /// In lower case.
    pub workflow_part: Option<String>,
    pub states: Option<Vec<Selection>>,
    pub id: Option<RunId>,
    /// Exclusive bounds on the slot.
    pub after: Option<Time>,
    pub before: Option<Time>,
}

/// Lists given twice for one field add up, as they do on Conductor.
pub fn read(query: &str) -> Result<ExecutionQuery, Invalid> {
    let mut search = ExecutionQuery::default();
    let mut is_hopeless = false;
    for clause in query.split(" AND ").map(str::trim).filter(|clause| !clause.is_empty() && *clause != "*") {
        let Some((field, operator, value)) = split(clause) else {
            search.names.get_or_insert_default().insert(clause.to_owned());
            continue;
        };
        let values = || -> BTreeSet<String> {
            let items = if operator == "IN" { value.split(',').collect() } else { vec![value] };
            items.into_iter().map(|item| unquoted(item).to_owned()).collect()
        };
        let time = || fields::integer(&value.into(), i64::MIN + 1..=i64::MAX - 1).map_err(|error| error.within(field));
        match (field, operator) {
            ("scheduleName", "IN" | "=") => search.names.get_or_insert_default().extend(values()),
            ("workflowName", "=") => search.workflow_part = Some(unquoted(value).to_lowercase()),
            ("workflowName" | "workflowType", "IN" | "=") => search.workflows.get_or_insert_default().extend(values()),
            ("state" | "status", "IN" | "=") => {
                for word in values() {
                    search.states.get_or_insert_default().extend(fields::choice("state", &word, &STATES)?);
                }
            }
            ("executionId", "=") => match unquoted(value).parse() {
                Ok(id) if search.id.is_none_or(|other| other == id) => search.id = Some(id),
                _ => is_hopeless = true,
            },
            ("scheduledTime" | "startTime", ">" | ">=") => {
                search.after = search.after.max(Some(Time::from_millis(time()? - i64::from(operator == ">="))));
            }
            ("scheduledTime" | "startTime", "<" | "<=") => {
                let before = Time::from_millis(time()? + i64::from(operator == "<="));
                search.before = Some(search.before.map_or(before, |other| other.min(before)));
            }
            _ if FIELDS.contains(&field) => {
                let fix = "compare times with < or >, an id with =, and the rest with = or IN (a,b)";
                return Err(Invalid::new(format!("{field} cannot be compared with {operator}")).fix(fix));
            }
            _ => return Err(Invalid::unknown("field", field, &FIELDS)),
        }
    }
    if is_hopeless {
        search.workflows = Some(BTreeSet::new());
    }
    Ok(search)
}

/// The field, the operator and the value, unless the clause is a bare name.
fn split(clause: &str) -> Option<(&str, &str, &str)> {
    let (field, rest) = clause.split_at(clause.find(|c: char| !c.is_ascii_alphabetic()).filter(|&end| end > 0)?);
    let rest = rest.trim_start();
    let operator = ["IN", ">=", "<=", ">", "<", "="].into_iter().find(|operator| rest.starts_with(operator))?;
    let value = rest[operator.len()..].trim();
    Some((field, operator, if operator == "IN" { value.strip_prefix('(')?.strip_suffix(')')? } else { value }))
}

fn unquoted(value: &str) -> &str {
    let value = value.trim();
    ['\'', '"'].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_that_no_run_can_have_finds_nothing_wherever_it_stands() {
        for query in [
            "executionId=nonsense AND workflowType=report",
            "workflowType=report AND executionId=nonsense",
            "executionId=01a2d6a0-de2f-7000-869c-3212eb8f76be AND executionId=01a2d6a0-da48-7000-8689-fafdefe04f63",
        ] {
            assert_eq!(read(query).unwrap().workflows, Some(BTreeSet::new()), "{query}");
        }
    }
}
