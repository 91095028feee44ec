//! How a command ends. Scripts rely on these codes; 2, for a wrong command line, is clap's.

use std::process::ExitCode;

use crate::client::ClientError;
use crate::files::{Fault, Faults};
use crate::terminal::{self, words::counted};

const FAILED: u8 = 1;
const NOT_FOUND: u8 = 3;
const UNAVAILABLE: u8 = 4;
const NOT_ALLOWED: u8 = 5;

/// Prints the error, if there is one.
pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    match error.downcast_ref() {
        Some(Faults(faults)) => {
            faults.iter().for_each(terminal::error);
            if faults.len() > 1 {
                terminal::note(counted(faults.len(), "error"));
            }
        }
        None => terminal::error(format!("{error:#}")),
    }
    ExitCode::from(match error.downcast_ref().map(ClientError::status) {
        Some(Some(404)) => NOT_FOUND,
        Some(Some(401 | 403)) => NOT_ALLOWED,
        Some(None | Some(429 | 500..)) => UNAVAILABLE,
        _ => FAILED,
    })
}

/// Does something to each of several things. A refusal of one does not stop the rest, and the last is the result.
pub async fn for_each<T>(
    things: impl IntoIterator<Item = T>,
    mut act: impl AsyncFnMut(T) -> Result<(), ClientError>,
) -> anyhow::Result<()> {
    let mut last_refusal = None;
    for thing in things {
        let Err(error) = act(thing).await else { continue };
        let concerns_all = !matches!(error.status(), Some(400 | 403 | 404 | 409));
        last_refusal.replace(error).iter().for_each(terminal::error);
        if concerns_all {
            break;
        }
    }
    last_refusal.map_or(Ok(()), |error| Err(error.into()))
}

pub fn report_notes(passed_over: &[Fault], warnings: impl IntoIterator<Item = Fault>) {
    passed_over.iter().for_each(|file| terminal::note(format!("note: {}", file.headline())));
    warnings.into_iter().for_each(terminal::warn);
}
