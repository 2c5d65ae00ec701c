//! The `rcx` command.

mod cache;
mod cli;
mod embedded;
mod error;
mod job;
mod message;
mod reach;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        message::say(&error);
        ExitCode::from(error.code())
    })
}
