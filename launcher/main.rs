//! The `rcx` command.

mod cli;
mod embedded;
mod error;
mod message;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        message::say(&error);
        ExitCode::from(error.code())
    })
}
