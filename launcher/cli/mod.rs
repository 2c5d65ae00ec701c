//! The command line: one file of flags for each subcommand, which calls into `head` or `tools`.
//!
//! Each has a clap `Args` and `pub fn main(args: Args) -> Result<ExitCode>`.

mod attach;
mod bench;
mod cc;
mod completions;
mod examples;
mod health;
mod logs;
mod manual;
mod run;
mod status;
mod stop;
mod topo;
mod tune;
mod wait;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::base::error::Result;
use crate::head::handover;
use crate::registry::heads::{Forwarding, RemoteHead};
use crate::tools::algo;

#[derive(Parser)]
#[command(name = "rcx", version, about, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a job on this machine or on many
    Run(Box<run::Args>),
    /// Check the hosts, their GPUs and the links between them
    Health(Box<health::Args>),
    /// Show what the hosts have, and the algorithm directory that it selects
    Topo(Box<topo::Args>),
    /// Time the algorithms on your hosts, and save the fastest for later jobs
    Tune(Box<tune::Args>),
    /// Show what each rank of a job is doing
    Status(status::Args),
    /// Print a detached job's output
    Logs(logs::Args),
    /// Show a job's output from now on, and type to its ranks
    Attach(attach::Args),
    /// Wait until a job has ended, and exit with its code
    Wait(wait::Args),
    /// Stop a job, and wait until it has ended
    Stop(stop::Args),
    /// Check, write, list and draw algorithms
    Algo(algo::Args),
    /// Time a collective, and check its results
    Bench(Box<bench::Args>),
    /// Compile a C program with rcx's headers and library
    Cc(cc::Args),
    /// Print a script that completes rcx's commands and flags in a shell
    Completions(completions::Args),
    /// Print the manual page
    Manual,
    #[command(hide = true)]
    TuneRank(Box<tune::Args>),
    #[command(hide = true)]
    Relay,
    #[command(hide = true)]
    HealthWorker,
    #[command(hide = true)]
    Dial { addresses: Vec<std::net::SocketAddr> },
    #[command(hide = true)]
    BenchRank(Box<bench::Args>),
    #[command(hide = true)]
    Probe,
    #[command(hide = true)]
    Listen,
    #[command(hide = true)]
    TakeOver,
    #[command(hide = true)]
    UsedHosts,
}

impl Command {
    fn awaits_end(&self) -> bool {
        matches!(
            self,
            Self::Wait(_)
                | Self::Stop(_)
                | Self::Attach(_)
                | Self::Logs(logs::Args { follow: true, .. })
        )
    }

    /// If the command is about a job that has a `--head`: that head, which is to run it.
    fn remote_head(&self) -> Option<(RemoteHead, Forwarding)> {
        let (job, forwarding) = match self {
            Self::Status(args) => (args.job.as_ref()?, Forwarding::Plain),
            Self::Logs(args) => (&args.job, Forwarding::Plain),
            Self::Stop(args) => (&args.job, Forwarding::Plain),
            Self::Attach(args) => (&args.job, Forwarding::WithInput),
            Self::Wait(args) => (&args.job, Forwarding::Repeated),
            _ => return None,
        };
        Some((RemoteHead::find(job)?, forwarding))
    }
}

pub fn command() -> clap::Command {
    examples::attach(Cli::command())
}

/// The command without its hidden subcommands, which only rcx itself runs.
fn public_command() -> clap::Command {
    let whole = command();
    clap::Command::new("rcx")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommand_required(true)
        .subcommands(whole.get_subcommands().filter(|it| !it.is_hide_set()).cloned())
}

fn parse(rcx: clap::Command, arguments: &[OsString]) -> Command {
    let cli = Cli::from_arg_matches(&rcx.get_matches_from(arguments));
    cli.unwrap_or_else(|error| error.exit()).command
}

pub fn run() -> Result<ExitCode> {
    // Every host waits for its agent, and building all subcommands' flags takes about a millisecond.
    if std::env::args_os().skip(1).eq(["agent"]) {
        return crate::agent::main();
    }
    let rcx = command();
    let arguments = crate::spec::expand(std::env::args_os(), &rcx)?;
    let command = parse(rcx, &arguments);
    if let Some((head, forwarding)) = command.remote_head() {
        let code = head.forward(forwarding)?;
        let code = if command.awaits_end() { handover::fetch_results(head, code)? } else { code };
        return Ok(code.into());
    }
    match command {
        Command::Run(args) => run::main(*args, arguments),
        Command::Probe => handover::probe(),
        Command::UsedHosts => handover::used_hosts(),
        Command::Listen => crate::remote::listener::main(),
        Command::TakeOver => run::take_over(),
        Command::Status(args) => status::main(args),
        Command::Logs(args) => logs::main(args),
        Command::Attach(args) => attach::main(args),
        Command::Wait(args) => wait::main(args),
        Command::Stop(args) => stop::main(args),
        Command::Dial { addresses } => crate::remote::dial(addresses),
        Command::Relay => crate::remote::relay(),
        Command::Health(args) => health::main(*args),
        Command::HealthWorker => crate::agent::checks::worker_main(),
        Command::Topo(args) => topo::main(*args),
        Command::Tune(args) => tune::main(*args),
        Command::TuneRank(args) => tune::rank(*args),
        Command::Algo(args) => algo::main(args),
        Command::Bench(args) => bench::main(*args),
        Command::BenchRank(args) => bench::rank(*args),
        Command::Cc(args) => cc::main(args),
        Command::Completions(args) => completions::main(args),
        Command::Manual => manual::main(),
    }
}
