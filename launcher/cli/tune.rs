//! `rcx tune`, and the hidden subcommand that its ranks run.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use rcx_algorithms::Index;
use rcx_runtime::{Collective, Communicator, DataType, Memory};

use super::bench::named;
use crate::base::error::{Error, Result};
use crate::base::{log, program};
use crate::head::{self, Target};
use crate::spec::{self, Cluster, Job, Timeout};
use crate::tools::bench::sizes::Span;
use crate::tools::tune::{self, Report, Store, TuneConfig};
use crate::workload::{BufferLocation, failed};

/// `--check` fails if the selected algorithm takes more than this many times the best one's time.
const TOLERANCE: f64 = 1.1;

#[derive(clap::Args)]
pub struct Args {
    /// allreduce, allgather, reducescatter, alltoall, broadcast, reduce, gather or scatter
    /// [default: all]
    #[arg(value_name = "COLLECTIVE")]
    collectives: Vec<Collective>,
    /// Write this directory, for --algo-dir [default: the one that later runs find by themselves]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Write nothing, and exit 1 if a selected algorithm is over 10% slower than the best
    #[arg(long, conflicts_with = "out")]
    check: bool,
    #[command(flatten)]
    span: Span,
    /// Where the buffers are [default: on the GPU if every rank is given one]
    #[arg(long, value_parser = ["host", "device"])]
    memory: Option<String>,
    /// The elements' type [default: bf16 on the GPU, and f32 on the host]
    #[arg(long = "type", short = 'd', value_name = "TYPE")]
    #[arg(value_parser = named(DataType::ALL.map(|it| (it.name(), it))))]
    data_type: Option<DataType>,
    /// The least time that each of a candidate's batches of calls takes
    #[arg(long, value_name = "TIME", default_value = "2ms")]
    batch_time: Timeout,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Ranks and hosts")]
    cluster: Cluster,
}

pub fn main(mut args: Args) -> Result<ExitCode> {
    args.span.sizes()?;
    let users_directory: Option<PathBuf> = args.cluster.algo_dir.clone();
    // The rules that a tuning may replace are those to compare with.
    let earlier_out = || args.out.clone().filter(|it| it.join(Index::FILE_NAME).is_file());
    args.cluster.algo_dir = users_directory.clone().or_else(earlier_out);
    let mut job: Job = Job::new(args.cluster, vec![program::ITSELF.into(), "tune-rank".into()])?;
    let topologies = head::topologies(&job.hosts, &job.remote, job.topology.as_deref())?;
    let placement = spec::place(&job, &topologies)?;
    let target: Target<'_> = Target::new(&placement, &topologies);
    if target.ranks() < 2 {
        return Err(Error::usage("one rank exchanges nothing; tune two or more, with -n"));
    }
    let memory: Memory = args.memory.as_deref().map_or(target.memory(), memory_named);
    let no_home = || Error::usage("there is no home directory to save in; name a place with --out");
    let path = || args.out.clone().or_else(|| target.tuned_path()).ok_or_else(no_home);
    let store: Option<Store> = (!args.check).then(|| Store::open(path()?)).transpose()?;

    // The ranks parse the same flags. The memory is made explicit, since they must agree on it.
    let command: &mut Vec<OsString> = &mut job.programs[0].command;
    command.extend(args.memory.is_none().then(|| format!("--memory={memory}").into()));
    command.extend(env::args_os().skip_while(|word| word != "tune").skip(1));
    let mut report: Report = Report::new(args.json);
    let (code, results) = tune::measure(job, &mut report)?;
    if code != 0 {
        store.inspect(|_| log::say("the tuning did not finish, so nothing was saved"));
        return Ok(ExitCode::from(code));
    }
    store.as_ref().map(|store| results.save(store, target.ranks(), memory)).transpose()?;
    let measurements = &results.measurements;
    let (saved, data_type) = (store.as_ref().map(Store::path), data_type(args.data_type, memory));
    report.finish(target.ranks(), memory, data_type, measurements, saved);

    let conclusive = || measurements.iter().filter(|it| !it.is_inconclusive());
    let (all, counted) = (measurements.len(), conclusive().count());
    let noisy: String = format!("{} of {all} measurements were too noisy to count", all - counted);
    let remedy: &str = "Run this again while the hosts are idle, or with a longer --batch-time.";
    match (all - counted, &store) {
        (0, _) => {}
        (_, None) if counted == 0 => return Err(failed(format!("{noisy}\n{remedy}"))),
        (_, Some(_)) if counted == 0 => {
            log::warn(format_args!("{noisy}, so nothing was saved\n{remedy}"));
            return Ok(ExitCode::SUCCESS);
        }
        (left_out, _) if left_out * 4 > all => log::warn(format_args!("{noisy}\n{remedy}")),
        _ => log::say(noisy),
    }
    let slow: usize = conclusive().filter(|it| it.slowdown() > TOLERANCE).count();
    let finding: String = match slow {
        0 => format!(
            "in {data_type}, the selected algorithm was within 10% of the best in {counted} of {counted} measurements"
        ),
        _ => format!(
            "in {data_type}, the selected algorithm was over 10% slower than the best in {slow} of {counted} measurements"
        ),
    };
    match store {
        None if slow > 0 => {
            let how: String = users_directory.map_or("without --check".into(), |it| {
                format!("with --out {} in place of --check", it.display())
            });
            return Err(failed(format!("{finding}\nWhile the hosts are idle, run this {how}.")));
        }
        None => log::say(finding),
        Some(store) => log::say(format_args!(
            "{finding}\nsaved the best in {}, which {}",
            store.path().display(),
            match (args.out, users_directory) {
                (Some(_), _) => "jobs get with --algo-dir",
                (None, None) => "later jobs with these ranks on such hosts will use",
                (None, Some(_)) => "later jobs will use where their --algo-dir has no algorithm",
            }
        )),
    }
    Ok(ExitCode::SUCCESS)
}

pub fn rank(args: Args) -> Result<ExitCode> {
    let location: BufferLocation = BufferLocation::open(args.memory.as_deref().map(memory_named))?;
    let world: Communicator = Communicator::world().map_err(failed)?;
    args.config(location.memory())?.run(&world, &location)?;
    world.finalize().map_err(failed).map(|()| ExitCode::SUCCESS)
}

fn memory_named(name: &str) -> Memory {
    if name == "host" { Memory::Host } else { Memory::Device }
}

/// The default is the type in which models train there.
fn data_type(given: Option<DataType>, memory: Memory) -> DataType {
    given.unwrap_or(if memory == Memory::Device { DataType::BF16 } else { DataType::F32 })
}

impl Args {
    fn config(&self, memory: Memory) -> Result<TuneConfig> {
        let is_wanted =
            |it: &Collective| self.collectives.is_empty() || self.collectives.contains(it);
        Ok(TuneConfig {
            collectives: Collective::ALL.into_iter().filter(is_wanted).collect(),
            data_type: data_type(self.data_type, memory),
            sizes: self.span.sizes()?,
            batch_seconds: self.batch_time.0.unwrap_or_default().as_secs_f64(),
        })
    }
}
