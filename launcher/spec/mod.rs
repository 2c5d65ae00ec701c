//! Turns flags, job files and host lists into a checked [`Job`], and that and the hosts' topologies
//! into a [`Placement`]. `cli` builds the job, and the head runs it.
//!
//! Nothing here contacts a host, so mistakes are found before any rank could start.

mod aliases;
mod allocation;
mod arguments;
mod binding;
mod file;
#[cfg(test)]
mod fuzz;
mod head;
mod host;
mod hostlist;
mod hosts;
mod mca;
mod options;
mod placement;
mod program_hosts;
mod programs;
mod spares;
pub mod stage;
mod sync;
mod text;

use std::collections::HashMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

pub use arguments::expand;
pub use head::Listener;
pub use host::Host;
pub use hostlist::from_text as parse_hosts;
pub use hosts::{LaunchMethod, RemoteOptions};
pub use options::{Bind, Cluster, Gpus, HostOptions, MapBy, Options};
pub use placement::{Placement, RankPlace};
pub use program_hosts::place;
pub use rcx_runtime::Timeout;
use serde::{Deserialize, Serialize};
pub use spares::HostCount;

use crate::base::error::{Error, Result};
use crate::base::{environment, log};
use crate::protocol::mpi;

pub const MAX_HOSTS: usize = 65_536;
pub const MAX_RANKS: u32 = 1_048_576;

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The hosts to connect to. If the list mixes names with and without counts, the last ones may
    /// get no rank.
    pub hosts: Vec<Host>,
    /// The rest of the list, which the job does not need.
    pub spares: Vec<Host>,
    /// Set if the number of hosts, and so of ranks, may change between attempts.
    pub elastic: Option<HostCount>,
    pub remote: RemoteOptions,
    /// The number of ranks, or `None` for one on every slot.
    pub ranks: Option<u32>,
    pub per_host: Option<u32>,
    pub map_by: MapBy,
    pub gpus: Gpus,
    pub bind: Bind,
    /// Variables that the user set or named; they win over inherited ones.
    pub env: Vec<(OsString, OsString)>,
    /// Whether `wdir` comes from `--wdir`, and so must exist on every host.
    pub wdir_is_given: bool,
    /// An absolute path, like the two below.
    pub wdir: PathBuf,
    pub topology: Option<PathBuf>,
    pub algo_dir: Option<PathBuf>,
    pub stage: stage::Manifest,
    pub transfers: sync::Transfers,
    pub mpi: mpi::Mode,
    /// In rank order; more than one only for `a : b`.
    pub programs: Vec<Program>,
    /// Indices into `hosts`. Empty unless a program has hosts of its own.
    pub host_of_rank: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The program runs on the ranks from this one up to the next program's first.
    pub first_rank: u32,
    /// Never empty.
    pub command: Vec<OsString>,
    /// Its own variables, which win over the job's.
    pub env: Vec<(OsString, OsString)>,
}

impl Options {
    pub fn into_job(mut self) -> Result<Job> {
        let mut parts = self.job_program;
        if self.split_at_colons {
            parts = programs::split(&self.command, self.cluster.ranks)?;
            // That count was the first program's.
            self.cluster.ranks.take_if(|_| !parts.is_empty() && self.command[0] != ":");
        }
        let prefix = self.cluster.hosts.mpi_prefix.take();
        // `env::var_os` would search all variables for each name.
        let own: HashMap<OsString, OsString> = env::vars_os().collect();
        let mut job = match parts.is_empty() {
            true => Job::new(self.cluster, self.command)?,
            false => Job::of_programs(self.cluster, &parts, &own)?,
        };
        for setting in &self.env {
            job.env.extend(variable(setting, &own)?);
        }
        // mpirun's `--prefix` comes first, also in a list that `-x` gives.
        for (name, folder) in [("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")] {
            let Some(mut list) = prefix.as_ref().map(|it| it.join(folder).into_os_string()) else {
                break;
            };
            let given = job.env.iter().rfind(|(key, _)| key == name).map(|(_, value)| value);
            let rest = given.or(own.get(OsStr::new(name))).filter(|it| !it.is_empty());
            list.extend(rest.iter().flat_map(|rest| [":".as_ref(), rest.as_os_str()]));
            job.env.push((name.into(), list));
        }
        job.remote.agent_env.extend(environment::for_agent(&job.env));
        job.wdir_is_given = self.wdir.is_some();
        let base = self.default_wdir.map_or(Ok(job.wdir), |it| absolute(&it))?;
        // The hosts need not have the folders that a path like ../job.yaml passes through.
        let has_detour = base.components().any(|it| it == path::Component::ParentDir);
        let (named, base) =
            (base.clone(), base.canonicalize().ok().filter(|_| has_detour).unwrap_or(base));
        job.wdir = self.wdir.map_or(Ok(base.clone()), |it| absolute(&it))?;
        if let Ok(rest) = job.wdir.strip_prefix(&named) {
            job.wdir = base.join(rest).components().collect();
        }
        job.transfers = sync::Transfers::new(self.sync, &self.fetch, base, &job.wdir)?;
        job.stage = stage::Manifest::new(&self.stage, &job.wdir)?;
        job.mpi = self.mpi;
        Ok(job)
    }
}

impl Job {
    /// A job that runs `command` on every rank, in the current directory.
    pub fn new(cluster: Cluster, command: Vec<OsString>) -> Result<Self> {
        if command.first().is_none_or(|program| program.is_empty()) {
            return Err(Error::usage("the program's name is empty"));
        }
        let (mut hosts, remote) = cluster.hosts.resolve()?;
        let wanted = cluster.nnodes.map(|it| it.of(hosts.len(), cluster.ranks)).transpose()?;
        let unwanted = hosts.split_off(wanted.unwrap_or(hosts.len()));
        let mut job = Self {
            hosts,
            spares: Vec::new(),
            elastic: cluster.nnodes.filter(|it| it.least < it.most),
            remote,
            ranks: cluster.ranks,
            per_host: cluster.per_host,
            map_by: cluster.map_by,
            gpus: cluster.gpus,
            bind: cluster.bind,
            env: Vec::from_iter(cluster.net.map(|net| ("RCX_NET".into(), net.into()))),
            wdir_is_given: false,
            wdir: absolute(Path::new("."))?,
            topology: cluster.topology.as_deref().map(absolute).transpose()?,
            algo_dir: cluster.algo_dir.as_deref().map(absolute).transpose()?,
            stage: stage::Manifest::default(),
            transfers: sync::Transfers::default(),
            mpi: mpi::Mode::None,
            programs: vec![Program { first_rank: 0, command, env: Vec::new() }],
            host_of_rank: Vec::new(),
        };
        job.spares = job.hosts.split_off(placement::hosts_needed(&job)?);
        job.spares.extend(unwanted);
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
fn variable(
    setting: &OsStr,
    own: &HashMap<OsString, OsString>,
) -> Result<Option<(OsString, OsString)>> {
    let mut halves = setting.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let Some(key) = halves.next().filter(|key| !key.is_empty()) else {
        return Err(Error::usage(format!("-x {setting:?} has no name; write -x KEY=VALUE")));
    };
    let value = halves.next().map(OsString::from).or_else(|| own.get(key).cloned());
    if value.is_none() {
        let key = key.display();
        log::warn(format_args!("-x {key} passes nothing on, since {key} is not set here"));
    }
    Ok(value.map(|value| (key.into(), value)))
}
