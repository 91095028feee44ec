//! What every route can reach, as `web::Data<App>`.

use downbeat_engine::Engine;

use crate::access::Access;
use crate::admission::Admission;

pub struct App {
    pub engine: Engine,
    pub access: Access,
    pub admission: Admission,
    pub max_event_bytes: usize,
    /// The senders that the CloudEvents webhook handshake consents to.
    pub webhook_origins: Vec<String>,
}
