//! Which directory `--sync` mirrors and where to, and which paths `--fetch` brings back.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::{env, fs};

use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transfers {
    /// Under `--sync`: the directory here, and its path on the hosts.
    pub project: Option<(PathBuf, PathBuf)>,
    /// Absolute, or relative to the working directory.
    pub fetched: Vec<PathBuf>,
    /// The directory on this machine that stands for the ranks' working directory.
    pub local_wdir: PathBuf,
}

impl Transfers {
    /// `base` is the current directory, or a job file's. `wdir` is absolute.
    pub fn new(syncs: bool, fetched: &[PathBuf], base: PathBuf, wdir: &Path) -> Result<Self> {
        let current = super::absolute(Path::new("."))?;
        let home = env::home_dir().map(|home| home.canonicalize().unwrap_or(home));
        let holds_home = |folder: &Path| home.as_ref().is_some_and(|it| it.starts_with(folder));
        let is_project = base.starts_with(&current) && !(syncs && holds_home(&current));
        let source = if is_project { current } else { base.clone() };
        let mut plain = PathBuf::new();
        for part in wdir.components() {
            if part == Component::ParentDir {
                plain.pop();
            } else {
                plain.push(part);
            }
        }
        let is_around = plain.starts_with(&source) || source.starts_with(&plain);
        let local_wdir = match (is_around, syncs) {
            (true, _) => wdir.into(),
            (false, true) => source.clone(),
            (false, false) => base.clone(),
        };
        if syncs && holds_home(&source) {
            return Err(Error::usage(format!(
                "--sync would copy all of {}, with your keys and settings\nStart rcx in the project's own folder.",
                source.display()
            )));
        }
        let fetched = fetched.iter().map(|path| {
            // A job file's relative paths arrive as FOLDER/./PATH.
            let bytes = path.as_os_str().as_encoded_bytes();
            let cut = memchr::memmem::find(bytes, b"/./").filter(|_| path.is_absolute());
            let split = cut.map(|at| [&bytes[..at], &bytes[at + 3..]].map(OsStr::from_bytes));
            let is_from_file = |[folder, _]: &[&OsStr; 2]| {
                fs::canonicalize(folder).is_ok_and(|it| base.canonicalize().is_ok_and(|base| base == it))
            };
            let path = split.filter(is_from_file).map_or(&**path, |[_, rest]| rest.as_ref());
            if memchr::memchr2(b'*', b'?', path.as_os_str().as_encoded_bytes()).is_some() {
                return Err(Error::usage(format!(
                    "--fetch {}: patterns are not supported\nName the folder, or give --fetch for each file.",
                    path.display()
                )));
            }
            if path.components().any(|it| it == Component::ParentDir) {
                return Err(Error::usage(format!(
                    "--fetch {} leads out of its folder\nName a path inside the working directory, or an absolute one.",
                    path.display()
                )));
            }
            Ok(path.components().filter(|it| *it != Component::CurDir).collect())
        });
        let mut fetched: Vec<PathBuf> = fetched.collect::<Result<_>>()?;
        fetched.sort();
        fetched.dedup_by(|inner, outer| {
            inner.is_absolute() == outer.is_absolute() && inner.starts_with(outer)
        });
        let destination = if is_around { source.clone() } else { plain };
        Ok(Self { project: syncs.then_some((source, destination)), fetched, local_wdir })
    }
}

impl super::Job {
    /// Whether the user's machine fetches after the job's end, as under `--head`.
    pub fn is_fetched_later(&self) -> bool {
        self.remote.is_handed_over && !self.transfers.fetched.is_empty()
    }

    /// Where this machine has the ranks' code.
    pub fn local_directory(&self) -> &Path {
        if self.transfers.project.is_some() { &self.transfers.local_wdir } else { &self.wdir }
    }

    /// Where this machine has a program that the ranks name by a relative path.
    pub fn local_program(&self, name: &Path) -> PathBuf {
        self.local_directory().join(name)
    }
}
