//! `rcx stop`: asks a job's head to stop, through the job's control socket.

use std::process::ExitCode;

use crate::base::error::Result;
use crate::base::log;
use crate::registry::{self, ControlClient, Name, detach, request};

#[derive(clap::Args)]
pub struct Args {
    /// The job's name
    pub job: Name,
    /// Kill the ranks at once, without the grace
    #[arg(long)]
    kill: bool,
}

pub fn main(Args { job, kill }: Args) -> Result<ExitCode> {
    match ControlClient::open(&job) {
        Some(client) => client.stop(if kill { request::KILL } else { request::STOP }),
        None if detach::directory(&job).is_some() => log::say(format!("{job} is not running")),
        None => return Err(registry::unknown(&job)),
    }
    Ok(ExitCode::SUCCESS)
}
