//! Reads lists of tasks, and the tasks that stay inside the run.

use std::sync::Arc;

use downbeat_core::Invalid;
use downbeat_core::fields::{self, Fields, Report, quoted};
use serde_json::Value;

use super::reader::{Reader, named, needed, variable_name};
use super::{Action, Flow, Task};
use crate::limits::{NESTING, TASKS_IN_A_LIST};
use crate::template::{ARGUMENTS, Template};

const COMMON: [&str; 7] = ["if", "input", "output", "export", "timeout", "then", "metadata"];
/// Each kind of task, with the other keys that go with it. `for` has a `do`, so it comes before `do`.
const KINDS: [(&str, &[&str]); 12] = [
    ("call", &["with"]),
    ("for", &["while", "do"]),
    ("try", &["catch"]),
    ("listen", &["foreach"]),
    ("do", &[]),
    ("emit", &[]),
    ("fork", &[]),
    ("raise", &[]),
    ("run", &[]),
    ("set", &[]),
    ("switch", &[]),
    ("wait", &[]),
];
const OTHER_PROTOCOLS: [&str; 4] = ["grpc", "asyncapi", "a2a", "mcp"];

/// Where a task stands.
pub struct Place<'a> {
    pub name: &'a str,
    pub path: String,
    /// The tasks that its `then` may name.
    pub siblings: &'a [&'a str],
}

fn pointer(parent: &str, name: &str) -> String {
    format!("{parent}/{}", name.replace('~', "~0").replace('/', "~1"))
}

impl Place<'_> {
    pub fn flow(&self, value: &Value) -> Result<Flow, Invalid> {
        let directives = [("continue", Flow::Continue), ("exit", Flow::Exit), ("end", Flow::End)];
        let target = fields::text(value)?;
        let mut named = self.siblings.iter().enumerate().filter(|(_, name)| **name == target);
        match (directives.iter().find(|(name, _)| *name == target), named.next(), named.next()) {
            (Some((_, flow)), ..) => Ok(*flow),
            (None, Some((position, _)), None) => Ok(Flow::To(position)),
            (None, Some(_), Some(_)) => {
                Err(Invalid::new(format!("two tasks are named {}", quoted(target))).fix("rename one"))
            }
            (None, None, _) => {
                let known = [self.siblings, &directives.map(|(name, _)| name)].concat();
                let cause = format!("there is no task {} in the same list", quoted(target));
                Err(Invalid { cause, ..Invalid::unknown("task", target, &known) })
            }
        }
    }

    fn lacks(&self, key: &str, what: &str, fix: &str, report: &mut Report) -> Option<Action> {
        let cause = format!("the task {} needs {what}, which the built-in runner does not have", quoted(self.name));
        report.refuse(key, cause, fix);
        None
    }
}

impl<'a> Reader<'a> {
    pub fn list(&mut self, value: &'a Value, path: &str, report: &mut Report) -> Option<Vec<Task>> {
        let items = value.as_array().into_iter().flatten();
        let names: Vec<&str> = items.filter_map(|item| item.as_object()?.keys().next()).map(String::as_str).collect();
        self.tasks(value, path, &names, report)
    }

    fn tasks(&mut self, value: &'a Value, path: &str, siblings: &[&str], report: &mut Report) -> Option<Vec<Task>> {
        match value.as_array().map(Vec::len) {
            Some(0) => return report.keep(Err(Invalid::new("the list of tasks is empty").fix("add a task"))),
            Some(length) if length > TASKS_IN_A_LIST => {
                let cause = format!("the list goes past the limit of {TASKS_IN_A_LIST} tasks");
                return report.keep(Err(Invalid::new(cause).fix("use a `for` loop")));
            }
            _ => {}
        }
        let mut positions = 0..;
        report.items(value, |item, report| {
            let parent = format!("{path}/{}", positions.next()?);
            let (name, definition) = named(item, report)?;
            // It is repeated in the path of every task inside it, and in each of their steps.
            report.keep(fields::check_name(name))?;
            let place = Place { name, path: pointer(&parent, name), siblings };
            report.within(name, |report| self.task(definition, place, report))
        })
    }

