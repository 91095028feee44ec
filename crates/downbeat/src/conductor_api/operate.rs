//! Pausing and resuming: one schedule, many, or the whole scheduler.

use actix_web::HttpResponse;
use actix_web::web::{Data, Path};
use downbeat_core::Invalid;
use serde_json::{Map, json};

use super::error::{Reply, about};
use super::params::{Body, Params};
use crate::access::Admin;
use crate::app::App;
use crate::problem::Problem;

const MOST_AT_ONCE: usize = 1000;

pub async fn pause(admin: Result<Admin, Problem>, app: Data<App>, name: Path<String>, params: Params) -> Reply {
    set_one(admin?, &app, &name, true, params.text("reason")).await
}

pub async fn resume(admin: Result<Admin, Problem>, app: Data<App>, name: Path<String>) -> Reply {
    set_one(admin?, &app, &name, false, None).await
}

async fn set_one(admin: Admin, app: &App, name: &str, paused: bool, reason: Option<&str>) -> Reply {
    admin.check(name)?;
    let results =
        app.engine.set_paused(admin.actor(), vec![name.to_owned()], paused, reason.map(str::to_owned)).await?;
    results.into_iter().collect::<Result<(), _>>().map_err(about(name))?;
    Ok(HttpResponse::Ok().finish())
}

pub async fn bulk(
    admin: Result<Admin, Problem>,
    app: Data<App>,
    action: Path<String>,
    params: Params,
    body: Body,
) -> Reply {
    let admin = admin?;
    let mut names: Vec<String> = body?.json(r#"["first", "second"]"#).await?;
    if !(1..=MOST_AT_ONCE).contains(&names.len()) {
        let invalid = Invalid::new(format!("there are {} schedule names", names.len()));
        return Err(invalid.fix(format!("send from 1 to {MOST_AT_ONCE}")).within("names").into());
    }
    let (mut done, mut errors) = (Vec::new(), Map::new());
    names.retain(|name| {
        let Err(problem) = admin.check(name) else { return true };
        errors.insert(name.clone(), problem.detail.into());
        false
    });
    let reason = params.text("reason").map(str::to_owned);
    let results = app.engine.set_paused(admin.actor(), names.clone(), *action == "pause", reason).await?;
    for (name, result) in names.into_iter().zip(results) {
        match result.map_err(about(&name)) {
            Ok(()) => done.push(name),
            Err(problem) => {
                errors.insert(name, problem.detail.into());
            }
        }
    }
    Ok(HttpResponse::Ok().json(json!({ "bulkErrorResults": errors, "bulkSuccessfulResults": done })))
}

pub async fn hold(admin: Result<Admin, Problem>, app: Data<App>, action: Path<String>) -> Reply {
    let admin = admin?;
    admin.check_unscoped()?;
    app.engine.set_hold(admin.actor(), *action == "pause").await?;
    Ok(HttpResponse::Ok().json(json!({ "status": "done" })))
}

/// Conductor queues again the records that have not reached its history. Here a run is in history before it is sent.
pub async fn requeue(admin: Result<Admin, Problem>) -> Reply {
    admin?.check_unscoped()?;
    Ok(HttpResponse::Ok().json(json!({ "sampleIds": [], "recordIds.size": 0 })))
}
