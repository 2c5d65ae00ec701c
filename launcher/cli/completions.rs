//! `rcx completions`

use std::process::ExitCode;

use clap_complete::Shell;

use crate::base::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::public_command(), "rcx", &mut script);
    super::print_whole(&script)
}
