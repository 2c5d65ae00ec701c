//! `rcx stop`

use std::process::ExitCode;

use nix::sys::signal::Signal;

use crate::error::{Error, Result, code};
use crate::jobs::{self, Line, Name, detach};
use crate::message;

#[derive(clap::Args)]
pub struct Args {
    /// The job's name
    job: Name,
    /// Kill the ranks at once, without the grace
    #[arg(long)]
    kill: bool,
}

pub fn main(Args { job, kill }: Args) -> Result<ExitCode> {
    match Line::open(&job) {
        Some(line) => line
            .stop(if kill { Signal::SIGQUIT } else { Signal::SIGTERM })
            .map_err(|error| Error::new(code::FAILED, format!("cannot stop {job}: {error}")))?,
        None if detach::directory(&job).is_some() => message::say(format!("{job} is not running")),
        None => return Err(jobs::unknown(&job)),
    }
    Ok(ExitCode::SUCCESS)
}
