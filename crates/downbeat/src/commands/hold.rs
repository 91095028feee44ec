//! `downbeat hold` and `release`.

use anyhow::Result;
use reqwest::Method;
use serde_json::json;

use super::listing::print_result;
use crate::client::Client;

pub async fn set(client: &Client, on_hold: bool) -> Result<()> {
    let (route, text) = match on_hold {
        true => ("hold", "Every start is on hold, on every node, until `downbeat release`."),
        false => ("release", "Released. Slots that passed meanwhile follow each schedule's catchup rule."),
    };
    client.call(Method::POST, &[route]).await?;
    print_result(client, &json!({"onHold": on_hold}), text);
    Ok(())
}
