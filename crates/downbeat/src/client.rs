//! How the commands talk to a server.

use std::error::Error;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Certificate, Method, RequestBuilder, StatusCode};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use url::Url;

use crate::access::is_loopback;
use crate::api::request::LARGEST_PAGE;
use crate::api::views::List;
use crate::problem::Problem;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough for the largest apply.
const REPLY_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a request is sent again to a server that is busy with other large ones.
const BUSY_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ClientOptions {
    /// Where Downbeat is listening
    #[arg(long, global = true, env = "DOWNBEAT_SERVER", value_name = "URL", default_value = "http://127.0.0.1:8080")]
    #[arg(hide_env_values = true)]
    pub server: String,
    /// A token that the server knows
    #[arg(long, global = true, env = "DOWNBEAT_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Also trust the certificates in this PEM file
    #[arg(long, global = true, env = "DOWNBEAT_CA_FILE", value_name = "FILE", hide_env_values = true)]
    pub ca_file: Option<PathBuf>,
    /// Print JSON
    #[arg(long, short = 'j', global = true)]
    pub json: bool,
}

pub struct Client {
    http: reqwest::Client,
    server: Url,
    has_token: bool,
    /// The user asked for JSON.
    pub json: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// No reply came, or none that Downbeat would give.
    #[error("{0}")]
    Unreachable(String),
    #[error("{}{advice}", .problem.detail)]
    Refused { problem: Problem, advice: &'static str },
}

impl ClientError {
    pub fn status(&self) -> Option<u16> {
        if let ClientError::Refused { problem, .. } = self { Some(problem.status) } else { None }
    }
}

/// A path is the segments below `/api/v1`. They are escaped here, so any name can be one.
impl Client {
    pub fn new(options: &ClientOptions) -> Result<Client> {
        let server = server_url(&options.server)?;
        let token = options.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let mut headers = HeaderMap::new();
        if let Some(token) = token {
            let mut value = HeaderValue::from_str(&format!("Bearer {token}")).context("the token cannot be sent")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut builder = reqwest::Client::builder()
            .default_headers(headers)
            .user_agent(concat!("downbeat/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REPLY_TIMEOUT);
        if server.host().is_some_and(|host| is_loopback(&host)) {
            builder = builder.no_proxy();
        }
        if let Some(file) = &options.ca_file {
            let pem = std::fs::read(file).with_context(|| format!("--ca-file {} cannot be read", file.display()))?;
            let certificates = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
            let certificates = certificates.with_context(|| format!("{} holds no PEM certificate", file.display()))?;
            builder = builder.tls_certs_merge(certificates);
        }
        Ok(Client { http: builder.build()?, server, has_token: token.is_some(), json: options.json })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, ClientError> {
        self.send(self.request(Method::GET, path)).await
    }

    pub async fn query<T: DeserializeOwned>(&self, path: &[&str], query: &impl Serialize) -> Result<T, ClientError> {
        self.send(self.request(Method::GET, path).query(query)).await
    }

    /// Nothing, if the server has no such thing.
    pub async fn find<T: DeserializeOwned>(&self, path: &[&str]) -> Result<Option<T>, ClientError> {
        match self.get(path).await {
            Err(error) if error.status() == Some(404) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Follows a list's pages until it has `most` items. `query` must set no `limit` or `cursor`.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
        most: usize,
    ) -> Result<List<T>, ClientError> {
        let mut items = Vec::new();
        let next = self.pages(path, query, most, |page| items.extend(page)).await?;
        Ok(List { items, next })
    }

    /// As [`Client::list`], a page at a time. Returns the cursor at which it stopped, if the list goes on.
    pub async fn pages<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
        mut most: usize,
        mut take: impl FnMut(Vec<T>),
    ) -> Result<Option<String>, ClientError> {
        let mut cursor = None;
        loop {
            let request = self.request(Method::GET, path).query(query).query(&[("limit", most.min(LARGEST_PAGE))]);
            let List { items, next } = self.send(request.query(&[("cursor", cursor)])).await?;
            most = most.saturating_sub(items.len());
            cursor = next;
            take(items);
            if cursor.is_none() || most == 0 {
                return Ok(cursor);
            }
        }
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T, ClientError> {
        self.send(self.request(Method::POST, path).json(body)).await
    }

    /// A request with no body and no result of interest.
    pub async fn call(&self, method: Method, path: &[&str]) -> Result<(), ClientError> {
        self.send::<IgnoredAny>(self.request(method, path)).await?;
        Ok(())
    }

    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.request_to(method, "v1", path)
    }

    /// A request to Conductor's API, below `/api/scheduler`.
    pub fn scheduler_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.request_to(method, "scheduler", path)
    }

    /// An empty reply reads as `null`.
    pub async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, ClientError> {
        let response = request.send().await.map_err(|error| self.unreachable(&error))?;
        let status = response.status();
        let body = response.bytes().await.map_err(|error| self.unreachable(&error))?;
        if !status.is_success() {
            return Err(self.refusal(status, &body));
        }
        serde_json::from_slice(if body.is_empty() { b"null" } else { &body }).map_err(|error| {
            ClientError::Unreachable(format!(
                "the reply from {} is not one that this release of Downbeat knows: {error}\n{CHECK_SERVER}",
                self.shown_server()
            ))
        })
    }

    /// As [`Client::send`], and again for as long as the reply is 429, which means that nothing was done.
    pub async fn send_when_admitted<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, ClientError> {
        let began = Instant::now();
        while let Some(attempt) = request.try_clone().filter(|_| began.elapsed() < BUSY_TIMEOUT) {
            match self.send(attempt).await {
                Err(error) if error.status() == Some(429) => {
                    tokio::time::sleep(Duration::from_millis(rand::random_range(1000..2000))).await;
                }
                result => return result,
            }
        }
        self.send(request).await
    }

    fn request_to(&self, method: Method, api: &str, path: &[&str]) -> RequestBuilder {
        let escape = |segment: &&str| percent_encoding::utf8_percent_encode(segment, SEGMENT).to_string();
        let path: Vec<String> = path.iter().map(escape).collect();
        let mut url = self.server.clone();
        url.set_path(&format!("{}/api/{api}/{}", self.server.path().trim_end_matches('/'), path.join("/")));
        self.http.request(method, url)
    }

    /// Without any password.
    pub fn shown_server(&self) -> String {
        format!("{}{}", self.server.origin().ascii_serialization(), self.server.path().trim_end_matches('/'))
    }

    fn unreachable(&self, error: &reqwest::Error) -> ClientError {
        let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
        let (server, cause) = (self.shown_server(), causes.last().map(ToString::to_string).unwrap_or_default());
        ClientError::Unreachable(match error.is_connect() {
            true if cause.contains("certificate") => format!(
                "the certificate of {server} is not trusted: {cause}\nIf it is from your own authority, pass that with --ca-file."
            ),
            true => format!(
                "cannot reach Downbeat at {server}: {cause}\n\
                 Start it with `downbeat serve`, or say where it is with --server or DOWNBEAT_SERVER."
            ),
            false => {
                format!("no reply came from {server}: {cause}\nA change may or may not have been made. {CHECK_SERVER}")
            }
        })
    }

    fn refusal(&self, status: StatusCode, body: &[u8]) -> ClientError {
        #[derive(serde::Deserialize)]
        struct SchedulerError {
            message: String,
        }
        let of_scheduler = |_| {
            serde_json::from_slice(body).map(|SchedulerError { message }| Problem {
                status: status.as_u16(),
                title: status.to_string(),
                detail: message,
                errors: Vec::new(),
            })
        };
        let Ok(problem) = serde_json::from_slice::<Problem>(body).or_else(of_scheduler) else {
            let server = self.shown_server();
            return ClientError::Unreachable(format!(
                "{server} answered {status}, and not as Downbeat does\n{CHECK_SERVER}"
            ));
        };
        let advice = match status {
            StatusCode::UNAUTHORIZED if self.has_token => "\nCheck the value of --token or DOWNBEAT_TOKEN.",
            StatusCode::UNAUTHORIZED => "\nPass one with --token or DOWNBEAT_TOKEN.",
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                "\nSee `downbeat status`, and try again."
            }
            _ => "",
        };
        ClientError::Refused { problem, advice }
    }
}

const CHECK_SERVER: &str = "Check --server or DOWNBEAT_SERVER, its http or https, and any proxy in between.";
const SEGMENT: &percent_encoding::AsciiSet = &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Also takes what `--listen` does, and the address with `/api` that Conductor's tools are given.
fn server_url(text: &str) -> Result<Url> {
    let text = text.trim().trim_end_matches('/');
    let text = text.strip_suffix("/api").filter(|rest| !rest.ends_with('/')).unwrap_or(text);
    let url = Url::parse(&if text.contains("://") { text.to_owned() } else { format!("http://{text}") });
    url.ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
        anyhow!("--server or DOWNBEAT_SERVER is not an http or https address; write it like http://127.0.0.1:8080")
    })
}
