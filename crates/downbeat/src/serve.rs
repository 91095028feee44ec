//! `downbeat serve`. All that can be refused is read before the store is touched, and HTTP stops last.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use actix_web::dev::Server;
use actix_web::middleware::from_fn;
use actix_web::rt::System;
use actix_web::{HttpServer, web};
use anyhow::{Context, Result, bail};
use downbeat_core::zone;
use downbeat_engine::{ApplyOptions, ChangeKind, Engine, NodeStatus, Refusal};
use openssl::ssl::{SslAcceptor, SslAcceptorBuilder, SslFiletype, SslMethod};
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};

use crate::access::{self, Access, SHORTEST_SAFE_TOKEN, Token};
use crate::admission::Admission;
use crate::app::App;
use crate::config::{Config, ServeArgs};
use crate::files::{self, Faults, Files};
use crate::logging::{self, LogFormat};
use crate::{api, conductor_api, console, terminal};

/// Clap exits with the same for an unknown flag.
const BAD_SETTINGS: u8 = 2;
const SIGXFSZ: i32 = 25;
const CONNECTION_BACKLOG: u32 = 4096;
/// Of each kind. The audit log has every save.
const MOST_CHANGES_LOGGED: usize = 100;
/// Longer than proxies keep an idle connection, so that no request meets a closing one.
const KEEP_ALIVE: Duration = Duration::from_secs(75);
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);

pub fn run(arguments: &ServeArgs) -> ExitCode {
    let (config, faults) = arguments.config();
    logging::start(config.log_format, config.log_level);
    if !faults.is_empty() {
        faults.iter().for_each(|fault| report(fault, config.log_format));
        return BAD_SETTINGS.into();
    }
    match serve(&config, &arguments.paths()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report(&format!("{error:#}"), config.log_format);
            ExitCode::FAILURE
        }
    }
}

fn report(error: &dyn std::fmt::Display, format: LogFormat) {
    match format {
        LogFormat::Json => tracing::error!("{error}"),
        LogFormat::Text => terminal::error(error),
    }
}

fn serve(config: &Config, paths: &[PathBuf]) -> Result<()> {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "the limit on open files could not be raised");
    }
    config.tzdb.as_deref().map(zone::load_tzdb).transpose().context("--tzdb")?;
    if paths.iter().any(|path| path.to_string_lossy().contains("://")) {
        bail!("a URL is given as a path to apply; put --store or --conductor-url before it");
    }
    let files = files::read(paths)?;
    let tls = tls(config)?;
    for name in config.all_tokens().iter().filter_map(Token::guessable) {
        tracing::warn!(
            name,
            "a token has under {SHORTEST_SAFE_TOKEN} characters, so it can be guessed through any proxy"
        );
    }
    let system = System::new();
    // Unless this signal is caught, a write past a limit on a file's size kills the process instead of failing.
    system.block_on(async { signal(SignalKind::from_raw(SIGXFSZ)).map(drop) })?;
    let listener = system.block_on(listen(config.listen));
    let listener =
        listener.with_context(|| format!("cannot listen on {} (--listen sets another address)", config.listen))?;
    let bound = listener.local_addr()?;
    let public_url = config.url(bound)?;

    let engine = Engine::start(config.engine_settings(bound, &public_url))?;
    let app = web::Data::new(App {
        access: Access::new(config.all_tokens(), config.secret_prefixes(), public_url, &engine),
        admission: Admission::new(config.body_timeout),
        engine: engine.clone(),
        max_event_bytes: config.max_event_bytes,
        webhook_origins: config.webhook_origins.clone(),
    });
    let outcome = system.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut told_to_stop = pin!(async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("shutting down");
        });
        let starting = async {
            apply(&engine, files).await?;
            anyhow::Ok(engine.start_sources().await?)
        };
        tokio::select! {
            started = starting => started?,
            () = &mut told_to_stop => return Ok(()),
        }
        let server = http_server(app, listener, tls)?;
        let (handle, mut running) = (server.handle(), actix_web::rt::spawn(server));
        let NodeStatus { name: node, store, .. } = engine.status();
        tracing::info!(node, store, "listening on {}://{bound}", config.scheme());
        if config.paused {
            tracing::warn!("every start is on hold until `downbeat release`");
        }
        tokio::select! {
            () = told_to_stop => {}
            stopped = &mut running => return stopped?.context("the HTTP server stopped"),
        }
        engine.shut_down().await;
        handle.stop(true).await;
        Ok(())
    });
    // After a start that failed or was cut short, this hands the shards back.
    system.block_on(engine.shut_down());
    outcome
}

async fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted connections inherit it.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(CONNECTION_BACKLOG)?.into_std()
}

fn tls(config: &Config) -> Result<Option<SslAcceptorBuilder>> {
    let Some((certificate, key)) = config.tls_cert.as_ref().zip(config.tls_key.as_ref()) else { return Ok(None) };
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
    acceptor
        .set_certificate_chain_file(certificate)
        .ok()
        .context("--tls-cert must be a readable file of PEM certificates")?;
    let keyed = acceptor.set_private_key_file(key, SslFiletype::PEM).and_then(|()| acceptor.check_private_key());
    keyed.ok().context("--tls-key must be a readable PEM file with the key of --tls-cert")?;
    Ok(Some(acceptor))
}

async fn apply(engine: &Engine, files: Files) -> Result<()> {
    files.passed_over.iter().for_each(|note| tracing::warn!("{}", note.headline()));
    if files.is_empty() {
        return Ok(());
    }
    let options = ApplyOptions { is_serving: true, ..ApplyOptions::default() };
    let changes = match engine.apply("serve".into(), files.parsed.clone(), options).await {
        Err(Refusal::Invalid(errors)) => bail!(Faults(errors.iter().map(|error| files.place(error)).collect())),
        changes => changes?,
    };
    for warning in changes.iter().flat_map(|change| &change.warnings) {
        tracing::warn!("{}", files.place(warning).headline());
    }
    for (kind, what) in [
        (ChangeKind::Created, "created from the files"),
        (ChangeKind::Updated, "updated from the files"),
        (ChangeKind::Superseded, "passed over in the files, for a higher version or a later save or delete"),
    ] {
        for change in changes.iter().filter(|change| change.kind == kind).take(MOST_CHANGES_LOGGED) {
            tracing::info!(name = change.name, "{what}");
        }
    }
    let count = |kind| changes.iter().filter(|change| change.kind == kind).count();
    let (created, updated, unchanged) =
        (count(ChangeKind::Created), count(ChangeKind::Updated), count(ChangeKind::Unchanged));
    tracing::info!(created, updated, unchanged, "applied the definitions");
    Ok(())
}

fn http_server(app: web::Data<App>, listener: TcpListener, tls: Option<SslAcceptorBuilder>) -> std::io::Result<Server> {
    let routes = move || {
        actix_web::App::new()
            .app_data(app.clone())
            .wrap(from_fn(access::middleware))
            .configure(conductor_api::routes)
            .configure(api::configure)
            .configure(console::configure)
            .default_service(web::to(api::no_such_route))
    };
    let server = HttpServer::new(routes).disable_signals().shutdown_timeout(1);
    let server = server.keep_alive(KEEP_ALIVE).client_request_timeout(HEADER_TIMEOUT);
    Ok(match tls {
        Some(tls) => server.listen_openssl(listener, tls)?.run(),
        None => server.listen(listener)?.run(),
    })
}
