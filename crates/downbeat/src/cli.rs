//! The top of the command line.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::ServeArgs;
use crate::{commands, serve};

/// Starts workflows on time or on events.
#[derive(Parser)]
#[command(name = "downbeat", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the scheduler, after applying the given files and folders
    Serve(ServeArgs),
    #[command(flatten)]
    Other(Box<commands::Command>),
}

impl Cli {
    pub fn run(self) -> ExitCode {
        match self.command {
            Command::Serve(arguments) => serve::run(&arguments),
            Command::Other(command) => command.run(),
        }
    }
}
