//! Flags and host lists become one checked [`Job`], and then a [`Placement`].
//!
//! Nothing here touches the network, so every mistake that it finds costs no host anything.

mod binding;
mod host;
mod hostlist;
mod hosts;
mod limit;
mod options;
mod placement;
mod text;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

pub use host::Host;
pub use limit::Limit;
pub use options::{Bind, Cluster, Gpus, HostOptions, MapBy, Options};
pub use placement::{Placement, RankPlace, counted, place};

use crate::error::{Error, Result};
use crate::{message, reach};

pub const MAX_HOSTS: usize = 65_536;
pub const MAX_RANKS: u32 = 1_048_576;

#[derive(Clone)]
pub struct Job {
    /// The hosts to reach. Where a list mixes names with and without counts, the last of them may
    /// turn out to get no rank.
    pub hosts: Vec<Host>,
    /// The rest of the list, which the job does not need.
    pub spares: Vec<Host>,
    pub reach: reach::Settings,
    /// `None` means every slot.
    pub ranks: Option<u32>,
    pub per_host: Option<u32>,
    pub map_by: MapBy,
    pub gpus: Gpus,
    pub bind: Bind,
    /// Variables that the user set or named; they win over inherited ones.
    pub env: Vec<(OsString, OsString)>,
    /// Absolute, like the two below.
    pub wdir: PathBuf,
    pub topology: Option<PathBuf>,
    pub algo_dir: Option<PathBuf>,
    /// In rank order; more than one only for `a : b`.
    pub programs: Vec<Program>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    /// It runs on the ranks from here to the next program's first.
    pub first_rank: u32,
    /// Never empty.
    pub command: Vec<OsString>,
}

impl Options {
    pub fn into_job(self) -> Result<Job> {
        let mut job = Job::new(self.cluster, self.command)?;
        for setting in &self.env {
            job.env.extend(variable(setting)?);
        }
        if let Some(wdir) = self.wdir {
            job.wdir = absolute(&wdir)?;
        }
        Ok(job)
    }
}

impl Job {
    /// A job that runs `command` on every rank, in the current directory.
    pub fn new(cluster: Cluster, command: Vec<OsString>) -> Result<Self> {
        if command.first().is_none_or(|program| program.is_empty()) {
            return Err(Error::usage("the program's name is empty"));
        }
        let (hosts, reach) = cluster.hosts.resolve()?;
        let mut job = Self {
            hosts,
            spares: Vec::new(),
            reach,
            ranks: cluster.ranks,
            per_host: cluster.per_host,
            map_by: cluster.map_by,
            gpus: cluster.gpus,
            bind: cluster.bind,
            env: Vec::new(),
            wdir: absolute(Path::new("."))?,
            topology: cluster.topology.as_deref().map(absolute).transpose()?,
            algo_dir: cluster.algo_dir.as_deref().map(absolute).transpose()?,
            programs: vec![Program { first_rank: 0, command }],
        };
        job.spares = job.hosts.split_off(placement::hosts_needed(&job)?);
        Ok(job)
    }

    /// Which of `programs` a rank runs.
    pub fn program_index(&self, rank: u32) -> usize {
        self.programs.partition_point(|program| program.first_rank <= rank) - 1
    }

    pub fn command(&self, rank: u32) -> &[OsString] {
        &self.programs[self.program_index(rank)].command
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    let whole = path::absolute(path).map_err(|error| {
        Error::usage(format!("cannot find {path:?} from the current directory: {error}"))
    })?;
    Ok(whole.components().collect())
}

/// `KEY=VALUE`, or `KEY` for the value that it has here.
fn variable(setting: &OsStr) -> Result<Option<(OsString, OsString)>> {
    let mut halves = setting.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let Some(key) = halves.next().filter(|key| !key.is_empty()) else {
        return Err(Error::usage(format!("-x {setting:?} has no name; write -x KEY=VALUE")));
    };
    let value = halves.next().map(OsString::from).or_else(|| env::var_os(key));
    if value.is_none() {
        let key = key.display();
        message::warn(format_args!("-x {key} passes nothing on, since {key} is not set here"));
    }
    Ok(value.map(|value| (key.into(), value)))
}
