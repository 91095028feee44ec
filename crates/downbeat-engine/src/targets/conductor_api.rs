//! Calls to a Conductor server, logged in with a key and secret where it wants them.

use std::collections::HashMap;
use std::time::Duration;

use downbeat_core::Invalid;
use downbeat_core::event::TRACEPARENT;
use downbeat_runner::without_secrets;
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use url::Url;

use super::wait::Wait;
use crate::outbound::{client_builder, explain, read_body};
use crate::settings::ConductorSettings;

/// Lists of schedules and of correlated workflows come unpaged.
const LONGEST_REPLY: usize = 256 << 20;
const JSON: &str = "application/json";

pub struct ConductorApi {
    client: Client,
    root: Url,
    /// For every call but a start.
    timeout: Duration,
    login: Option<(String, String)>,
    /// Nothing until it has logged in, and then nothing inside if the server has no login.
    token: Mutex<Option<Option<String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Execution {
    pub workflow_id: String,
    pub status: String,
    pub reason_for_incompletion: Option<String>,
    pub input: Option<Injected>,
    pub output: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
pub(super) struct Injected {
    #[serde(rename = "_executionId", default)]
    pub run: Value,
    #[serde(rename = "_executedTime", default)]
    pub sent_at: Value,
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
        let client = client_builder().build().map_err(|error| Invalid::new(explain(&error)))?;
        Ok(ConductorApi { client, root, timeout, login: settings.login.clone(), token: Mutex::new(None) })
    }

    /// `path` follows `/api`, a segment at a time. Returns the reply's body.
    pub async fn call(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<&str>,
    ) -> Result<Vec<u8>, ConductorError> {
        self.send_logged_in(|| self.short_request(method.clone(), path, body).query(query)).await
    }

    /// Starts a workflow, with no time-out of its own: await it under `wait`.
    pub(super) async fn start(
        &self,
        body: &str,
        trace: Option<&str>,
        wait: &Wait<'_>,
    ) -> Result<Vec<u8>, ConductorError> {
        self.send_logged_in(|| {
            let request = self.request(Method::POST, &["workflow"]).header(CONTENT_TYPE, JSON);
            trace
                .iter()
                .fold(request, |request, &trace| request.header(TRACEPARENT, trace))
                .body(wait.body(body.to_owned()))
        })
        .await
    }

    /// The workflows of one name that have this correlation id, ended or not.
    pub(super) async fn correlated(
        &self,
        name: &str,
        correlation_id: &str,
    ) -> Result<impl Iterator<Item = Execution> + use<>, ConductorError> {
        let (query, ids) =
            ([("includeClosed", "true"), ("includeTasks", "false")], json!([correlation_id]).to_string());
        let reply = self.call(Method::POST, &["workflow", name, "correlated"], &query, Some(&ids)).await?;
        Ok(serde_json::from_slice::<HashMap<String, Vec<Execution>>>(&reply)?.into_values().flatten())
    }

    pub async fn get<T: serde::de::DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<T, ConductorError> {
        Ok(serde_json::from_slice(&self.call(Method::GET, path, query, None).await?)?)
    }

    async fn send_logged_in(&self, request: impl Fn() -> RequestBuilder) -> Result<Vec<u8>, ConductorError> {
        let token = self.token(None).await?;
        match self.send(request(), token.as_deref()).await {
            Err(error)
                if self.login.is_some()
                    && matches!(error.status(), Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) =>
            {
                let token = self.token(Some(token)).await?;
                self.send(request(), token.as_deref()).await
            }
            result => result,
        }
    }

    /// Logs in if it has not, or if what it has, be that no token, was just `refused`.
    async fn token(&self, refused: Option<Option<String>>) -> Result<Option<String>, ConductorError> {
        let Some((id, secret)) = &self.login else { return Ok(None) };
        let mut known = self.token.lock().await;
        if known.is_none() || *known == refused {
            let credentials = json!({ "keyId": id, "keySecret": secret }).to_string();
            *known =
                Some(match self.send(self.short_request(Method::POST, &["token"], Some(&credentials)), None).await {
                    Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => None,
                    reply => serde_json::from_slice::<Value>(&reply?)?["token"].as_str().map(str::to_owned),
                });
        }
        Ok(known.clone().flatten())
    }

    fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.root.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").extend(path);
        self.client.request(method, url)
    }

    fn short_request(&self, method: Method, path: &[&str], body: Option<&str>) -> RequestBuilder {
        let request = self.request(method, path).timeout(self.timeout);
        match body {
            Some(body) => request.header(CONTENT_TYPE, JSON).body(body.to_owned()),
            None => request,
        }
    }

    async fn send(&self, mut request: RequestBuilder, token: Option<&str>) -> Result<Vec<u8>, ConductorError> {
        if let Some(token) = token {
            request = request.header("x-authorization", token);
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
        let secrets = self.login.iter().map(|(_, secret)| &**secret).chain(token).map(str::to_owned);
        let message = without_secrets(said.unwrap_or(&String::from_utf8_lossy(&body)), &Vec::from_iter(secrets));
        Err(ConductorError::Status { status, headers, message, is_own })
    }
}
