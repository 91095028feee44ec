//! Starts workflows on time or on events.

mod access;
mod admission;
mod api;
mod app;
mod cli;
mod client;
mod commands;
mod conductor_api;
mod config;
mod console;
mod files;
mod layout;
mod logging;
mod offload;
mod problem;
mod serve;
mod terminal;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::Cli::read().run()
}
