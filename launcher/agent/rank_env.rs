//! Builds a rank's environment. Every variable that rcx gives to a rank is set in this file, or
//! for other libraries' network settings in `rank_network`.
//!
//! There are six layers, and a later one overrides an earlier one:
//!
//! |Layer|Holds|Method|
//! |-|-|-|
//! |login|the agent's own variables, less those of an outer launcher|[`RankEnv::new`]|
//! |user|the head's portable variables, then `-x`, then a program's own|[`RankEnv::new`], [`RankEnv::with_program`]|
//! |host|paths on this host|[`RankEnv::with_host`]|
//! |job|the job's size and addresses, and `--runtime`|[`RankEnv::with_job`]|
//! |rank|its rank, GPU and share of the cores|[`RankEnv::with_rank`]|
//! |MPI|how to reach the agent's PMI or PMIx server|[`RankEnv::with_mpi`]|
//!
//! The agent never changes its own environment, which would be unsound once it has threads.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::{env, thread};

use rcx_runtime::pm;
use rcx_runtime::topology::HostTopology;

use super::pmi::{Endpoint, MpiRank};
use super::workspace::Workspace;
use super::{pbs, profiler_plugin, rank_network};
use crate::base::error::Result;
use crate::base::{environment, program};
use crate::protocol::{PreloadMode, RankStart, Start};

/// An MPI library that finds no server of its kind runs each rank as a job of its own, and exits 0.
/// These invalid values make it fail instead, with the remedy in its own error message. Open MPI's
/// `bml` is safe to use for this, since it has one component and so no script sets it.
const STOPS_OPEN_MPI: (&str, &str) = ("OMPI_MCA_bml", "this_program_needs_rcx_run_--mpi_pmix");
const STOPS_MPICH: (&str, &str) = ("PMI_PORT", "this_program_needs_rcx_run_--mpi_pmi");

#[derive(Clone, Default)]
pub struct RankEnv {
    variables: BTreeMap<OsString, OsString>,
    /// The names in the user layer, which rcx's defaults do not override.
    users: Rc<BTreeSet<OsString>>,
    /// What `PMI_FD` names. It belongs to the `MpiRank`, which must live until the spawn.
    pub pmi_socket: Option<RawFd>,
}

impl RankEnv {
    pub fn new(users: &[(OsString, OsString)]) -> Self {
        let login = env::vars_os().filter(|(name, _)| !environment::is_a_launchers(name));
        Self {
            variables: login.chain(users.iter().cloned()).collect(),
            users: Rc::new(users.iter().map(|(name, _)| name.clone()).collect()),
            pmi_socket: None,
        }
    }

    /// `topology` is the host's copy of the file that `--topology` names.
    pub fn with_host(
        mut self,
        lib_dir: &Path,
        pwd: Option<&Path>,
        topology: Option<&Path>,
    ) -> Self {
        self.prepend("LD_LIBRARY_PATH", [lib_dir.into()]);
        // The package comes last, so that it hides none of the user's modules.
        self.append("PYTHONPATH", lib_dir.with_file_name("python"));
        for (name, path) in [("PWD", pwd), ("RCX_TOPOLOGY", topology)] {
            self.variables.extend(path.map(|path| (name.into(), path.into())));
        }
        self
    }

    /// Adds one program's variables to the user layer, after the host layer has been set.
    pub fn with_program(mut self, own: &[(OsString, OsString)], lib_dir: &Path) -> Self {
        self.variables.extend(own.iter().cloned());
        Rc::make_mut(&mut self.users).extend(own.iter().map(|(name, _)| name.clone()));
        if own.iter().any(|(name, _)| name == "LD_LIBRARY_PATH") {
            self.prepend("LD_LIBRARY_PATH", [lib_dir.into()]);
        }
        if own.iter().any(|(name, _)| name == "PYTHONPATH") {
            self.append("PYTHONPATH", lib_dir.with_file_name("python"));
        }
        self
    }

    /// Puts `directory` into `PATH`, right after `entry`.
    pub fn search_after(&mut self, entry: &Path, directory: &Path) {
        let mut entries: Vec<OsString> = Vec::new();
        for found in env::split_paths(self.get("PATH").unwrap_or_default()) {
            let added = (found == entry).then(|| directory.into());
            entries.extend([found.into()].into_iter().chain(added));
        }
        self.change("PATH", Some(entries.join(":".as_ref())));
    }

