//! Sends a long JSON array a part at a time, so that it is never whole in memory.

use std::io;
use std::pin::pin;

use actix_web::http::header::ContentType;
use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use futures::{Stream, StreamExt, stream};
use serde::Serialize;
use tokio::sync::mpsc;

use super::pace::{Pace, STEP_BYTES};
use crate::access::app_of;
use crate::problem::Problem;

/// JSON that is `head`, an array of the items of all `pages`, and `tail`.
pub struct JsonList<Pages, Item, View> {
    pub head: String,
    pub pages: Pages,
    /// Called on a blocking thread.
    pub view: fn(Item) -> View,
    pub tail: &'static str,
}

/// The request's permits are kept until the list is sent, or until the client has read it too slowly.
pub fn stream_list<Pages, Item, View>(request: HttpRequest, list: JsonList<Pages, Item, View>) -> HttpResponse
where
    Pages: Stream<Item = Result<Vec<Item>, Problem>> + 'static,
    Item: Send + 'static,
    View: Serialize + 'static,
{
    let (sender, mut receiver) = mpsc::channel(1);
    // actix stops polling a body that the client does not read, so only another task can time it out.
    let sending = actix_web::rt::spawn(async move {
        let sent = Sender { sender, pace: Pace::new(app_of(&request).admission.timeout) }.send_list(list).await;
        drop(request);
        sent
    });
    // An error closes the connection, so that the client does not take a part for the whole.
    let failure = stream::once(sending).filter_map(async |sent| sent.unwrap_or_else(|error| Err(error.into())).err());
    let parts = stream::poll_fn(move |context| receiver.poll_recv(context));
    HttpResponse::Ok().content_type(ContentType::json()).streaming(parts.map(Ok).chain(failure.map(Err)))
}

struct Sender {
    sender: mpsc::Sender<Bytes>,
    pace: Pace,
}

impl Sender {
    async fn send_list<Item: Send + 'static, View: Serialize + 'static>(
        mut self,
        JsonList { head, pages, view, tail }: JsonList<impl Stream<Item = Result<Vec<Item>, Problem>>, Item, View>,
    ) -> io::Result<()> {
        self.send(format!("{head}[").as_bytes()).await?;
        let (mut pages, mut is_first) = (pin!(pages), true);
        while let Some(page) = pages.next().await {
            let page = page.map_err(io::Error::other)?;
            if page.is_empty() {
                continue;
            }
            let array = web::block(move || serde_json::to_vec(&Vec::from_iter(page.into_iter().map(view))));
            let mut array = array.await.map_err(io::Error::other)??;
            // Each page continues the array that `head` opened.
            array[0] = b',';
            self.send(&array[usize::from(is_first)..array.len() - 1]).await?;
            is_first = false;
        }
        self.send(format!("]{tail}").as_bytes()).await
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        for part in bytes.chunks(STEP_BYTES) {
            self.pace.restart_step();
            // A slice would keep its whole page in memory after a timeout.
            let sent = self.sender.send_timeout(Bytes::copy_from_slice(part), self.pace.time_left()).await;
            sent.map_err(|_| io::Error::other("the client stopped reading the reply"))?;
        }
        Ok(())
    }
}
