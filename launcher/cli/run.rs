//! The flags of `rcx run`, and their translation into the head's settings.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use rcx_runtime::SocketConfig;

use crate::base::error::Result;
use crate::head::{self, OutputOptions, RankSet, Settings, Stdin, handover};
use crate::protocol::PreloadMode;
use crate::registry::{Name, heads};
use crate::spec::{self, Timeout};
use crate::supervise::Policy;
use crate::tools::health;

/// What `--grace off` stands for.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    job: spec::Options,
    /// Print the placement and start no rank
    #[arg(long)]
    dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long, requires = "dry_run")]
    json: bool,
    /// Which library an NCCL or RCCL program uses
    #[arg(long, value_enum, value_name = "MODE", default_value_t, ignore_case = true)]
    runtime: PreloadMode,
    /// The network interface for the ranks' traffic [default: what is proven to reach the peer]
    #[arg(long, value_name = "NAME")]
    iface: Option<String>,
    /// The ports that ranks may listen on [default: any]
    #[arg(long, value_name = "A-B", value_parser = ports)]
    ports: Option<RangeInclusive<u16>>,
    /// Check the hosts first, and replace bad ones with spares or start nothing
    #[arg(long)]
    preflight: bool,
    /// Leave the job running in the background, and print its name
    #[arg(long)]
    detach: bool,
    /// With --detach, supervise the job from this host, so that this machine may sleep
    #[arg(long, value_name = "HOST", requires = "detach")]
    head: Option<OsString>,
    /// The job's name, for rcx status, logs and stop [default: the program's, with a random end]
    #[arg(long)]
    name: Option<Name>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits and failures")]
struct Limits {
    /// Limit for the whole job [default: off]
    #[arg(long, value_name = "TIME")]
    timeout: Option<Timeout>,
    /// Limit for ranks that wait for another, in a call or in init [default: 10m; for an
    /// NCCL or RCCL program, only a warning]
    #[arg(long, value_name = "TIME")]
    stall_timeout: Option<Timeout>,
    /// Limit for a job that prints nothing [default: off]
    #[arg(long, value_name = "TIME")]
    silence_timeout: Option<Timeout>,
    /// Time from TERM to KILL [default: 30s, and 5s after a failure]
    #[arg(long, value_name = "TIME")]
    grace: Option<Timeout>,
    /// After a failure, start the job again up to N times
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u32,
    /// After a failure, let the other ranks run on
    #[arg(long)]
    keep_going: bool,
    /// Run this shell command after each failed attempt; $RCX_REPORT is the path of its report
    #[arg(long, value_name = "COMMAND")]
    on_failure: Option<std::ffi::OsString>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Input and output")]
struct Output {
    /// Start each line with its rank [default: with several ranks, on a terminal]
    #[arg(long, overrides_with = "no_tag")]
    tag: bool,
    /// Never start a line with its rank
    #[arg(long)]
    no_tag: bool,
    /// Start each line with the time, in UTC
    #[arg(long)]
    timestamps: bool,
    /// Show only these ranks' output, like 0,4-7
    #[arg(long, value_name = "RANKS")]
    show_ranks: Option<RankSet>,
    /// The rank that reads standard input, or none [default: 0]
    #[arg(long, value_name = "RANK")]
    stdin: Option<Stdin>,
    /// Keep each rank's output, and report.json, in this directory
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// Write a timeline of all ranks' calls, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Keep the job's state in this file, in Prometheus's text format
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
}

/// `arguments` is the command line that `args` was read from.
pub fn main(mut args: Args, arguments: Vec<OsString>) -> Result<ExitCode> {
    let (is_dry_run, as_json, head) = (args.dry_run, args.json, args.head.take());
    let (mut options, settings) = split(args);
    let flags = &mut options.cluster.hosts;
    flags.default_hosts.clone_from(&head);
    let flags = flags.clone();
    let mut job = options.into_job()?;
    job.remote.network.clone_from(&settings.network);
    let head = head.map(|text| job.head(&text, &flags)).transpose()?.flatten();
    if is_dry_run {
        settings.preflight.map_or(Ok(()), |check| check(&mut job))?;
        return head::dry_run(&job, as_json).map(|()| ExitCode::SUCCESS);
    }
    settings.name.iter().try_for_each(heads::release)?;
    let code = match head {
        Some(head) => handover::hand_over(job, &settings, head, arguments),
        None => head::launch(job, &settings),
    };
    code.map(ExitCode::from)
}

/// `rcx take-over`, on the host that `--head` names.
pub fn take_over() -> Result<ExitCode> {
    let settings_of = |arguments: Vec<OsString>| match super::parse(super::command(), &arguments) {
        super::Command::Run(args) => split(*args).1,
        _ => unreachable!("only rcx run hands a job over"),
    };
    handover::take_over(settings_of).map(ExitCode::from)
}

fn split(args: Args) -> (spec::Options, Settings) {
    let network = SocketConfig { interface: args.iface, ports: args.ports };
    let preflight = args.preflight.then(|| -> head::Preflight {
        let (network, timeout) = (network.clone(), args.job.cluster.hosts.host_timeout);
        Box::new(move |job| health::preflight(job, &network, timeout))
    });
    let check_hosts = Some(health::recheck(network.clone(), args.job.cluster.hosts.host_timeout));
    let Output { tag, no_tag, timestamps, show_ranks, stdin, log_dir, trace, metrics } =
        args.output;
    let settings = Settings {
        policy: args.limits.policy(args.runtime),
        restarts: args.limits.restarts,
        network,
        preflight,
        check_hosts,
        output: OutputOptions {
            tags: (tag || no_tag).then_some(tag),
            timestamps,
            ranks: show_ranks,
            stdout: None,
        },
        log_dir,
        trace,
        metrics,
        on_failure: args.limits.on_failure,
        name: args.name,
        detaches: args.detach,
        stdin: stdin.unwrap_or(Stdin::Usual),
    };
    (args.job, settings)
}

impl Limits {
    fn policy(&self, runtime: PreloadMode) -> Policy {
        let usual = Policy::default();
        // A limit of zero could never be met, and timeout(1) reads it as none.
        let time = |limit: Timeout| limit.0.filter(|time| !time.is_zero());
        let grace = self.grace.map(|limit| limit.0.unwrap_or(FOR_EVER));
        Policy {
            timeout: self.timeout.and_then(time),
            stall_timeout: self.stall_timeout.map_or(usual.stall_timeout, time),
            stall_timeout_is_given: self.stall_timeout.is_some(),
            silence_timeout: self.silence_timeout.and_then(time),
            grace: grace.unwrap_or(usual.grace),
            grace_after_failure: grace.unwrap_or(usual.grace_after_failure),
            keep_going: self.keep_going,
            may_restart: self.restarts > 0,
            runtime,
        }
    }
}

pub(super) fn ports(text: &str) -> std::result::Result<RangeInclusive<u16>, &'static str> {
    rcx_runtime::range(text).filter(|ports| *ports.start() > 0).ok_or("write it like 40000-40100")
}
