//! The flags of `rcx status`. `tools::status` does the work.

use std::process::ExitCode;

use crate::base::error::Result;
use crate::registry::Name;
use crate::tools::status;

#[derive(clap::Args)]
pub struct Args {
    /// The job's name [default: all of your jobs on this machine]
    pub job: Option<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show where each rank is in its code: equal stacks grouped, the odd ones first
    #[arg(long)]
    stacks: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    status::print(args.job.as_ref(), args.json, args.stacks)
}
