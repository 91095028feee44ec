//! Basic, bearer and OAuth2 client-credentials authentication.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use downbeat_core::Invalid;
use downbeat_core::expr::Datum;

use super::Line;
use super::cache::{Cache, key};
use super::message::{Draft, FORM, JSON};
use crate::error::{Fallible, Standard};
use crate::secrets::Revealed;
use crate::template::percent_encoded;
use crate::{Host, Response};

const LONGEST_TOKEN_BYTES: usize = 16 << 10;
/// For a token that comes without a lifetime, and the most for any.
const DEFAULT_LIFETIME: Duration = Duration::from_secs(60);
const LONGEST_LIFETIME: Duration = Duration::from_secs(3600);

static TOKENS: Cache<String> = Cache::new(1024);

fn at<'a>(properties: &'a Datum, path: &str) -> Option<&'a Datum> {
    path.split('.').try_fold(properties, |value, key| value.get(key)).filter(|value| !value.is_null())
}

fn text_at(properties: &Datum, path: &str) -> Fallible<String> {
    let missing = || Standard::Authentication.error(format_args!("the credentials have no {path}"));
    Ok(at(properties, path).ok_or_else(missing)?.to_text().into())
}

/// Refuses the OAuth2 settings that the runner does not have. The first of each list is the default.
pub fn check_oauth2(properties: &Datum) -> Result<(), Invalid> {
    let choices: [(&str, &[&str]); 3] = [
        ("grant", &["client_credentials"]),
        ("client.authentication", &["client_secret_post", "client_secret_basic", "none"]),
        ("request.encoding", &[FORM, JSON]),
    ];
    choices.into_iter().try_for_each(|(path, known)| match at(properties, path).map(Datum::to_text) {
        Some(chosen) if !known.contains(&&*chosen) => {
            let error = Invalid::new(format!("the built-in runner's OAuth2 does not have {chosen:?}"));
            Err(error.fix(format!("use {}", known.join(" or "))).within(path))
        }
        _ => Ok(()),
    })
}

fn token_request(properties: &Datum) -> Fallible<(Draft, Option<String>)> {
    check_oauth2(properties).map_err(|error| Standard::Configuration.error(error))?;
    let setting = |path, default: &str| text_at(properties, path).unwrap_or_else(|_| default.into());
    let (authority, endpoint) = (text_at(properties, "authority")?, setting("endpoints.token", "/oauth2/token"));
    let relative = || format!("{}/{}", authority.trim_end_matches('/'), endpoint.trim_start_matches('/'));
    let mut draft = Draft::new("POST", if endpoint.contains("://") { endpoint.clone() } else { relative() });
    draft.set_header("Content-Type", &setting("request.encoding", FORM));
    draft.set_header("Accept", JSON);

    let (id, secret) = (text_at(properties, "client.id")?, text_at(properties, "client.secret"));
    let (mut fields, mut basic) = (vec![("grant_type", "client_credentials".to_owned())], None);
    match setting("client.authentication", "").as_str() {
        "client_secret_basic" => {
            basic = Some(STANDARD.encode(format!("{}:{}", percent_encoded(&id), percent_encoded(&secret?))))
        }
        "none" => fields.push(("client_id", id)),
        _ => fields.extend([("client_id", id), ("client_secret", secret?)]),
    }
    for (list, field) in [("scopes", "scope"), ("audiences", "audience")] {
        let Some(words) = at(properties, list) else { continue };
        let words: Vec<_> =
            words.as_array().unwrap_or(std::slice::from_ref(words)).iter().map(Datum::to_text).collect();
        fields.push((field, words.join(" ")));
    }
    draft.set_body(&Datum::object(fields.into_iter().map(|(name, value)| (name, value.into()))))?;
    Ok((draft, basic))
}

impl<H: Host> Line<'_, H> {
    /// Sends a request with the credentials of `policy`, which is `{scheme: properties}` or null.
    pub(super) async fn send_as(
        &mut self,
        draft: &mut Draft,
        carries: &[usize],
        policy: &Revealed,
    ) -> Fallible<Response> {
        let Some((scheme, properties)) = policy.value.as_object().and_then(|policy| policy.first()) else {
            return self.send(draft, carries).await;
        };
        let (prefix, credential) = match &**scheme {
            "basic" => {
                let pair = format!("{}:{}", text_at(properties, "username")?, text_at(properties, "password")?);
                ("Basic", STANDARD.encode(pair))
            }
            "bearer" => {
                ("Bearer", properties.as_str().map_or_else(|| text_at(properties, "token"), |token| Ok(token.into()))?)
            }
            _ => return Box::pin(self.send_with_token(draft, carries, properties, &policy.carries)).await,
        };
        draft.set_header("Authorization", &format!("{prefix} {credential}"));
        if !policy.carries.is_empty() {
            self.derived.push(credential);
        }
        self.send(draft, &[carries, &policy.carries].concat()).await
    }

    /// A cached token may have been revoked, so a request that is refused with one goes once more, with a new one.
    async fn send_with_token(
        &mut self,
        draft: &mut Draft,
        carries: &[usize],
        properties: &Datum,
        policy_carries: &[usize],
    ) -> Fallible<Response> {
        let (key, mut is_new) = (key(&[properties]), false);
        loop {
            let fetch = async {
                is_new = true;
                self.fetch_token(properties, policy_carries).await
            };
            let token = TOKENS.get(key, self.host.now(), fetch).await?;
            draft.set_header("Authorization", &format!("Bearer {token}"));
            self.derived.push(token);
            let response = self.send(draft, &[carries, policy_carries].concat()).await?;
            if response.status != 401 {
                return Ok(response);
            }
            TOKENS.forget(key);
            if std::mem::replace(&mut is_new, true) {
                return Ok(response);
            }
        }
    }

    async fn fetch_token(&self, properties: &Datum, carries: &[usize]) -> Fallible<(String, Duration)> {
        let (mut draft, basic) = token_request(properties)?;
        basic.iter().for_each(|basic| draft.set_header("Authorization", &format!("Basic {basic}")));
        let line = Line { derived: self.derived.iter().cloned().chain(basic).collect(), ..*self };
        let response = line.send(&draft, carries).await?;
        if !(200..300).contains(&response.status) {
            let refusal = line.refusal(&draft, &response);
            let is_denial = matches!(response.status, 400 | 401 | 403);
            return Err(if is_denial {
                Standard::Authentication.error(refusal.detail.unwrap_or_default())
            } else {
                refusal
            });
        }
        let reply = Datum::parse(&String::from_utf8_lossy(&response.body)).unwrap_or_default();
        let token =
            reply.get("access_token").and_then(Datum::as_str).filter(|token| token.len() <= LONGEST_TOKEN_BYTES);
        let token = token.ok_or_else(|| {
            Standard::Authentication.error(format_args!("{} gave no usable access_token", line.name(&draft)))
        })?;
        let seconds = reply.get("expires_in").and_then(|seconds| seconds.to_text().parse().ok());
        // It is renewed a little early, so that none expires on its way.
        let lifetime =
            seconds.map_or(DEFAULT_LIFETIME, |seconds| Duration::from_secs(seconds).min(LONGEST_LIFETIME) * 9 / 10);
        Ok((token.into(), lifetime))
    }
}
