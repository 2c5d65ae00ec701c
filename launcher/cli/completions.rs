//! `rcx completions`: prints a shell's completion script.

use std::process::ExitCode;

use clap_complete::Shell;

use crate::base::error::Result;
use crate::base::log;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::public_command(), "rcx", &mut script);
    log::print(script).map(|()| ExitCode::SUCCESS)
}
