//! The web console: pages rendered on the server from `templates/`, over the same views and operations as the API.

mod actions;
mod assets;
mod diagnosis;
mod editor;
mod events;
mod findings;
mod form;
mod frame;
mod login;
mod nodes;
mod overview;
mod page;
mod plot;
mod runs;
mod schedules;
mod times;
mod upcoming;
mod words;

use actix_web::middleware::from_fn;
use actix_web::web::{self, ServiceConfig, get, post};

pub fn configure(config: &mut ServiceConfig) {
    let resources = [
        ("/", vec![get().to(overview::get)]),
        ("/find", vec![get().to(schedules::find)]),
        ("/schedules", vec![get().to(schedules::list)]),
        ("/schedules/{name}", vec![get().to(schedules::get)]),
        ("/schedules/{name}/pause", vec![post().to(actions::pause)]),
        ("/schedules/{name}/resume", vec![post().to(actions::resume)]),
        ("/schedules/{name}/run", vec![post().to(actions::run)]),
        ("/schedules/{name}/backfill", vec![post().to(actions::backfill)]),
        ("/schedules/{name}/stop", vec![post().to(actions::stop_replay)]),
        ("/schedules/{name}/delete", vec![post().to(actions::delete)]),
        ("/editor", vec![get().to(editor::get), post().to(editor::save)]),
        ("/editor/check", vec![post().to(editor::check)]),
        ("/runs", vec![get().to(runs::list)]),
        ("/runs/{id}", vec![get().to(runs::get)]),
        ("/runs/{id}/cancel", vec![post().to(actions::cancel)]),
        ("/runs/{id}/retry", vec![post().to(actions::retry)]),
        ("/events", vec![get().to(events::get)]),
        ("/events/{id}/replay", vec![post().to(actions::replay)]),
        ("/nodes", vec![get().to(nodes::get)]),
        ("/login", vec![get().to(login::get), post().to(login::sign_in)]),
        ("/logout", vec![post().to(login::sign_out)]),
        ("/assets/{name}", vec![get().to(assets::get)]),
    ];
    for (path, routes) in resources {
        let resource = routes.into_iter().fold(web::resource(path), |resource, route| resource.route(route));
        config.service(resource.wrap(from_fn(frame::frame)));
    }
}
