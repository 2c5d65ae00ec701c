//! `rcx stop`

use std::process::ExitCode;

use crate::error::Result;
use crate::jobs::{self, Line, Name, detach, request};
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
        Some(line) => line.stop(if kill { request::KILL } else { request::STOP }),
        None if detach::directory(&job).is_some() => message::say(format!("{job} is not running")),
        None => return Err(jobs::unknown(&job)),
    }
    Ok(ExitCode::SUCCESS)
}