    /// Sets rcx's own variables, torchrun's and DeepSpeed's. `socket` names the agent's socket.
    pub fn with_job(mut self, start: &Start, workspace: &Workspace, socket: &str) -> Result<Self> {
        let job = &start.job;
        self.set(&["RCX_SIZE", "WORLD_SIZE", "ROLE_WORLD_SIZE"], job.size);
        self.set(&["RCX_LOCAL_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], start.ranks.len());
        self.set(&["GROUP_RANK", "CROSS_RANK"], start.node);
        self.set(&["GROUP_WORLD_SIZE", "CROSS_SIZE"], job.nodes);
        self.set(&["ROLE_NAME"], "default");
        self.set(&["RCX_JOB", "TORCHELASTIC_RUN_ID"], &job.name);
        self.set(&["RCX_ATTEMPT", "TORCHELASTIC_RESTART_COUNT"], job.attempt);
        self.set(&["TORCHELASTIC_MAX_RESTARTS"], job.max_restarts);
        self.set(&["MASTER_PORT"], job.master.port());
        self.set(&[pm::AGENT_VARIABLE], socket);
        self.set_default("MASTER_ADDR", job.master.ip());
        // A Python rank that is killed would otherwise lose its last lines.
        self.set_default("PYTHONUNBUFFERED", 1);
        let timeout = job.connect_timeout.filter(|it| !it.is_zero());
        let timeout = timeout.map_or("off".into(), |it| format!("{}s", it.as_secs_f64()));
        self.set_default("RCX_CONNECT_TIMEOUT", timeout);
        if let Some(interface) = &job.network.interface {
            self.set(&["RCX_IFACE"], interface);
        }
        if let Some(ports) = &job.network.ports {
            self.set(&["RCX_PORTS"], format_args!("{}-{}", ports.start(), ports.end()));
        }
        if !job.algorithms.is_empty() {
            for name in ["RCX_ALGO_DIR", "RCX_ALGO_PROVEN"] {
                self.variables.remove(OsStr::new(name));
                self.prepend(name, job.algorithms.iter().map(|it| workspace.scratch().join(it)));
            }
        }
        let runs = start.ranks.chunk_by(|a, b| a.program == b.program);
        let programs: Vec<_> = runs.map(|run| workspace.program(run[0].program)).collect();
        rank_network::configure(&mut self, job, &programs, workspace.name())?;
        self.preload(job.runtime, workspace.lib_dir());
        Ok(self)
    }

    fn preload(&mut self, mode: PreloadMode, lib_dir: &Path) {
        let (name, libraries): (&str, &[&str]) = match mode {
            PreloadMode::Auto if !profiler_plugin::user_has_one(self) => {
                let mut path = self.get("LD_LIBRARY_PATH").unwrap_or_default().to_owned();
                path.extend([":".as_ref(), lib_dir.join("profiler").as_os_str()]);
                return self.change("LD_LIBRARY_PATH", Some(path));
            }
            PreloadMode::Auto | PreloadMode::None => return,
            // The last two are empty libraries with the vendors' sonames. They keep the real ones
            // from loading, and a `dlopen` of either name finds the symbols of the first.
            PreloadMode::Rcx => {
                ("rcx", &["librcx.so", "preload/libnccl.so.2", "preload/librccl.so.1"])
            }
            PreloadMode::Watch => ("watch", &["preload/librcx-watch.so"]),
        };
        self.prepend("LD_PRELOAD", libraries.iter().map(|library| lib_dir.join(library)));
        self.set(&["RCX_RUNTIME"], name);
    }

    pub fn with_rank(mut self, rank: &RankStart, local_size: usize, workspace: &Workspace) -> Self {
        self.set(&["RCX_RANK", "RANK", "ROLE_RANK"], rank.rank);
        self.set(&["RCX_LOCAL_RANK", "LOCAL_RANK"], rank.local_rank);
        // A program that names its own GPUs gets none assigned.
        let mut own = workspace.program(rank.program).environment.iter();
        let names_gpus =
            own.any(|(name, _)| name.as_encoded_bytes().ends_with(b"_VISIBLE_DEVICES"));
        let device = rank.visible_gpus.iter().position(|&gpu| Some(gpu) == rank.gpu);
        if let Some(device) = device.filter(|_| !names_gpus) {
            self.set(&["RCX_DEVICE"], device);
            for (name, value) in workspace.topology().show_only(&rank.visible_gpus) {
                if let Some(list) = &value {
                    self.set(&["RCX_DEVICE_LIST"], list);
                }
                self.change(name, value);
            }
        }
        let granted = pbs::cpus(&self);
        if local_size > 1 || granted.is_some() {
            let threads = threads(&rank.cpus, local_size, workspace.topology());
            self.set_default("OMP_NUM_THREADS", threads.min(granted.unwrap_or(threads)));
        }
        if let Some(modules) = &workspace.program(rank.program).python_path {
            self.prepend("PYTHONPATH", [modules.clone()]);
        }
        // Python runs only the first sitecustomize on its path. This one runs the next.
        self.prepend("PYTHONPATH", [workspace.lib_dir().with_file_name("python").join("_startup")]);
        self
    }

    pub fn with_mpi(mut self, mpi: &MpiRank) -> Self {
        let (name, value) = match &mpi.endpoint {
            Endpoint::Pmi(socket) => {
                self.pmi_socket = Some(socket.as_raw_fd());
                self.set(&["PMI_FD"], socket.as_raw_fd());
                self.set(&["PMI_RANK"], mpi.rank);
                self.set(&["PMI_SIZE"], mpi.size);
                self.set(&["MPI_LOCALRANKID"], mpi.local_rank);
                self.set(&["MPI_LOCALNRANKS"], mpi.local_size);
                STOPS_OPEN_MPI
            }
            Endpoint::Pmix { variables, directory, job_id } => {
                variables.iter().for_each(|(name, value)| self.set(&[name], value));
                self.set_open_mpi_defaults(directory, *job_id, mpi.local_size);
                self.set(&["OMPI_COMM_WORLD_RANK"], mpi.rank);
                self.set(&["OMPI_COMM_WORLD_SIZE"], mpi.size);
                self.set(
                    &["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_NODE_RANK"],
                    mpi.local_rank,
                );
                self.set(&["OMPI_COMM_WORLD_LOCAL_SIZE"], mpi.local_size);
                STOPS_MPICH
            }
        };
        if mpi.is_guessed && mpi.size > 1 {
            self.set(&[name], value);
        }
        self
    }

    /// Sets what mpirun would set for Open MPI, unless an earlier layer has a value.
    fn set_open_mpi_defaults(&mut self, directory: &Path, job_id: u64, local_size: usize) {
        let is_oversubscribed =
            thread::available_parallelism().is_ok_and(|cpus| local_size > cpus.get());
        let directory = directory.display().to_string();
        let defaults = [
            // Version 4 runs as a singleton under any launcher that it does not know.
            ("OMPI_MCA_schizo", "ompi".into()),
            ("OMPI_MCA_ess", "pmi".into()),
            ("OMPI_MCA_orte_bound_at_launch", "1".into()),
            ("OMPI_MCA_orte_precondition_transports", format!("{job_id:016x}-{job_id:016x}")),
            ("OMPI_MCA_mpi_oversubscribe", u8::from(is_oversubscribed).to_string()),
            ("OMPI_MCA_btl_vader_backing_directory", directory.clone()),
            ("OMPI_MCA_btl_sm_backing_directory", directory),
            // The other stores need the same version of libpmix in the agent and in the rank.
            ("PMIX_MCA_gds", "hash".into()),
        ];
        for (name, value) in defaults {
            self.variables.entry(name.into()).or_insert(value.into());
        }
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter()
    }

    /// Finds a program on this environment's `PATH`.
    pub fn which(&self, name: impl AsRef<Path>) -> Option<PathBuf> {
        program::search(self.get("PATH"), name)
    }

    /// A command that runs in this environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.iter());
        command
    }

    /// Sets a variable, or with `None` removes it.
    pub fn change(&mut self, name: impl Into<OsString>, value: Option<impl Into<OsString>>) {
        match value {
            Some(value) => self.variables.insert(name.into(), value.into()),
            None => self.variables.remove(&name.into()),
        };
    }

    fn set(&mut self, names: &[&str], value: impl Display) {
        self.variables.extend(names.iter().map(|name| (name.into(), value.to_string().into())));
    }

    /// Sets a variable unless the user has.
    pub fn set_default(&mut self, name: &str, value: impl Display) {
        if !self.users.contains(OsStr::new(name)) {
            self.set(&[name], value);
        }
    }

    /// Puts `path` at the end of a list that colons separate.
    fn append(&mut self, name: &str, path: PathBuf) {
        let rest = self.get(name).filter(|it| !it.is_empty()).map(OsString::from);
        let list: Vec<OsString> = rest.into_iter().chain([path.into()]).collect();
        self.change(name, Some(list.join(":".as_ref())));
    }

    /// Puts `paths` at the front of a list that colons separate.
    fn prepend(&mut self, name: &str, paths: impl IntoIterator<Item = PathBuf>) {
        let rest = self.get(name).filter(|it| !it.is_empty()).map(OsString::from);
        let list: Vec<OsString> = paths.into_iter().map(Into::into).chain(rest).collect();
        self.change(name, Some(list.join(":".as_ref())));
    }
}

/// A rank's share of the cores, so that the ranks of a host do not each start a thread per core.
fn threads(cpus: &[u32], local_size: usize, topology: &HostTopology) -> usize {
    let usable = topology.cores.len().min(topology.cpu_quota.map_or(usize::MAX, |it| it as usize));
    let own = topology.cores.iter().filter(|core| cpus.is_empty() || cpus.contains(&core.cpus[0]));
    own.count().min(usable / local_size).max(1)
}
