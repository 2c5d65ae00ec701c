//! `rcx wait`: waits for a job's end, through the job's control socket.

use std::process::ExitCode;

use crate::base::error::Result;
use crate::registry::{JobEnd, Name};

#[derive(clap::Args)]
pub struct Args {
    /// The name of a job that is running, or that was started with --detach
    pub job: Name,
}

pub fn main(Args { job }: Args) -> Result<ExitCode> {
    JobEnd::watch(&job).code().map(ExitCode::from)
}
