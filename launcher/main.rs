//! The `rcx` command.

mod agent;
mod bench;
mod cache;
mod cli;
mod embedded;
mod environment;
mod error;
mod full_screen;
mod head;
mod health;
mod job;
mod jobs;
mod message;
mod mpi;
mod preload;
mod program;
mod protocol;
mod reach;
mod stage;
mod system;
mod topo;
mod tune;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        message::say(&error);
        ExitCode::from(error.code())
    })
}
