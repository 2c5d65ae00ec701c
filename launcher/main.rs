//! The `rcx` command. One binary is the head, the agent and every tool; docs/architecture.md shows
//! the layers.

mod agent;
mod base;
mod cli;
mod files;
mod head;
mod install;
mod protocol;
mod registry;
mod remote;
mod spec;
mod supervise;
mod tools;
mod workload;

use std::process::ExitCode;

use crate::base::log;

fn main() -> ExitCode {
    base::signals::reset_inherited();
    base::limits::guard().and_then(|()| cli::run()).unwrap_or_else(|error| {
        log::say(&error);
        ExitCode::from(error.code())
    })
}
