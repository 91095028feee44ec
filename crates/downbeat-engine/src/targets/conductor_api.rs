//! Calls to a Conductor server, logged in with a key and secret where it wants them.

use std::time::Duration;

use downbeat_core::Invalid;
use downbeat_core::event::TRACEPARENT;
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Client, Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use url::Url;

use crate::outbound::{client_builder, explain, read_body};
use crate::settings::ConductorSettings;

/// Lists of schedules and of correlated workflows come unpaged.
const LONGEST_REPLY: usize = 256 << 20;

pub struct ConductorApi {
    client: Client,
    root: Url,
    login: Option<(String, String)>,
    /// Nothing until it has logged in, and then nothing inside if the server has no login.
    token: Mutex<Option<Option<String>>>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConductorError {
    #[error("Conductor: {}", explain(.0))]
    Call(reqwest::Error),
    #[error("Conductor answered {status}: {message}")]
    Status {
        status: StatusCode,
        headers: HeaderMap,
        message: String,
        /// It has the form of Conductor's errors. A proxy that has lost its route to Conductor answers 404 too.
        is_own: bool,
    },
    #[error("Conductor's reply could not be read: {0}")]
    Unreadable(serde_json::Error),
}

// Not `#[from]`: the messages above already hold their causes, which a chain of sources would print twice.
impl From<reqwest::Error> for ConductorError {
    fn from(error: reqwest::Error) -> ConductorError {
        ConductorError::Call(error)
    }
}

impl From<serde_json::Error> for ConductorError {
    fn from(error: serde_json::Error) -> ConductorError {
        ConductorError::Unreadable(error)
    }
}

impl ConductorError {
    pub fn status(&self) -> Option<StatusCode> {
        if let ConductorError::Status { status, .. } = self { Some(*status) } else { None }
    }
}

impl ConductorApi {
    pub fn new(settings: &ConductorSettings, timeout: Duration) -> Result<ConductorApi, Invalid> {
        let mut root = settings.url.clone();
        if !matches!(root.scheme(), "http" | "https") {
            return Err(Invalid::new("Conductor's URL must start with http:// or https://"));
        }
        let path = root.path().trim_end_matches('/');
        root.set_path(&format!("{}/api", path.strip_suffix("/api").unwrap_or(path)));
        let client = client_builder().timeout(timeout).build().map_err(|error| Invalid::new(explain(&error)))?;
        Ok(ConductorApi { client, root, login: settings.login.clone(), token: Mutex::new(None) })
    }

    /// `path` follows `/api`, a segment at a time. Returns the reply's body.
    pub async fn call(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&str>,
    ) -> Result<Vec<u8>, ConductorError> {
        self.call_traced(method, path, query, body, None).await
    }

    pub(super) async fn call_traced(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&str>,
        trace: Option<&str>,
    ) -> Result<Vec<u8>, ConductorError> {
        let token = self.token(None).await?;
        match self.send(method.clone(), path, query, body, token.as_deref(), trace).await {
            Err(error)
                if self.login.is_some()
                    && matches!(error.status(), Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) =>
            {
                self.send(method, path, query, body, self.token(Some(token)).await?.as_deref(), trace).await
            }
            result => result,
        }
    }

    pub async fn get<T: serde::de::DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<T, ConductorError> {
        Ok(serde_json::from_slice(&self.call(Method::GET, path, query, None).await?)?)
    }

    /// Logs in if it has not, or if what it has, be that no token, was just `refused`.
    async fn token(&self, refused: Option<Option<String>>) -> Result<Option<String>, ConductorError> {
        let Some((id, secret)) = &self.login else { return Ok(None) };
        let mut known = self.token.lock().await;
        if known.is_none() || *known == refused {
            let credentials = json!({ "keyId": id, "keySecret": secret }).to_string();
            *known = Some(match self.send(Method::POST, &["token"], &[], Some(&credentials), None, None).await {
                Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => None,
                reply => serde_json::from_slice::<Value>(&reply?)?["token"].as_str().map(str::to_owned),
            });
        }
        Ok(known.clone().flatten())
    }

    async fn send(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&str>,
        token: Option<&str>,
        trace: Option<&str>,
    ) -> Result<Vec<u8>, ConductorError> {
        let mut url = self.root.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").extend(path);
        let mut request = self.client.request(method, url).query(query);
        if let Some(body) = body {
            request = request.header(CONTENT_TYPE, "application/json").body(body.to_owned());
        }
        if let Some(token) = token {
            request = request.header("x-authorization", token);
        }
        if let Some(trace) = trace {
            request = request.header(TRACEPARENT, trace);
        }
        let mut response = request.send().await?;
        let body = read_body(&mut response, LONGEST_REPLY).await?;
        if response.status().is_success() {
            return Ok(body);
        }
        let said = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let (status, headers) = (response.status(), response.headers().clone());
        let is_own = said["status"] == status.as_u16() && said["message"].is_string();
        let said = said["validationErrors"][0]["message"].as_str().or(said["message"].as_str());
        let mut message = said.map_or_else(|| String::from_utf8_lossy(&body).into_owned(), str::to_owned);
        for secret in self.login.iter().map(|(_, secret)| &**secret).chain(token).filter(|secret| !secret.is_empty()) {
            message = message.replace(secret, "[secret]");
        }
        Err(ConductorError::Status { status, headers, message, is_own })
    }
}