    fn reach(&mut self, depth: usize, report: &mut Report) -> Option<()> {
        self.deepest = self.deepest.max(depth);
        let error = || Invalid::new(format!("tasks are nested past the limit of {NESTING} levels")).fix("flatten them");
        report.keep(if depth > NESTING { Err(error()) } else { Ok(()) })
    }

    fn task(&mut self, value: &'a Value, place: Place, report: &mut Report) -> Option<Task> {
        self.reach(self.depth + 1, report)?;
        let open = Fields::open(value, report)?;
        let Some((kind, companions)) = KINDS.into_iter().find(|(kind, _)| open.0.contains_key(*kind)) else {
            let kinds = KINDS.map(|(kind, _)| kind);
            return report.keep(Err(match open.0.keys().find(|key| !COMMON.contains(&key.as_str())) {
                Some(key) => Invalid::unknown("kind of task", key, &kinds).within(key),
                None => Invalid::new("the task does nothing").fix("give it one of call, do, emit, for, set and so on"),
            }));
        };
        let fields = Fields::closed(value, &[&[kind], companions, &COMMON].concat(), report)?;
        self.depth += 1;
        let action = self.action(kind, fields, &place, report);
        self.depth -= 1;
        Some(Task {
            name: place.name.into(),
            kind,
            definition: value.into(),
            condition: fields.optional("if", report, |value| self.condition(value)),
            input: self.shaping(fields, "input", "from", report),
            output: self.shaping(fields, "output", "as", report),
            export: self.shaping(fields, "export", "as", report),
            timeout: fields.nested("timeout", report, |value, report| self.timeout(value, report)),
            then: fields.optional("then", report, |value| place.flow(value)).unwrap_or(Flow::Continue),
            path: place.path,
            action: action?,
        })
    }

    /// The list of tasks under `key`.
    pub fn body(&mut self, owner: Fields<'a>, key: &str, path: &str, report: &mut Report) -> Option<Vec<Task>> {
        needed(owner, key, report, |value, report| self.list(value, &format!("{path}/{key}"), report))
    }

    fn action(&mut self, kind: &str, task: Fields<'a>, place: &Place, report: &mut Report) -> Option<Action> {
        match kind {
            "call" => self.call(task, place, report),
            "do" => self.body(task, kind, &place.path, report).map(Action::Do),
            "emit" => needed(task, kind, report, |value, report| self.emit(value, report)),
            "for" => self.repeat(task, place, report),
            "fork" => needed(task, kind, report, |value, report| self.fork(value, place, report)),
            "raise" => needed(task, kind, report, |value, report| self.raise(value, report)),
            "set" => task
                .required(
                    kind,
                    report,
                    |value| if value.is_array() { self.template(value) } else { self.mapping(value) },
                )
                .map(Action::Set),
            "switch" => needed(task, kind, report, |value, report| self.switch(value, place, report)),
            "try" => {
                let body = self.body(task, kind, &place.path, report);
                let catch = needed(task, "catch", report, |value, report| self.catch(value, place, report));
                Some(Action::Try { body: body?, catch: catch?.into() })
            }
            "wait" => task.required(kind, report, |value| self.duration(value)).map(Action::Wait),
            "listen" => place.lacks(kind, "`listen`", "start a second workflow on the event, with schedule.on", report),
            _ => place.lacks(kind, "`run`", "call a service over HTTP, or give the document another target", report),
        }
    }

