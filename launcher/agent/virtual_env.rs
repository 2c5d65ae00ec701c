//! Keeps a host that lacks the head's Python environment from running another Python in its place.
//!
//! A program that plainly needs the environment is refused before any rank starts. A wrapper script
//! may or may not need it, so its `PATH` gets stand-ins that fail with the same message.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::workspace::Workspace;
use crate::base::error::{Error, Result, code};
use crate::base::log;
use crate::base::program::{is_executable, is_python};
use crate::protocol::VirtualEnv;

/// In the scratch directory.
const STAND_INS: &str = "missing-python";

/// The programs of the head's environment that this host lacks.
pub struct MissingEnv {
    pub bin: PathBuf,
    programs: Vec<OsString>,
}

/// Whether a copied environment's `python` leads to another version than its packages are for.
fn has_other_python(bin: &Path) -> bool {
    let python = bin.join("python").canonicalize().unwrap_or_default();
    let name = python.file_name().filter(|it| it.as_encoded_bytes().starts_with(b"python3."));
    bin.with_file_name(crate::files::STATE).exists()
        && name.is_some_and(|it| !bin.with_file_name("lib").join(it).exists())
}

impl MissingEnv {
    pub fn find(VirtualEnv { bin, mut programs }: VirtualEnv) -> Option<Self> {
        let bin = PathBuf::from(bin);
        let is_usable = !has_other_python(&bin);
        programs.retain(|name| !(is_usable && is_executable(&bin.join(name))));
        (!programs.is_empty()).then_some(Self { bin, programs })
    }

    /// Fails if `program` would come from the environment.
    pub fn check(&self, program: &OsStr, host: &str) -> Result<()> {
        let needed = if is_python(program) { "python".as_ref() } else { program };
        match self.programs.iter().any(|name| name == needed) {
            true => Err(Error::new(code::NOT_FOUND, self.explain(program, needed, host))),
            false => Ok(()),
        }
    }

    /// Returns the directory that holds them.
    pub fn write_stand_ins(&self, workspace: &Workspace) -> Result<PathBuf> {
        for name in &self.programs {
            let message = log::format(self.explain(name, name, workspace.name()));
            let quoted = shlex::try_quote(&message).map_err(Error::launch)?;
            let script = format!("#!/bin/sh\nprintf %s {quoted} >&2\nexit {}\n", code::NOT_FOUND);
            workspace.append(Path::new(STAND_INS).join(name).as_ref(), script.as_bytes())?;
        }
        Ok(workspace.scratch().join(STAND_INS))
    }

    fn explain(&self, program: &OsStr, needed: &OsStr, host: &str) -> String {
        format!(
            "cannot run {} on {host}: it lacks {} of the active Python environment\n\
             Give --sync if the host has that version of Python, create the environment there, or deactivate it to use each host's own Python.",
            program.display(),
            self.bin.join(needed).display()
        )
    }
}
