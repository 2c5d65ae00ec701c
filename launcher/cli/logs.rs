//! The flags of `rcx logs`. `tools::logs` does the work.

use std::process::ExitCode;

use crate::base::error::Result;
use crate::head::RankSet;
use crate::registry::Name;
use crate::tools::logs::{self, Selection};

#[derive(clap::Args)]
pub struct Args {
    /// The name of a job that was started with --detach
    pub job: Name,
    /// Keep printing until the job ends, and exit with its code
    #[arg(long, short)]
    pub follow: bool,
    /// Start with the last N lines
    #[arg(long, short = 'n', value_name = "N")]
    tail: Option<u64>,
    /// Print only these ranks' output, like 0,4-7, and rcx's own messages
    #[arg(long, value_name = "RANKS", aliases = ["rank", "show-ranks"])]
    ranks: Option<RankSet>,
}

pub fn main(Args { job, follow, tail, ranks }: Args) -> Result<ExitCode> {
    logs::print(&job, &Selection { last_lines: tail, ranks }, follow)
}
