//! What ranks need on this host: the unpacked library, a scratch directory for files from the head,
//! their programs, their working directory and the topology.

use std::ffi::OsStr;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rcx_runtime::topology::{self, Description, HostTopology, Variables};

use super::program::{self, Invocation};
use super::rank_env::RankEnv;
use super::virtual_env::MissingEnv;
use super::{cores, pbs, pmi};
use crate::base::error::{Error, Result};
use crate::base::{format, limits, os};
use crate::files::modules;
use crate::files::sharing::Sharing;
use crate::install::cache::{self, Installation};
use crate::install::scratch;
use crate::protocol::{
    AgentId, HostCode, Prepare, ProgramSpec, Ready, Script, Start, TOPOLOGY_FILE,
};

pub struct Workspace {
    name: String,
    installation: Installation,
    /// Private, made only if a file is sent, and cleared at the end.
    scratch: PathBuf,
    /// Where the agent started.
    login_directory: PathBuf,
    /// `None` for a program that cannot run here.
    programs: Vec<Option<Invocation>>,
    /// The ranks' environment, up to the host layer.
    env: RankEnv,
    topology: HostTopology,
    core_claims: Vec<UnixDatagram>,
    /// Kept until the ranks start, when all hosts have looked.
    sharing: Sharing,
}

impl Workspace {
    pub fn new(agent_id: AgentId) -> Result<Self> {
        os::raise_open_file_limit();
        os::keep_freed_memory();
        let installation = cache::install()?;
        let scratch = agent_id.directory(&installation.root);
        let (programs, env, topology, core_claims) = Default::default();
        Ok(Self {
            name: "this host".into(),
            installation,
            scratch,
            login_directory: env::current_dir().unwrap_or_default(),
            programs,
            env,
            topology,
            core_claims,
            sharing: Sharing::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn set_name(&mut self, name: String) {
        self.name = name;
    }

    pub fn cache(&self) -> &Path {
        &self.installation.root
    }

    pub fn lib_dir(&self) -> &Path {
        &self.installation.lib_dir
    }

    pub fn keep_files(&mut self) {
        self.installation.keep(&self.scratch);
    }

    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub fn program(&self, index: usize) -> &Invocation {
        self.programs[index].as_ref().expect("the head starts only programs that were found")
    }

    pub fn env(&self) -> &RankEnv {
        &self.env
    }

    pub fn topology(&self) -> &HostTopology {
        &self.topology
    }

    /// Lets a copied script find the checkpoints that it saved beside itself before a restart.
    pub fn inherit(&self, earlier: AgentId) {
        let directory = earlier.directory(self.cache());
        if scratch::clear(&directory).is_some() {
            // This fails if a later attempt's files are there already.
            let _ = fs::rename(directory, &self.scratch);
        }
    }

    /// Undoes what an attempt's set-up did.
    pub fn reset(&mut self) {
        self.core_claims.clear();
        // If this fails, so does a start there, which `prepare` reports.
        let _ = env::set_current_dir(&self.login_directory);
    }

    /// Enters the ranks' directory, and looks for programs and GPUs as their environment shows
    /// them.
    pub fn prepare(&mut self, prepare: Prepare) -> Result<Ready> {
        limits::raise_to(&prepare.limits);
        limits::add_to_umask(prepare.umask);
        let (pwd, wdir_fault) = prepare.wdir.map(|wdir| enter(wdir.into())).unzip();
        let wdir_fault = wdir_fault.flatten();
        if let Some((pwd, token)) = pwd.as_ref().zip(prepare.sharing_token) {
            self.sharing = Sharing::look(pwd, token);
        }
        let described = prepare.is_described.then(|| self.scratch.join(TOPOLOGY_FILE));
        self.env = RankEnv::new(&prepare.environment).with_host(
            self.lib_dir(),
            pwd.as_deref(),
            described.as_deref(),
        );
        pbs::join_job(&mut self.env, &self.name)?;
        let missing = prepare.virtual_env.and_then(MissingEnv::find);
        if let Some(missing) = &missing {
            let stand_ins = missing.write_stand_ins(self)?;
            self.env.search_after(&missing.bin, &stand_ins);
        }
        let mut programs = prepare.programs;
        let compare = |script: &Script| match wdir_fault {
            None => super::modules::compare(script, &mut programs[script.program]),
            Some(_) => HostCode::default(),
        };
        let code = prepare.scripts.iter().map(compare).collect();
        let list = |&index: &usize| {
            let start = modules::Start::of(&programs[index].command);
            start.map(|it| it.code("".as_ref())).unwrap_or_default()
        };
        let own_code = prepare.listed_programs.iter().map(list).collect();
        let find = |(index, wanted): (usize, ProgramSpec)| {
            missing.iter().try_for_each(|it| it.check(&wanted.command[0], &self.name))?;
            program::find(wanted, index, self, wdir_fault.is_none())
        };
        let (invocations, programs) = (programs.into_iter().enumerate().map(find))
            .map(|found| match found {
                Ok((invocation, presence)) => (Some(invocation), Ok(presence)),
                Err(error) => (None, Err(error)),
            })
            .unzip();
        self.programs = invocations;
        // The loader works while the topology is read and the head places the ranks.
        if let [Some(only)] = &self.programs[..] {
            pmi::start_listing(&only.executable, &self.env);
        }
        let variables = Variables::from_lookup(|name| self.env.get(name).map(Into::into));
        self.topology = match described {
            Some(file) => Description::read(&file).map_err(Error::usage)?.host(&variables),
            None => topology::detect_with(&variables),
        };
        Ok(Ready {
            topology: self.topology.clone(),
            wdir_fault,
            wdir_id: self.sharing.id,
            programs,
            code,
            own_code,
        })
    }

    /// Ends the set-up, and claims the ranks' cores.
    pub fn begin(&mut self, start: &mut Start) {
        self.sharing = Sharing::default();
        if start.job.claims_cores {
            self.core_claims = cores::claim(&mut start.ranks, &self.topology);
        }
    }

    /// Appends to a file in the scratch directory.
    pub fn append(&self, path: &OsStr, bytes: &[u8]) -> Result<()> {
        scratch::append(&self.scratch, path, bytes).map_err(|error| {
            Error::launch(format!(
                "cannot write {} on {}: {error}\n\
                 Free some space there, or set RCX_CACHE_DIR in that host's login environment.",
                self.scratch.join(path).display(),
                self.name
            ))
        })
    }

    /// Removes the files that the head sent. Returns a note if the job left its own among them.
    pub fn clear(&self) -> Option<String> {
        clear(&self.scratch, &self.name)
    }
}

/// [`Workspace::clear`] for any agent's scratch directory.
pub fn clear(directory: &Path, host: &str) -> Option<String> {
    let kept = format::plain(&scratch::clear(directory)?.to_string_lossy());
    Some(format!("what the job wrote beside its copied program is on {host}, in {kept}"))
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Returns the directory that the agent is in afterwards, and a `Ready::wdir_fault`.
fn enter(wdir: PathBuf) -> (PathBuf, Option<(String, String)>) {
    let Err(error) = env::set_current_dir(&wdir) else { return (wdir, None) };
    let instead = env::current_dir().unwrap_or_default();
    let fault = (os::reason(&error), instead.display().to_string());
    (instead, Some(fault))
}
