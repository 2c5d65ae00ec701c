//! Puts the binary into the cache, where other hosts may be doing the same.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sha2::{Digest, Sha256};

use crate::{Archive, Secret};

/// A symlink beside the binary, until that is installed. Its target is the cache's ID.
const CACHE_ID: &str = "installing";

pub struct Target {
    path: PathBuf,
    size: u64,
    digest: Vec<u8>,
    /// The temporary directory that holds this program. deploy.sh removes it.
    own_directory: PathBuf,
}

pub enum Failure {
    Damaged,
    NoRoom,
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::NoRoom
    }
}

impl Target {
    pub fn new(mut arguments: impl Iterator<Item = OsString>) -> Option<Self> {
        Some(Self {
            path: arguments.next()?.into(),
            size: arguments.next()?.to_str()?.parse().ok()?,
            digest: hex::decode(arguments.next()?.to_str()?).ok()?,
            own_directory: Path::new(&env::args_os().next()?).parent()?.into(),
        })
    }

    /// Returns a word that is equal on hosts that share this cache. The first to come chooses it.
    /// Equal words are only a hint, since a cache can be cloned.
    pub fn cache_id(&self) -> String {
        let (link, own) = (self.path.with_file_name(CACHE_ID), &self.own_directory);
        let _ = symlink(own, &link);
        let id = fs::read_link(link).unwrap_or_else(|_| own.clone());
        hex::encode(&Sha256::digest(id.as_os_str().as_encoded_bytes())[..8])
    }

    pub fn is_installed(&self) -> bool {
        // NFS remembers that the name was absent, until its directory is opened again.
        let _ = self.path.parent().map(fs::read_dir);
        let is_whole = fs::symlink_metadata(&self.path).is_ok_and(|it| {
            it.is_file() && it.len() == self.size && it.permissions().mode() & 0o100 != 0
        });
        if is_whole {
            let _ = fs::remove_file(self.path.with_file_name(CACHE_ID));
        }
        is_whole
    }

    /// Installs the binary while its archive arrives. Returns the archive, if it `keeps` that.
    pub fn install(
        &self,
        source: impl Read,
        key: &Secret,
        keeps: bool,
        mut on_progress: impl FnMut(),
    ) -> Result<Archive, Failure> {
        let (draft, mut hash) = (self.own_directory.join("draft"), Sha256::new());
        let file = File::options().write(true).create(true).truncate(true).mode(0o700).open(&draft);
        let mut file = file.map_err(Failure::from);
        // After a failure the rest is still read, or it would be taken for the head's next order.
        let write = |piece: Option<&[u8]>| {
            on_progress();
            let Ok(open) = &mut file else { return };
            let written = piece.ok_or(Failure::Damaged).and_then(|piece| {
                hash.update(piece);
                Ok(open.write_all(piece)?)
            });
            if let Err(failure) = written {
                file = Err(failure);
            }
        };
        let archive = Archive::open(source, self.size, key, keeps, write);
        let (archive, file) = (archive.map_err(|_| Failure::Damaged)?, file?);
        if !hash.finalize().starts_with(&self.digest) {
            return Err(Failure::Damaged);
        }
        // NFS may report a full disk only when a descriptor is closed, which `File` would ignore.
        nix::unistd::close(file).map_err(io::Error::from)?;
        // Never replace a good copy: on a shared home, another host's agent may be running it.
        if fs::hard_link(&draft, &self.path).is_err() && !self.is_installed() {
            fs::rename(&draft, &self.path)?;
        }
        self.is_installed().then_some(archive).ok_or(Failure::NoRoom)
    }

    /// An agent unpacks the library first, and then exits at the end of its input. If this fails,
    /// the real agent says why.
    pub fn unpack(&self) {
        let mut agent = Command::new(&self.path);
        agent.arg("agent").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let _ = agent.status();
    }
}
