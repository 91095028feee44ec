//! Keeps secrets out of a run's data, and so out of everything that is stored or shown.
//!
//! Where a secret would be, the data holds a marker with its name and a random tag of the run's, which no event or
//! reply can guess. Markers are swapped for the values only while an expression is evaluated. Evaluating it both ways
//! shows which secrets its result depends on, however they were encoded or cut up.

mod text;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use downbeat_core::expr::Datum;
use url::Url;

use crate::Host;
use crate::error::{Fallible, Standard};
use crate::hosts::{host_and_port, lists_host};
use crate::template::{Template, Variables};
use text::{Swaps, encodings, map_strings, strings, swap};

pub const REMOVED: &str = "[secret]";
/// Text shorter than this turns up in any data by chance, so it is not searched for.
const SHORTEST_SOUGHT: usize = 4;
/// Nor are the parts of a secret that only say who and where.
const NOT_SOUGHT: [&str; 11] = [
    "username",
    "user",
    "id",
    "host",
    "authority",
    "grant",
    "scopes",
    "audiences",
    "authentication",
    "request",
    "endpoints",
];

/// A reply without the `secrets` that were sent, in any form in which a server is likely to echo them.
pub fn without_secrets(text: &str, secrets: &[String]) -> String {
    Vault::default().conceal_text(text, secrets)
}

/// One string, number or boolean of a secret.
struct Part {
    /// Which of the vault's secrets it is from.
    secret: usize,
    marker: String,
    value: Datum,
}

#[derive(Default)]
pub struct Vault {
    /// How every marker starts.
    prefix: String,
    /// Names, each with the hosts that it may go to.
    secrets: Vec<(String, Vec<String>)>,
    parts: Vec<Part>,
    /// `$secrets`, in markers.
    pub marked: Datum,
    concealing: Swaps,
    /// False while no marker can be in the run's data, which spares looking through it.
    in_data: AtomicBool,
}

/// Part of a request, with secrets in the clear.
#[derive(Clone, Default)]
pub struct Revealed {
    pub value: Datum,
    /// The secrets that it depends on.
    pub carries: Vec<usize>,
    /// Texts in it that were computed from them.
    pub derived: Vec<String>,
}

impl Vault {
    pub fn open(names: &[String], tag: &str, resumed: bool, host: &impl Host) -> Fallible<Vault> {
        let mut vault = Vault { prefix: format!("[secret {tag} "), in_data: resumed.into(), ..Vault::default() };
        let mut marked = Vec::new();
        for name in names {
            let missing = || {
                Standard::Authorization.error(format_args!("the secret {name:?} is not in the server's configuration"))
            };
            let secret = host.secret(name).ok_or_else(missing)?;
            marked.push((name.as_str(), vault.mark(&Datum::from(&secret.value), name, true)));
            vault.secrets.push((name.clone(), secret.hosts));
        }
        vault.marked = Datum::object(marked);
        Ok(vault)
    }

    fn mark(&mut self, value: &Datum, path: &str, sought: bool) -> Datum {
        if let Some(members) = value.as_object() {
            let member = |(key, member): (&Arc<str>, _)| {
                (key.clone(), self.mark(member, &format!("{path}.{key}"), sought && !NOT_SOUGHT.contains(&&**key)))
            };
            return Datum::object(members.iter().map(member));
        }
        if let Some(items) = value.as_array() {
            return items
                .iter()
                .enumerate()
                .map(|(at, item)| self.mark(item, &format!("{path}.{at}"), sought))
                .collect();
        }
        let (marker, text) = (format!("{}{path}]", self.prefix), value.to_text());
        self.concealing.push((marker.clone(), marker.clone()));
        if sought && text.len() >= SHORTEST_SOUGHT && (value.as_str().is_some() || value.as_f64().is_some()) {
            self.concealing.push((text.to_string(), marker.clone()));
            self.concealing.extend(encodings(&text));
        }
        self.parts.push(Part { secret: self.secrets.len(), marker: marker.clone(), value: value.clone() });
        marker.into()
    }

    fn is_involved(&self, template: &Template) -> bool {
        let may_meet_one = || self.in_data.load(Ordering::Relaxed) || template.names_secrets();
        !self.parts.is_empty() && template.literal().is_none() && may_meet_one()
    }

    /// Puts the values in place of the markers, except for one secret's.
    fn reveal(&self, value: &Datum, except: Option<usize>) -> Datum {
        let parts = || self.parts.iter().filter(|part| Some(part.secret) != except);
        map_strings(value, &|text| {
            text.contains(&self.prefix).then_some(())?;
            let whole = parts().find(|part| part.marker == text).map(|part| part.value.clone());
            let swaps = || parts().map(|part| (part.marker.clone(), part.value.to_text().into())).collect::<Swaps>();
            whole.or_else(|| swap(text, &swaps()).map(Datum::from))
        })
    }

    fn eval_revealed(
        &self,
        template: &Template,
        input: &Datum,
        variables: Variables,
        except: Option<usize>,
    ) -> Fallible<Datum> {
        template.eval(&self.reveal(input, except), &|position| self.reveal(&variables(position), except))
    }

    /// Evaluates with the secrets in the clear, for a result that is not kept. An error is told in markers or not at all.
    pub fn eval_in_the_clear(&self, template: &Template, input: &Datum, variables: Variables) -> Fallible<Datum> {
        if !self.is_involved(template) {
            return template.eval(input, variables);
        }
        self.eval_revealed(template, input, variables, None).map_err(|_| {
            let withheld = || Standard::Expression.error("the expression failed on a secret's value");
            template.eval(input, variables).err().unwrap_or_else(withheld)
        })
    }

