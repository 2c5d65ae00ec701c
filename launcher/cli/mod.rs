//! The command line: one file per subcommand.
//!
//! Each has a clap `Args` and `pub fn main(args: Args) -> Result<ExitCode>`.

mod cc;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::error::Result;

#[derive(Parser)]
#[command(name = "rcx", version, about, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compile a C program with rcx's headers and library
    Cc(cc::Args),
}

pub fn run() -> Result<ExitCode> {
    match Cli::parse().command {
        Command::Cc(args) => cc::main(args),
    }
}
