//! Which directory `--sync` mirrors and where to, and which paths `--fetch` brings back.

use std::env;
use std::path::{Component, Path, PathBuf};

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
        let source = if base.starts_with(&current) { current } else { base.clone() };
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
        if syncs
            && env::home_dir()
                .is_some_and(|home| home.canonicalize().unwrap_or(home).starts_with(&source))
        {
            return Err(Error::usage(format!(
                "--sync would copy all of {}, with your keys and settings\nStart rcx in the project's own folder.",
                source.display()
            )));
        }
        let fetched = fetched.iter().map(|path| {
            // A job file's relative paths arrive as FOLDER/./PATH.
            let bytes = path.as_os_str().as_encoded_bytes();
            let is_from_file = path.is_absolute() && memchr::memmem::find(bytes, b"/./").is_some();
            let path = path.strip_prefix(&base).ok().filter(|_| is_from_file).unwrap_or(path);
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
        let destination = if is_around { source.clone() } else { wdir.into() };
        Ok(Self { project: syncs.then_some((source, destination)), fetched, local_wdir })
    }
}

impl super::Job {
    /// Where this machine has a program that the ranks name by a relative path.
    pub fn local_program(&self, name: &Path) -> PathBuf {
        let syncs = self.transfers.project.is_some();
        if syncs { &self.transfers.local_wdir } else { &self.wdir }.join(name)
    }
}
