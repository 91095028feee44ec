//! Reads a PostgreSQL URL, with its TLS settings.

use std::error::Error;

use postgres_native_tls::MakeTlsConnector;
use tokio_postgres::Config;

use super::{Schema, in_full};
use crate::error::{Result, StoreError};

/// Where to connect. It is never printed, since it holds the password.
#[derive(Clone)]
pub struct Server {
    pub(super) config: Config,
    pub(super) tls: MakeTlsConnector,
    /// Without one, bare names follow the session's `search_path`.
    pub schema: Option<Schema>,
}

impl Server {
    /// Reads a libpq URL. Beyond the driver's own `sslmode`s, it takes `verify-ca`, `verify-full` and `sslrootcert`.
    pub fn parse(text: &str, schema: Option<Schema>) -> Result<Server> {
        let unusable = |cause: String| StoreError::Unusable(format!("the PostgreSQL URL cannot be used: {cause}"));
        // To the driver all before an `@` is the user and the password, which may have a `?` of its own.
        let (login, place) = text.split_at(text.find('@').unwrap_or(0));
        let (address, query) = place.split_once('?').unwrap_or((place, ""));
        let (mut mode, mut root, mut passed_on) = (None, None, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = Some(value),
                Some(("sslrootcert", path)) => {
                    root = Some(percent_encoding::percent_decode_str(path).decode_utf8_lossy())
                }
                _ => passed_on.push(pair),
            }
        }
        // As in libpq: anyone can get a certificate from the system's roots, so only its name proves anything.
        let trusts_system = root.as_deref() == Some("system");
        let mode = mode.unwrap_or(if trusts_system { "verify-full" } else { "prefer" });
        if trusts_system && mode != "verify-full" {
            return Err(unusable("sslrootcert=system needs sslmode=verify-full".into()));
        }
        if mode == "verify-ca" && root.is_none() {
            return Err(unusable("sslmode=verify-ca needs sslrootcert; for the system's roots use verify-full".into()));
        }
        let verified = mode.starts_with("verify-") || (mode == "require" && root.is_some());
        let driver_mode = match mode {
            "allow" | "prefer" => "sslmode=prefer",
            "disable" => "sslmode=disable",
            "require" | "verify-ca" | "verify-full" => "sslmode=require",
            _ => return Err(unusable("sslmode is disable, allow, prefer, require, verify-ca or verify-full".into())),
        };
        passed_on.push(driver_mode);
        // After a failover the first server that answers may be a standby.
        if !passed_on.iter().any(|pair| pair.starts_with("target_session_attrs=")) {
            passed_on.push("target_session_attrs=read-write");
        }
        let mut config: Config =
            format!("{login}{address}?{}", passed_on.join("&")).parse().map_err(|e| unusable(in_full(&e)))?;
        if config.get_application_name().is_none() {
            config.application_name("downbeat");
        }
        let mut tls = native_tls::TlsConnector::builder();
        tls.danger_accept_invalid_certs(!verified).danger_accept_invalid_hostnames(mode != "verify-full");
        if let Some(path) = root.filter(|path| path != "system") {
            let unreadable = |error: &dyn Error| unusable(format!("sslrootcert {path:?}: {error}"));
            let pem = std::fs::read(&*path).map_err(|error| unreadable(&error))?;
            for certificate in native_tls::Certificate::stack_from_pem(&pem).map_err(|error| unreadable(&error))? {
                tls.disable_built_in_roots(true).add_root_certificate(certificate);
            }
        }
        let tls = MakeTlsConnector::new(tls.build().map_err(|error| unusable(error.to_string()))?);
        Ok(Server { config, tls, schema })
    }
}
