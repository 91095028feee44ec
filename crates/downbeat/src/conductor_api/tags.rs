//! Tags, which Conductor's clients have and only its commercial server serves.

use actix_web::HttpResponse;
use actix_web::web::{Data, Path};
use downbeat_core::{Invalid, fields};
use downbeat_engine::Tag;
use serde::Deserialize;
use serde_json::Value;

use super::error::{Fault, Reply, about};
use super::params::Body;
use super::schedules;
use crate::access::{Admin, Caller};
use crate::app::App;
use crate::problem::Problem;

/// The only types that the Python and Java clients can read back.
const TYPES: [&str; 2] = ["METADATA", "RATE_LIMIT"];
const LONGEST_VALUE: usize = 1000;

#[derive(Deserialize)]
struct Sent {
    key: String,
    #[serde(default)]
    value: Value,
    #[serde(rename = "type")]
    kind: Option<String>,
}

impl Sent {
    /// The Go client can read a value only as text.
    fn into_tag(self) -> Result<Tag, Invalid> {
        let Sent { key, value, kind } = self;
        fields::check_name(&key).map_err(|error| error.within("key"))?;
        let value = match value {
            Value::String(text) => text,
            Value::Null => String::new(),
            other => other.to_string(),
        };
        if value.chars().count() > LONGEST_VALUE {
            return Err(Invalid::new(format!("it is longer than {LONGEST_VALUE} characters"))
                .fix("shorten it")
                .within("value"));
        }
        match kind.filter(|kind| !kind.is_empty()) {
            Some(kind) if !TYPES.contains(&&*kind) => Err(Invalid::unknown("type", &kind, &TYPES).within("type")),
            kind => Ok(Tag { key, value, kind }),
        }
    }
}

pub async fn get(caller: Result<Caller, Problem>, app: Data<App>, name: Path<String>) -> Reply {
    caller?.check(&name)?;
    Ok(HttpResponse::Ok().json(schedules::stored(&app, &name).await?.tags))
}

pub async fn add(admin: Result<Admin, Problem>, app: Data<App>, name: Path<String>, body: Body) -> Reply {
    change(admin?, &app, &name, body, true).await
}

pub async fn remove(admin: Result<Admin, Problem>, app: Data<App>, name: Path<String>, body: Body) -> Reply {
    change(admin?, &app, &name, body, false).await
}

async fn change(admin: Admin, app: &App, name: &str, body: Body, add: bool) -> Reply {
    admin.check(name)?;
    let sent: Vec<Sent> = body?.json(r#"[{"key": "team", "value": "billing"}]"#).await?;
    let tags = sent.into_iter().map(Sent::into_tag).collect::<Result<_, _>>()?;
    app.engine.tag(admin.actor(), name.to_owned(), tags, add).await.map_err(about(name))?;
    Ok(HttpResponse::Ok().finish())
}

/// `wanted` is `key:value` or a bare key. Without it, any tag will do.
pub async fn names_with(caller: &Caller, app: &App, wanted: Option<&str>) -> Result<Vec<String>, Fault> {
    let is_wanted =
        |Tag { key, value, .. }: &Tag| wanted.is_none_or(|wanted| wanted == key || wanted == format!("{key}:{value}"));
    let tagged = app.engine.tagged_schedules().await?.into_iter();
    Ok(tagged
        .filter(|(name, tags)| caller.scope.covers(name) && tags.iter().any(is_wanted))
        .map(|(name, _)| name)
        .collect())
}
