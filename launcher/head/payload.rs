//! What the head sends to every agent: the environment, programs, algorithms and a described
//! topology. All of it is read and checked before any host is contacted.

use std::cell::RefCell;
use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rcx_algorithms::AlgoSet;
use rcx_runtime::topology::Description;
use serde::{Deserialize, Serialize};

use super::fetch::UsedHosts;
use super::{Target, mixed_code, scripts, sync, virtual_env};
use crate::base::error::{Error, Result};
use crate::base::{environment, log, os, program};
use crate::protocol::{ProgramSpec, SetupRequest, TOPOLOGY_FILE, VirtualEnv};
use crate::remote::pool::Frames;
use crate::spec::Job;

const ALGORITHM_LIST: &str = "RCX_ALGO_DIR";

#[derive(Serialize, Deserialize)]
pub struct Payload {
    pub environment: Vec<(OsString, OsString)>,
    /// The user's `MASTER_PORT`.
    pub master_port: Option<u16>,
    pub programs: Vec<ProgramSpec>,
    pub scripts: Vec<scripts::Launched>,
    pub own_code: Vec<mixed_code::UsersCode>,
    /// On a `--head`: its copies of the programs, by their indices.
    pub copies: HashMap<usize, PathBuf>,
    pub virtual_env: Option<VirtualEnv>,
    /// What `--sync` mirrors.
    pub sources: Vec<sync::Source>,
    pub used_hosts: RefCell<UsedHosts>,
    pub topology: Option<Frames>,
    /// The user's algorithm directories, in the order in which ranks search them.
    pub algorithms: Vec<Algorithms>,
}

#[derive(Serialize, Deserialize)]
pub struct Algorithms {
    /// The directory on this machine.
    pub source: PathBuf,
    /// The copy's path in an agent's scratch directory. It keeps the last component, which ranks
    /// print.
    pub copy: PathBuf,
    pub files: Frames,
}

impl Payload {
    pub fn new(job: &Job) -> Result<Self> {
        let mut environment = environment::portable();
        // PBS sets this to the CPUs of a whole host, which its ranks must share.
        if env::var_os("PBS_JOBID").is_some() {
            let cpus = env::var_os("NCPUS");
            environment
                .retain(|(name, value)| name != "OMP_NUM_THREADS" || Some(value) != cpus.as_ref());
        }
        environment.extend(job.env.iter().cloned());
        let is_remote = job.hosts.iter().chain(&job.spares).any(|host| !host.is_local());
        let programs = job.programs.iter().map(|program| {
            let name = &program.command[0];
            let may_be_sent = is_remote && program::is_path(name) && Path::new(name).is_relative();
            let file = job.local_program(name.as_ref());
            let digest = may_be_sent.then(|| digest(&file)).flatten();
            ProgramSpec {
                command: program.command.clone(),
                digest,
                environment: program.env.clone(),
            }
        });
        let programs: Vec<ProgramSpec> = programs.collect();
        let scripts = scripts::find(job, &programs);
        let topology = job.topology.as_deref().map(topology).transpose()?;
        let mut payload = Self {
            environment,
            master_port: None,
            own_code: if is_remote { mixed_code::find(job, &programs) } else { Vec::new() },
            programs,
            scripts,
            copies: HashMap::new(),
            virtual_env: None,
            sources: Vec::new(),
            used_hosts: RefCell::default(),
            topology,
            algorithms: Vec::new(),
        };
        payload.virtual_env = virtual_env::find(payload.variable("PATH").map(|it| &**it), job);
        payload.sources = sync::sources(job, payload.virtual_env.as_ref());
        payload.master_port = payload.variable("MASTER_PORT").map(port).transpose()?;
        for (origin, directory) in payload.users_directories(job) {
            if let Err(error) = directory.read_dir() {
                return Err(Error::usage(format!(
                    "cannot read {}, which {origin} names: {}\n\
                     Name a directory of MSCCL files on this machine; rcx copies it to the hosts.",
                    directory.display(),
                    os::reason(&error)
                )));
            }
            let position = payload.algorithms.len();
            payload.algorithms.push(Algorithms::prove(directory, position)?);
        }
        Ok(payload)
    }

