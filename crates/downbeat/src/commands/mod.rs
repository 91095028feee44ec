//! Every command but `serve`.

mod apply;
mod arguments;
mod audit;
mod calendar;
mod copy;
mod event;
mod exit;
mod hold;
mod import;
mod listing;
mod preview;
mod runs;
mod schedule;
mod status;
mod validate;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, CommandFactory, Subcommand};
use clap_complete::Shell;
use downbeat_core::definition;

use crate::cli::Cli;
use crate::client::{Client, ClientOptions};
use crate::terminal;

/// How often a command that waits asks again.
const POLL: Duration = Duration::from_millis(300);

#[derive(Subcommand)]
pub enum Command {
    /// Show whether anything stands in the way of runs, and what is failing
    Status(Online<status::ShowStatus>),
    /// Check files and folders of definitions (needs no server)
    Validate(Offline<validate::Validate>),
    /// Show when a file or a cron expression would run (needs no server)
    Preview(Offline<preview::Preview>),
    /// Save files and folders of definitions: all of them, or none
    Apply(Online<apply::Apply>),
    /// List, show, save, pause, run and backfill schedules
    #[command(alias = "schedules")]
    Schedule(Group<schedule::Schedule>),
    /// List, follow, show, retry and cancel runs
    Runs(Group<runs::Runs>),
    /// Send events, and see what became of them
    #[command(alias = "events")]
    Event(Group<event::Event>),
    /// List and delete calendars
    #[command(alias = "calendars")]
    Calendar(Group<calendar::Calendar>),
    /// Copy Conductor's schedules, and take over from its scheduler
    Import(Online<import::Import>),
    /// List who changed what
    Audit(Online<audit::Audit>),
    /// Hold every start, on every node
    Hold(ClientOptions),
    /// Let starts go again, after a hold or `serve --paused`
    Release(ClientOptions),
    /// Copy a store, as of one moment, to a new file. A server may be running on it
    Backup(Offline<copy::Backup>),
    /// Move a store to PostgreSQL, or back. No server may be running on either
    Migrate(Offline<copy::Migrate>),
    /// Print the JSON Schema of definitions, for editors
    Schema,
    /// Print a script that completes these commands in a shell
    Completions { shell: Shell },
}

#[derive(Args)]
pub struct Offline<T: Args> {
    #[command(flatten)]
    arguments: T,
    /// Print JSON
    #[arg(long, short)]
    json: bool,
}

#[derive(Args)]
pub struct Online<T: Args> {
    #[command(flatten)]
    arguments: T,
    #[command(flatten)]
    options: ClientOptions,
}

#[derive(Args)]
#[command(arg_required_else_help = true)]
pub struct Group<T: Subcommand> {
    #[command(subcommand)]
    command: T,
    #[command(flatten)]
    options: ClientOptions,
}

impl Command {
    pub fn run(self) -> ExitCode {
        exit::exit_code(match self {
            Command::Status(Online { arguments, options }) => {
                online(&options, async |client| status::run(client, arguments).await)
            }
            Command::Validate(Offline { arguments, json }) => arguments.run(json),
            Command::Preview(Offline { arguments, json }) => arguments.run(json),
            Command::Apply(Online { arguments, options }) => {
                online(&options, async |client| arguments.run(client).await)
            }
            Command::Schedule(Group { command, options }) => online(&options, async |client| command.run(client).await),
            Command::Runs(Group { command, options }) => online(&options, async |client| command.run(client).await),
            Command::Event(Group { command, options }) => online(&options, async |client| command.run(client).await),
            Command::Calendar(Group { command, options }) => online(&options, async |client| command.run(client).await),
            Command::Audit(Online { arguments, options }) => {
                online(&options, async |client| arguments.run(client).await)
            }
            Command::Import(Online { arguments, options }) => {
                online(&options, async |client| arguments.run(client).await)
            }
            Command::Hold(options) => online(&options, async |client| hold::set(client, true).await),
            Command::Release(options) => online(&options, async |client| hold::set(client, false).await),
            Command::Backup(Offline { arguments, json }) => arguments.run(json),
            Command::Migrate(Offline { arguments, json }) => arguments.run(json),
            Command::Schema => {
                terminal::print_verbatim(definition::SCHEMA);
                Ok(())
            }
            Command::Completions { shell } => completions(shell),
        })
    }
}

fn online(options: &ClientOptions, command: impl AsyncFnOnce(&Client) -> Result<()>) -> Result<()> {
    let client = Client::new(options)?;
    block_on(command(&client))
}

fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

/// Through a buffer, because the generator panics on a closed pipe.
fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "downbeat", &mut script);
    terminal::print_verbatim(str::from_utf8(&script)?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Cli::command().debug_assert();
    }
}
