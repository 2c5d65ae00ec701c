//! The flags of `rcx attach`. `tools::attach` does the work.

use std::process::ExitCode;

use crate::base::error::Result;
use crate::registry::Name;
use crate::tools::attach::attach;

#[derive(clap::Args)]
pub struct Args {
    /// The name of a running job
    pub job: Name,
    /// Type only to this rank [default: whichever stops at a breakpoint, else that of --stdin]
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
}

pub fn main(Args { job, rank }: Args) -> Result<ExitCode> {
    attach(&job, rank)
}
