//! The flags that say where a job runs and what it runs.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use super::programs::Part;
use super::{HostCount, MAX_RANKS, Timeout};

/// Which hosts, and how to reach them.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct HostOptions {
    /// A host file, or a list like a:4,b[1-3] [default: the scheduler's allocation, else this
    /// machine]
    #[arg(long, short = 'H', value_name = "FILE|LIST")]
    pub hosts: Option<OsString>,
    /// What stands for a missing `--hosts`, for a program that has no hosts of its own.
    #[arg(skip)]
    pub default_hosts: Option<OsString>,
    /// Hosts to leave out, as a file or a list
    #[arg(long, value_name = "FILE|LIST")]
    pub exclude: Vec<OsString>,
    /// Reach hosts through this command instead of the built-in SSH client. The host's name
    /// replaces {host}, or else follows the command
    #[arg(long, value_name = "COMMAND")]
    pub rsh: Option<String>,
    /// Limit for reaching a host, and for silence from a host or from the head [default: 30s]
    #[arg(long, value_name = "TIME")]
    pub host_timeout: Option<Timeout>,
    /// Set by `expand` from another launcher's options
    #[arg(long, hide = true)]
    pub mpi_rsh_agent: Option<String>,
    /// Set by `expand` from another launcher's options
    #[arg(long, hide = true)]
    pub mpi_rsh_args: Vec<String>,
    /// Set by `expand` from another launcher's options
    #[arg(long, hide = true)]
    pub mpi_prefix: Option<PathBuf>,
}

/// How many ranks, and on which hosts, GPUs and cores.
#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Cluster {
    /// Number of ranks [default: every slot]
    #[arg(long, short = 'n', value_name = "N", value_parser = rank_count())]
    pub ranks: Option<u32>,
    #[command(flatten)]
    pub hosts: HostOptions,
    /// Use only the first N hosts, or in each attempt as many good ones as MIN:MAX allows
    #[arg(long, value_name = "N|MIN:MAX")]
    pub nnodes: Option<HostCount>,
    /// Ranks on each host
    #[arg(long, value_name = "K", value_parser = rank_count())]
    pub per_host: Option<u32>,
    /// The order in which ranks are dealt to hosts
    #[arg(long, value_enum, value_name = "ORDER", default_value_t, ignore_case = true)]
    pub map_by: MapBy,
    /// Which GPUs a rank sees
    #[arg(long, value_enum, value_name = "MODE", default_value_t, ignore_case = true)]
    pub gpus: Gpus,
    /// Which cores a rank runs on
    #[arg(long, value_enum, value_name = "MODE", default_value_t, ignore_case = true)]
    pub bind: Bind,
    /// Your own algorithms, which come before the bundled ones
    #[arg(long, value_name = "DIR")]
    pub algo_dir: Option<PathBuf>,
    /// A described topology instead of the detected one
    #[arg(long, value_name = "FILE")]
    pub topology: Option<PathBuf>,
    /// The transport of rcx's library between hosts [default: auto, the best that is proven to work]
    #[arg(long, value_name = "TRANSPORT", value_parser = ["auto", "plugin", "verbs", "tcp"])]
    pub net: Option<String>,
}

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Options {
    #[command(flatten)]
    pub cluster: Cluster,
    /// Set a variable for the ranks; without a value, pass on yours
    #[arg(long, short = 'x', value_name = "KEY[=VALUE]")]
    pub env: Vec<OsString>,
    /// The ranks' working directory [default: the current one]
    #[arg(long, value_name = "DIR")]
    pub wdir: Option<PathBuf>,
    /// Copy a file or folder to the hosts that lack it
    #[arg(long, value_name = "PATH")]
    pub stage: Vec<PathBuf>,
    /// Mirror the current directory to the hosts, less what .gitignore and .rcxignore exclude, and
    /// the active Python environment where it is missing
    #[arg(long)]
    pub sync: bool,
    /// When the job ends, bring this file or folder back from the hosts
    #[arg(long, value_name = "PATH")]
    pub fetch: Vec<PathBuf>,
    /// How an MPI program learns its place in the job
    #[arg(long, value_enum, value_name = "MODE", default_value_t, ignore_case = true)]
    pub mpi: crate::protocol::mpi::Mode,
    /// Set by `expand` to a job file's directory
    #[arg(long, hide = true)]
    pub default_wdir: Option<PathBuf>,
    /// Set by `expand` where a lone colon may start another program
    #[arg(long, hide = true)]
    pub split_at_colons: bool,
    /// Set by `expand` for each of a job file's programs
    #[arg(long, hide = true, value_parser = Part::decode)]
    pub job_program: Vec<Part>,
    /// The program and its arguments, or a YAML job file
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum MapBy {
    /// Consecutive ranks share a host
    #[default]
    Slot,
    /// Consecutive ranks go to different hosts
    Node,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Gpus {
    /// A host's ranks see the same GPUs, and local rank i owns device i
    #[default]
    Auto,
    /// Each rank sees only its own
    Isolate,
    /// rcx assigns none and hides none
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Bind {
    /// A fair share of the cores near the rank's GPU
    #[default]
    Auto,
    /// One core
    Core,
    /// One NUMA node
    Numa,
    /// Any
    None,
}

fn rank_count() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=i64::from(MAX_RANKS))
}
