//! Makes this host ready for ranks: their environment, directory, programs and sent files.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rcx_runtime::topology;

use super::program::{self, Invocation};
use crate::base::error::{Error, Result};
use crate::base::{environment, os};
use crate::install::cache::{self, Installation};
use crate::protocol::{AgentId, Prepare, Ready, TOPOLOGY_FILE};

pub struct Workspace {
    name: String,
    installation: Installation,
    /// Private, made only if a file is sent, and removed at the end.
    scratch: PathBuf,
    /// `None` for a program that cannot run here.
    programs: Vec<Option<Invocation>>,
}

impl Workspace {
    pub fn new(agent_id: AgentId) -> Result<Self> {
        os::raise_open_file_limit();
        let installation = cache::install()?;
        let scratch = agent_id.directory(&installation.root);
        Ok(Self { name: "this host".into(), installation, scratch, programs: Vec::new() })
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

    /// Takes on the ranks' environment and directory, so that they inherit both and so that
    /// detection sees what they will see. No other thread may have been started.
    pub fn prepare(&mut self, prepare: Prepare) -> Result<Ready> {
        for (name, _) in env::vars_os().filter(|(name, _)| environment::is_a_launchers(name)) {
            set_variable(&name, None);
        }
        prepare.environment.iter().for_each(|(name, value)| set_variable(name, Some(value)));
        let search = prepend(&self.installation.lib_dir, "LD_LIBRARY_PATH");
        set_variable("LD_LIBRARY_PATH".as_ref(), Some(&search));

        let wdir_fault = prepare.wdir.and_then(|wdir| enter(wdir.as_ref()));
        let (invocations, programs) = (prepare.programs.into_iter().enumerate())
            .map(|(index, wanted)| match program::find(wanted, index, self, wdir_fault.is_none()) {
                Ok((invocation, presence)) => (Some(invocation), Ok(presence)),
                Err(error) => (None, Err(error)),
            })
            .unzip();
        self.programs = invocations;

        let topology = if prepare.is_described {
            let file = self.scratch.join(TOPOLOGY_FILE);
            set_variable("RCX_TOPOLOGY".as_ref(), Some(file.as_ref()));
            topology::from_file(&file).map_err(Error::usage)?
        } else {
            topology::detect()
        };
        Ok(Ready { topology, wdir_fault, programs })
    }

    /// Adds to a file under the private directory.
    pub fn append(&self, path: &OsStr, bytes: &[u8]) -> Result<()> {
        let path = self.scratch.join(path);
        let write = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(&path))?;
            File::options().append(true).create(true).mode(0o700).open(&path)?.write_all(bytes)
        };
        write().map_err(|error| {
            Error::launch(format!(
                "cannot write {} on {}: {error}\n\
                 Free some space there, or set RCX_CACHE_DIR in that host's login environment.",
                path.display(),
                self.name
            ))
        })
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.scratch);
    }
}

/// The search path in `variable`, with `directory` put first.
pub fn prepend(directory: &Path, variable: &str) -> OsString {
    let mut search = OsString::from(directory);
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        search.extend([":".as_ref(), rest.as_os_str()]);
    }
    search
}

/// On failure, returns the reason and the directory that the agent stays in.
fn enter(wdir: &Path) -> Option<(String, String)> {
    let entered = env::set_current_dir(wdir);
    let now =
        if entered.is_ok() { wdir.to_owned() } else { env::current_dir().unwrap_or_default() };
    set_variable("PWD".as_ref(), Some(now.as_ref()));
    entered.err().map(|error| (os::reason(&error), now.display().to_string()))
}

fn set_variable(name: &OsStr, value: Option<&OsStr>) {
    // SAFETY: only `Workspace::prepare` gets here, while the agent still has one thread.
    unsafe {
        match value {
            Some(value) => env::set_var(name, value),
            None => env::remove_var(name),
        }
    }
}