    fn call(&mut self, task: Fields<'a>, place: &Place, report: &mut Report) -> Option<Action> {
        let fix = "use call: http or use.functions, or give the document another target";
        let call = match task.required("call", report, fields::text)? {
            "http" => needed(task, "with", report, |value, report| self.http(value, report)),
            "openapi" => needed(task, "with", report, |value, report| self.openapi(value, report)),
            other if OTHER_PROTOCOLS.contains(&other) => {
                return place.lacks("call", &format!("`call: {other}`"), fix, report);
            }
            other if other.contains('@') || other.contains("://") => {
                return place.lacks("call", "a catalog", fix, report);
            }
            name => {
                let arguments = task.optional("with", report, |value| self.mapping(value));
                let task = report.within("call", |report| self.function(name, report))?;
                return Some(Action::Function { task, arguments });
            }
        };
        call.map(|call| Action::Call(call.into()))
    }

    /// Each function is read once. It sees none of its caller's variables.
    fn function(&mut self, name: &'a str, report: &mut Report) -> Option<Arc<Task>> {
        if self.calling.contains(&name) {
            let error =
                Invalid::new(format!("the function {} calls itself", quoted(name))).fix("loop with `for` or `then`");
            return report.keep(Err(error));
        }
        if !self.functions.contains_key(name) {
            let variables = std::mem::replace(&mut self.variables, ARGUMENTS.to_vec());
            let deepest = std::mem::replace(&mut self.deepest, self.depth);
            self.calling.push(name);
            let place = Place { name, path: pointer("/use/functions", name), siblings: &[] };
            let task =
                self.reused("functions", name, report, |reader, value, report| reader.task(value, place, report));
            self.calling.pop();
            self.functions.insert(name, task.map(|task| (Arc::new(task), self.deepest - self.depth)));
            (self.variables, self.deepest) = (variables, deepest);
        }
        let (task, levels) = self.functions.get(name)?.clone()?;
        self.reach(self.depth + levels, report).map(|()| task)
    }

    fn emit(&self, value: &'a Value, report: &mut Report) -> Option<Action> {
        needed(Fields::closed(value, &["event"], report)?, "event", report, |event, report| {
            needed(Fields::closed(event, &["with"], report)?, "with", report, |with, report| {
                Fields::open(with, report)?.required("type", report, fields::text);
                report.keep(self.template(with)).map(Action::Emit)
            })
        })
    }

    fn repeat(&mut self, task: Fields<'a>, place: &Place, report: &mut Report) -> Option<Action> {
        let (items, names) = needed(task, "for", report, |value, report| {
            let fields = Fields::closed(value, &["each", "in", "at"], report)?;
            let names = [("each", "item"), ("at", "index")]
                .map(|(key, default)| fields.optional(key, report, variable_name).unwrap_or(default));
            Some((fields.required("in", report, |value| self.expression(value)), names))
        })?;
        self.binding(&names, |reader| {
            let condition = task.optional("while", report, |value| reader.condition(value));
            Some(Action::For { body: reader.body(task, "do", &place.path, report)?, items: items?, condition })
        })
    }

    fn fork(&mut self, value: &'a Value, place: &Place, report: &mut Report) -> Option<Action> {
        let fields = Fields::closed(value, &["branches", "compete"], report)?;
        let compete = fields.optional("compete", report, fields::boolean).unwrap_or(false);
        let path = format!("{}/fork/branches", place.path);
        let branches = needed(fields, "branches", report, |value, report| self.tasks(value, &path, &[], report))?;
        Some(Action::Fork { branches, compete })
    }

    fn switch(&self, value: &'a Value, place: &Place, report: &mut Report) -> Option<Action> {
        let mut cases: Vec<(Option<Template>, Flow)> = report.items(value, |case, report| {
            let (name, case) = named(case, report)?;
            report.within(name, |report| {
                let fields = Fields::closed(case, &["when", "then"], report)?;
                let when = fields.optional("when", report, |value| self.condition(value));
                Some((when, fields.required("then", report, |value| place.flow(value))?))
            })
        })?;
        // The default case is the last resort wherever it is written.
        cases.sort_by_key(|(when, _)| when.is_none());
        Some(Action::Switch(cases))
    }
}
