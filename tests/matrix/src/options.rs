//! The flags: one for each axis of the matrix, and a few that say how much of it to run.

use std::num::{NonZeroUsize, ParseIntError};
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, Parser, ValueEnum};

use crate::call::{Alignment, Collective, Data, Op, Placement};
use crate::element::Type;
use crate::job::{Blocking, Buffers, Graphs, Hosts, Memory, Threading};

/// Checks librcx's collectives against a plain reference, through the C ABI.
///
/// A job is a set of ranks, started afresh, that makes a series of calls. Each axis takes a list
/// of values separated by commas; unless a default is shown, it has all of them.
#[derive(Parser)]
#[command(name = "rcx-matrix", max_term_width = 100, args_override_self = true)]
pub struct Options {
    /// Where the buffers are; ranks take the visible GPUs in turns
    #[arg(long, value_enum, default_value = "host")]
    pub memory: Memory,
    /// How many jobs to sample, or `all` for every combination
    #[arg(long, value_name = "N|all", default_value = "30")]
    pub jobs: Amount,
    /// How many calls to sample for each job, or `all` for every combination
    #[arg(long, value_name = "N|all", default_value = "60")]
    pub calls: Amount,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Use these algorithm files, whose results need not be the same bits on all ranks
    #[arg(long, value_name = "DIR")]
    pub algo_dir: Option<PathBuf>,
    /// Fail unless the library's log names this algorithm or file in every job
    #[arg(long, value_name = "TEXT")]
    pub expect: Option<String>,
    /// Seconds that one step may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    pub timeout: u64,
    /// Shell words that start a process on the host numbered $HOST, and pass on its environment
    #[arg(long, value_name = "WORDS", default_value = "", hide_default_value = true)]
    pub on_host: String,
    /// Go on to the next job after a failure
    #[arg(long)]
    pub keep_going: bool,
    /// Print every job, and what its processes print
    #[arg(long, short)]
    pub verbose: bool,
    #[arg(long, value_name = "NUMBER")]
    pub only_job: Option<usize>,
    #[arg(long, value_name = "NUMBER")]
    pub only_step: Option<usize>,

    /// Be the process of `only_job` that has this number
    #[arg(long, hide = true, requires = "only_job")]
    pub process: Option<usize>,
    #[arg(long, hide = true)]
    pub second_run: bool,

    #[command(flatten, next_help_heading = "Axes of jobs")]
    pub job: JobAxes,
    #[command(flatten, next_help_heading = "Axes of calls")]
    pub call: CallAxes,
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct JobAxes {
    #[arg(long, value_delimiter = ',', default_value = "1,2,3,4,5,8")]
    pub ranks: Vec<NonZeroUsize>,
    #[arg(long, value_delimiter = ',')]
    pub hosts: Vec<Hosts>,
    #[arg(long, value_delimiter = ',')]
    pub threading: Vec<Threading>,
    #[arg(long, value_delimiter = ',')]
    pub blocking: Vec<Blocking>,
    #[arg(long, value_delimiter = ',')]
    pub buffers: Vec<Buffers>,
    /// [default: all on device memory, else `off`]
    #[arg(long, value_delimiter = ',')]
    pub graphs: Vec<Graphs>,
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    pub communicators: Vec<NonZeroUsize>,
    /// Values for RCX_ALGO; `auto` leaves it unset [default: `auto` with --algo-dir, else all]
    #[arg(long, value_delimiter = ',')]
    pub algorithm: Vec<String>,
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct CallAxes {
    #[arg(long, value_delimiter = ',')]
    pub collective: Vec<Collective>,
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',')]
    pub element: Vec<Type>,
    #[arg(long, value_delimiter = ',')]
    pub op: Vec<Op>,
    #[arg(long, value_delimiter = ',')]
    pub data: Vec<Data>,
    #[arg(long, value_delimiter = ',', default_value = "zero,one,small,ragged,even,passes")]
    pub size: Vec<Size>,
    /// Counts as the calls take them, instead of --size
    #[arg(long, value_delimiter = ',', conflicts_with = "size")]
    pub count: Vec<usize>,
    #[arg(long, value_delimiter = ',')]
    pub placement: Vec<Placement>,
    #[arg(long, value_delimiter = ',')]
    pub alignment: Vec<Alignment>,
    #[arg(long, value_delimiter = ',')]
    pub grouping: Vec<Grouping>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Size {
    Zero,
    One,
    /// Up to 64 elements
    Small,
    /// Any count up to 256 KiB
    Ragged,
    /// A power of two from 256 B to 1 MiB, as algorithm files want
    Even,
    /// 1 to 5 MiB, which takes several passes through shared memory
    Passes,
    /// 40 to 80 MiB, which takes several passes through a GPU's staging buffers
    Large,
    /// Just over 2^31 elements
    Huge,
}

/// How a step makes its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Grouping {
    /// One call
    Single,
    /// Several, one after another with no pause
    Queued,
    /// Several in a group, on two streams
    Grouped,
    /// Several in a group, each in a group of its own
    Nested,
}

#[derive(Clone, Copy)]
pub enum Amount {
    All,
    Sample(NonZeroUsize),
}

impl FromStr for Amount {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        if text == "all" { Ok(Self::All) } else { text.parse().map(Self::Sample) }
    }
}

/// The values that an axis was given, or else all of them.
pub fn or_all<T: ValueEnum>(given: &[T]) -> &[T] {
    if given.is_empty() { T::value_variants() } else { given }
}