    /// The user's algorithm directories, each with the flag or variable that names it. The
    /// variables are interpreted as the library would.
    fn users_directories(&self, job: &Job) -> Vec<(&'static str, PathBuf)> {
        if let Some(directory) = &job.algo_dir {
            return vec![("--algo-dir", directory.clone())];
        }
        let set = |name| Some((name, self.variable(name).filter(|it| !it.is_empty())?));
        let Some((name, value)) = set(ALGORITHM_LIST).or_else(|| set("MSCCL_ALGO_DIR")) else {
            return Vec::new();
        };
        if name != ALGORITHM_LIST || job.wdir.join(value).is_dir() {
            return vec![(name, job.wdir.join(value))];
        }
        let listed = env::split_paths(value).filter(|it| !it.as_os_str().is_empty());
        listed.map(|it| (name, job.wdir.join(it))).collect()
    }

    /// The programs for an attempt. One that `--sync` has brought is not copied again, since that copy
    /// could be of another age than the files around it.
    pub fn programs_after_sync(&self, job: &Job) -> Vec<ProgramSpec> {
        let adapt = |program: &ProgramSpec| {
            let file = job.local_program(program.command[0].as_ref());
            ProgramSpec {
                digest: program.digest.filter(|_| !self.is_synced(&file)),
                ..program.clone()
            }
        };
        self.programs.iter().map(adapt).collect()
    }

    /// Whether `--sync` has left this file of the user's on every host.
    pub fn is_synced(&self, file: &Path) -> bool {
        self.sources.first().is_some_and(|it| it.covers(file))
    }

    /// The file to send to a host that lacks one of the job's programs.
    pub fn program_file(&self, job: &Job, index: usize) -> PathBuf {
        let copy = self.copies.get(&index).cloned();
        copy.unwrap_or_else(|| job.local_program(job.programs[index].command[0].as_ref()))
    }

    /// What `rcx tune` saved for the job, which comes after the user's directories.
    pub fn tuned(&self, target: &Target<'_>) -> Result<Option<Algorithms>> {
        let is_users = |path: &PathBuf| self.algorithms.iter().any(|it| it.source == *path);
        let tuned = target.tuned().filter(|it| !is_users(it));
        tuned.map(|it| Algorithms::prove(it, self.algorithms.len())).transpose()
    }

    /// The value of a variable that the head forwards.
    fn variable(&self, name: &str) -> Option<&OsString> {
        self.environment.iter().rfind(|(key, _)| key == name).map(|(_, value)| value)
    }
}

impl Algorithms {
    /// Verifies a directory and encodes its files. `position` keeps apart directories that have the
    /// same name.
    fn prove(source: PathBuf, position: usize) -> Result<Self> {
        let export = AlgoSet::load(&source).and_then(|directory| directory.export()).map_err(|error| {
            Error::usage(format!(
                "{error}\nCorrect it or take it out of the algorithm directory; `rcx algo check` tests files."
            ))
        })?;
        export.warnings.iter().for_each(log::warn);
        // `RCX_ALGO_DIR` is a colon-separated list, so the name may not contain a colon.
        let name =
            source.file_name().map_or("user".into(), |it| it.to_string_lossy().replace(':', "_"));
        let copy = Path::new("algorithms").join(position.to_string()).join(name);
        let file =
            |(name, bytes)| SetupRequest::File { path: copy.join::<String>(name).into(), bytes };
        let files = Frames::new(export.files.into_iter().map(file));
        Ok(Self { source, files, copy })
    }
}

fn port(text: &OsString) -> Result<u16> {
    let port = text.to_str().and_then(|text| text.parse().ok()).filter(|&port| port > 0);
    port.ok_or_else(|| {
        Error::usage(format!("MASTER_PORT is {text:?}; give a number from 1 to 65535"))
    })
}

pub fn topology(file: &Path) -> Result<Frames> {
    let bytes = Description::read(file).map_err(Error::usage)?.text().into();
    Ok(Frames::new([SetupRequest::File { path: TOPOLOGY_FILE.into(), bytes }]))
}

/// `None` if this machine has no runnable file at that path. Each host then looks for its own.
fn digest(program: &Path) -> Option<[u8; 32]> {
    let can_run = program::is_executable(program)
        || (program.is_file() && program::is_python(program.as_ref()));
    can_run.then(|| os::file_digest(program).ok()).flatten()
}
