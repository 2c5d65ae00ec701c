//! `rcx bench`, and the hidden subcommand that its ranks run.

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use rcx_runtime::{Collective, Communicator, DataType, Memory, Reduction};

use crate::base::error::{Error, Result};
use crate::head::{self, OutputOptions, Settings};
use crate::protocol::PreloadMode;
use crate::spec::{Cluster, Job, Timeout};
use crate::tools::bench::Series;
use crate::tools::bench::sizes::{Span, parse_size};
use crate::workload::vendor::LibraryChoice;
use crate::workload::{BufferLocation, Case, REDUCTIONS, failed};

const MEMORIES: [(&str, Option<Memory>); 3] =
    [("auto", None), ("host", Some(Memory::Host)), ("device", Some(Memory::Device))];

#[derive(clap::Args)]
pub struct Args {
    /// allreduce, allgather, reducescatter, alltoall, broadcast, reduce, gather or scatter
    #[arg(default_value = "allreduce")]
    collective: Collective,
    #[command(flatten)]
    span: Span,
    /// Just these sizes, like 8,64K,16M
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    #[arg(conflicts_with_all = ["min_bytes", "max_bytes", "factor"])]
    sizes: Vec<u64>,
    /// The elements' type
    #[arg(long = "type", short = 'd', value_name = "TYPE", default_value = "f32")]
    #[arg(value_parser = named(DataType::ALL.map(|it| (it.name(), it))))]
    data_type: DataType,
    /// How a reduction combines them
    #[arg(long, short = 'o', default_value = "sum", value_parser = named(REDUCTIONS))]
    op: Reduction,
    /// The root of a broadcast, reduce, gather or scatter
    #[arg(long, short = 'r', value_name = "RANK", default_value_t = 0)]
    root: u32,
    /// Use one buffer for the input and the output
    #[arg(long)]
    in_place: bool,
    /// Where the buffers are; auto is the GPU if ranks are given one
    #[arg(long, default_value = "auto", value_parser = named(MEMORIES))]
    memory: std::option::Option<Memory>,
    /// Use TCP even between ranks on one host
    #[arg(long)]
    tcp: bool,
    /// Also measure the hosts' own library, on GPU memory: nccl, rccl, or its path
    #[arg(long, value_name = "LIBRARY", value_parser = LibraryChoice::parse, conflicts_with = "tcp")]
    compare: Option<LibraryChoice>,
    /// The least time that each of a size's seven batches of calls takes
    #[arg(long, value_name = "TIME", default_value = "40ms")]
    batch_time: Timeout,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Ranks and hosts")]
    cluster: Cluster,
}

pub fn main(args: Args) -> Result<ExitCode> {
    args.series()?;
    // The ranks parse the same flags as this process.
    let flags = env::args_os().skip_while(|word| word != "bench").skip(1);
    let command =
        [crate::base::program::ITSELF, "bench-rank"].map(OsString::from).into_iter().chain(flags);
    let job = Job::new(args.cluster, command.collect())?;
    let output = OutputOptions { tags: Some(false), ..OutputOptions::default() };
    let mut settings = Settings { output, ..Settings::default() };
    if args.compare.is_some() {
        // rcx's profiler plug-in would slow down the library that rcx is compared with.
        settings.policy.runtime = PreloadMode::None;
    }
    head::launch(job, &settings).map(ExitCode::from)
}

pub fn rank(args: Args) -> Result<ExitCode> {
    if args.tcp {
        let host = format!("rank {}", env::var("RCX_RANK").unwrap_or_default());
        // SAFETY: this process has no other thread yet.
        unsafe {
            env::set_var("RCX_HOST_ID", host);
            env::set_var("RCX_NET", "tcp");
        }
    }
    let location = match args.compare {
        None => BufferLocation::open(args.memory)?,
        Some(_) => BufferLocation::open(Some(Memory::Device)).map_err(|cause| {
            Error::usage(format!(
                "--compare needs a GPU, since NCCL runs on no other memory: {cause}"
            ))
        })?,
    };
    let world = Communicator::world().map_err(failed)?;
    args.check_root(world.size())?;
    args.series()?.run(&world, &location)?;
    world.finalize().map_err(failed).map(|()| ExitCode::SUCCESS)
}

impl Args {
    fn series(&self) -> Result<Series> {
        let Self { collective, data_type, op, root, in_place, .. } = *self;
        if in_place && collective == Collective::AllToAll {
            return Err(Error::usage("an alltoall has no in-place form; leave out --in-place"));
        }
        if self.compare.is_some() && self.memory == Some(Memory::Host) {
            return Err(Error::usage("NCCL runs only on GPU memory; leave out --memory host"));
        }
        self.cluster.ranks.map_or(Ok(()), |ranks| self.check_root(ranks))?;
        let mut sizes = self.sizes.clone();
        sizes.sort_unstable();
        if sizes.is_empty() {
            sizes = self.span.sizes()?;
        }
        Ok(Series {
            case: Case { collective, data_type, reduction: op, root, in_place },
            sizes,
            batch_seconds: self.batch_time.0.unwrap_or(Duration::ZERO).as_secs_f64(),
            json: self.json,
            compare: self.compare.clone(),
        })
    }

    fn check_root(&self, ranks: u32) -> Result<()> {
        match self.root < ranks {
            true => Ok(()),
            false => Err(Error::usage(format!(
                "--root {} is no rank; use 0 to {}",
                self.root,
                ranks - 1
            ))),
        }
    }
}

/// A clap parser that maps names to values, and lists the names in the help.
pub(super) fn named<T: Copy + Send + Sync + 'static, const COUNT: usize>(
    values: [(&'static str, T); COUNT],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(values.map(|(name, _)| name)).map(move |given| {
        values.iter().find(|(name, _)| *name == given).expect("clap checked the name").1
    })
}
