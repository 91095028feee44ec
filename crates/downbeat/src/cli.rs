//! The top of the command line.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::config::ServeArgs;
use crate::{commands, serve, terminal};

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
    /// Exits if the command line is wrong. clap's errors repeat an argument as it is, escape sequences included.
    pub fn read() -> Cli {
        Cli::try_parse().unwrap_or_else(|error| {
            let is_inert = |argument: &str| terminal::inert(argument) == argument;
            if std::env::args_os().all(|argument| is_inert(&argument.to_string_lossy())) {
                error.exit();
            }
            error.to_string().lines().for_each(terminal::note);
            std::process::exit(error.exit_code())
        })
    }

    pub fn run(self) -> ExitCode {
        match self.command {
            Command::Serve(arguments) => serve::run(&arguments),
            Command::Other(command) => command.run(),
        }
    }
}
