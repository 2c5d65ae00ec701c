//! The flags of `rcx logs`. `tools::logs` does the work.

use std::process::ExitCode;

use crate::base::error::Result;
use crate::registry::Name;
use crate::tools::logs;

#[derive(clap::Args)]
pub struct Args {
    /// The name of a job that was started with --detach
    job: Name,
    /// Keep printing until the job ends
    #[arg(long, short)]
    follow: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    logs::print(args.job, args.follow)
}
