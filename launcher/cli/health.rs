//! The flags of `rcx health`. `tools::health` does the work.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;

use rcx_runtime::SocketConfig;

use crate::base::error::{Result, code};
use crate::base::log;
use crate::spec::{HostOptions, Timeout};
use crate::tools::health::report::{Outputs, json, text};
use crate::tools::health::{self, HealthOptions, Status, screen};

#[derive(clap::Args)]
#[command(mut_arg("host_timeout", |it| it.help("Limit for reaching a host, and for its silence [default: 8s]")))]
pub struct Args {
    #[command(flatten)]
    hosts: HostOptions,
    /// Print a plain report instead of the live screen
    #[arg(long)]
    once: bool,
    /// Print a plain report with every check of every host
    #[arg(long, short = 'v', conflicts_with = "json")]
    verbose: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write the report as one page, to share
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a host list without the failed hosts, and without the fewest others that avoid every
    /// failed link
    #[arg(long, value_name = "FILE")]
    write_hosts: Option<PathBuf>,
    /// Test longer, with more memory and between more pairs
    #[arg(long)]
    deep: bool,
    /// Leave the GPUs alone
    #[arg(long)]
    no_gpus: bool,
    /// Limit for each step of a GPU's checks [default: 30s]
    #[arg(long, value_name = "TIME")]
    gpu_timeout: Option<Timeout>,
    /// The network interface to test [default: what is proven to reach the peer]
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// The ports that the tests may listen on [default: any]
    #[arg(long, value_name = "A-B", value_parser = super::run::ports)]
    ports: Option<RangeInclusive<u16>>,
}

pub fn main(mut args: Args) -> Result<ExitCode> {
    args.hosts.host_timeout.get_or_insert(Timeout(Some(HealthOptions::HOST_TIMEOUT)));
    let (hosts, mut remote) = args.hosts.resolve()?;
    // A dead host holds its slot for the whole timeout, and this command expects some.
    remote.parallelism *= 4;
    let network = SocketConfig { interface: args.iface, ports: args.ports };
    remote.network.clone_from(&network);
    let outputs = Outputs { hosts: args.write_hosts, html: args.html };
    outputs.check()?;
    let mut options = HealthOptions::new(remote, network);
    (options.is_deep, options.checks_gpus) = (args.deep, !args.no_gpus);
    if let Some(Timeout(limit)) = args.gpu_timeout {
        options.gpu_timeout = limit.filter(|it| !it.is_zero());
    }

    let is_live = !(args.once || args.json || args.verbose) && screen::is_possible();
    let (measurements, signal) = match is_live {
        true => screen::show(&hosts, &options, outputs.hosts.clone())?,
        false => (health::check(&hosts, &options)?, None),
    };
    let verdict = health::judge(&measurements);
    let report = match (is_live, args.json) {
        (true, _) => text::conclusion(&measurements, &verdict),
        (_, true) => json::report(&measurements, &verdict),
        _ => text::report(&measurements, &verdict, args.verbose),
    };
    // A closed pipe is not an error.
    let _ = io::stdout().write_all(report.as_bytes());
    if let Some(signal) = signal {
        return Ok(ExitCode::from(128 + signal as u8));
    }
    let mut has_passed =
        measurements.is_complete && verdict.status() < Status::Fail && !verdict.usable().is_empty();
    for outcome in outputs.write(&measurements, &verdict) {
        has_passed &= outcome.is_ok();
        log::say(outcome.unwrap_or_else(|error| error.to_string()));
    }
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::from(code::FAILED) })
}