    /// Evaluates for a result that becomes the run's data, where a secret can only be as a marker.
    pub fn eval(&self, template: &Template, input: &Datum, variables: Variables) -> Fallible<Datum> {
        let clear = self.eval_in_the_clear(template, input, variables)?;
        if !self.is_involved(template) {
            return Ok(self.conceal(&clear, &[]));
        }
        self.in_data.store(true, Ordering::Relaxed);
        let kept = template.eval(input, variables).ok().and_then(|marked| self.reconcile(&marked, &clear));
        kept.map(|kept| self.conceal(&kept, &[])).ok_or_else(|| {
            Standard::Expression.error(
                "the result was computed from a secret and would be stored; pass the secret on unchanged, \
                 and encode it in the call that sends it",
            )
        })
    }

    /// `marked`, if it means the same as `clear`. A comparison with a secret gives its true answer.
    fn reconcile(&self, marked: &Datum, clear: &Datum) -> Option<Datum> {
        if let (Some(marked), Some(clear)) = (marked.as_array(), clear.as_array()) {
            let items = marked.iter().zip(clear).map(|(marked, clear)| self.reconcile(marked, clear));
            return (marked.len() == clear.len()).then(|| items.collect())?;
        }
        if let (Some(marked), Some(clear)) = (marked.as_object(), clear.as_object()) {
            let members =
                marked.iter().map(|(key, member)| Some((key.clone(), self.reconcile(member, clear.get(key)?)?)));
            return (marked.len() == clear.len()).then(|| members.collect::<Option<Vec<_>>>().map(Datum::object))?;
        }
        match (marked, clear) {
            (Datum::Bool(_), Datum::Bool(_)) => Some(clear.clone()),
            _ => (self.reveal(marked, None) == *clear).then(|| marked.clone()),
        }
    }

    pub fn eval_for_request(&self, template: &Template, input: &Datum, variables: Variables) -> Fallible<Revealed> {
        let mut revealed =
            Revealed { value: self.eval_in_the_clear(template, input, variables)?, ..Revealed::default() };
        if !self.is_involved(template) {
            return Ok(revealed);
        }
        let texts = strings(&revealed.value);
        if texts.iter().any(|text| text.contains(&self.prefix)) {
            return Err(Standard::Authorization.error("a part of a secret that the run holds is no longer configured"));
        }
        for secret in 0..self.secrets.len() {
            let without = self.eval_revealed(template, input, variables, Some(secret)).unwrap_or_default();
            if without != revealed.value {
                revealed.carries.push(secret);
                let is_part = |text: &str| self.parts.iter().any(|part| part.value.as_str() == Some(text));
                let changed = texts.difference(&strings(&without)).copied().collect::<Vec<_>>();
                revealed.derived.extend(changed.into_iter().filter(|text| !is_part(text)).map(String::from));
            }
        }
        Ok(revealed)
    }

    pub fn check_destination(&self, carries: &[usize], url: &Url) -> Fallible<()> {
        let barred = carries.iter().map(|secret| &self.secrets[*secret]).find(|(_, hosts)| !lists_host(hosts, url));
        barred.map_or(Ok(()), |(name, _)| {
            let detail = format!(
                "the secret {name:?} may not be sent to {}; add that to its hosts if it should be",
                host_and_port(url)
            );
            Err(Standard::Authorization.error(detail))
        })
    }

    fn swaps(&self, derived: &[String]) -> Cow<'_, Swaps> {
        let mut swaps = Cow::Borrowed(&self.concealing);
        for text in derived.iter().filter(|text| text.len() >= SHORTEST_SOUGHT) {
            swaps.to_mut().extend([(text.clone(), REMOVED.into())].into_iter().chain(encodings(text)));
        }
        swaps
    }

    /// Takes secrets, and what was `derived` from them, out of data that comes into the run.
    pub fn conceal(&self, value: &Datum, derived: &[String]) -> Datum {
        let swaps = self.swaps(derived);
        if swaps.is_empty() {
            return value.clone();
        }
        map_strings(value, &|text| {
            let concealed = swap(text, &swaps)?;
            self.in_data.store(true, Ordering::Relaxed);
            Some(concealed.into())
        })
    }

    /// JSON is also searched as it reads, since servers differ in which characters they escape.
    pub fn conceal_text(&self, text: &str, derived: &[String]) -> String {
        let text = self.conceal(&text.into(), derived).to_text().into_owned();
        let may_hide_one = text.contains('\\') && !(self.concealing.is_empty() && derived.is_empty());
        let Some(json) = may_hide_one.then(|| Datum::parse(&text).ok()).flatten() else { return text };
        let concealed = self.conceal(&json, derived);
        if concealed == json { text } else { concealed.to_json() }
    }

    /// For data that leaves the run: a marker loses its tag, and only names the secret.
    pub fn publish(&self, value: &Datum) -> Datum {
        if self.parts.is_empty() {
            return value.clone();
        }
        let untagged = |text: &str| text.contains(&self.prefix).then(|| text.replace(&self.prefix, "[secret ").into());
        map_strings(&self.conceal(value, &[]), &untagged)
    }

    pub fn publish_text(&self, text: &str) -> String {
        self.publish(&text.into()).to_text().into()
    }
}
