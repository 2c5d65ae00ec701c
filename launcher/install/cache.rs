//! The private per-user cache, into which the binary unpacks its library and headers.
//!
//! remote/deploy.sh picks the same places by the same rules when it copies the binary to a host.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::statvfs::{FsFlags, statvfs};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::geteuid;
use sha2::{Digest, Sha256};

use super::embedded::{FILES, LIBRARY_DIGEST};
use super::pruning;
use crate::base::error::{Error, Result};
use crate::base::os;

/// A symlink to the installation that was used last.
pub(super) const CURRENT: &str = "current";
/// The owner that root's files appear to have inside a user namespace.
const NOBODY: u32 = 65534;

pub struct Installation {
    /// The cache itself, which every version of rcx shares. Only the user can enter it.
    pub root: PathBuf,
    pub lib_dir: PathBuf,
    pub include_dir: PathBuf,
    /// The entries that this process depends on.
    used: Vec<PathBuf>,
    renewed: Instant,
}

impl Installation {
    fn new(root: PathBuf, version: PathBuf) -> Self {
        let (lib_dir, include_dir) = (version.join("lib"), version.join("include"));
        // On a remote host the binary itself is in the cache, and must not be pruned.
        let own = env::current_exe().ok().and_then(|it| Some(it.parent()?.to_owned()));
        let used = own.filter(|it| it.parent() == Some(&root)).into_iter().chain([version]);
        let used: Vec<PathBuf> = used.collect();
        if used.iter().filter(|it| pruning::renew(it)).count() > 0 {
            pruning::prune(&root);
        }
        Self { root, lib_dir, include_dir, used, renewed: Instant::now() }
    }

    /// A prefix that survives upgrades: it links to the version that ran last.
    pub fn lasting_prefix(&self) -> PathBuf {
        self.root.join(CURRENT)
    }

    /// Keeps this installation and the entry `also` from being pruned. A process that may run for
    /// weeks calls this regularly.
    pub fn keep(&mut self, also: &Path) {
        if self.renewed.elapsed() > pruning::DAY {
            self.renewed = Instant::now();
            for entry in self.used.iter().map(PathBuf::as_path).chain([also]) {
                pruning::renew(entry);
            }
        }
    }
}

/// Unpacks the embedded files into the first place that is private, writable and executable.
pub fn install() -> Result<Installation> {
    let mut refusals = String::new();
    for place in places() {
        match private_directory(&place).and_then(|root| Ok((unpack(&root)?, root))) {
            Ok((version, root)) => return Ok(Installation::new(root, version)),
            Err(error) => refusals += &format!("  {}: {error}\n", place.display()),
        }
    }
    Err(Error::launch(format!(
        "found no place for rcx's library:\n{refusals}\
         Set RCX_CACHE_DIR to a directory that only you can write to and that may hold programs."
    )))
}

/// The first 128 bits of a SHA-256 digest, which name its contents in the cache.
pub fn key(digest: &[u8]) -> String {
    hex::encode(&digest[..16])
}

fn places() -> Vec<PathBuf> {
    let set = os::absolute_path;
    let own = format!("rcx-{}", geteuid());
    let cache_home = os::base_directory("XDG_CACHE_HOME", ".cache");
    let mut places: Vec<PathBuf> = Vec::new();
    places
        .extend([set("RCX_CACHE_DIR"), cache_home].into_iter().flatten().map(|it| it.join("rcx")));
    places.extend(set("TMPDIR").map(|it| it.join(&own)));
    places.extend(["/var/tmp", "/tmp", "/dev/shm"].map(|it| Path::new(it).join(&own)));
    places
}

/// Creates `place` if needed, and returns its real path if no other user can change its contents.
fn private_directory(place: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(place)?;
    let user = geteuid().as_raw();
    // Check the real path, since a symlink on the way could be changed after the checks.
    let root = place.canonicalize()?;
    let found = fs::symlink_metadata(&root)?;
    if place.is_symlink() || !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        return Err(io::Error::other("it is a link, or not yours alone"));
    }
    for parent in root.ancestors().skip(1) {
        let found = fs::metadata(parent)?;
        let open = found.mode() & 0o022 != 0 && found.mode() & 0o1000 == 0;
        if open || ![0, user, NOBODY].contains(&found.uid()) {
            return Err(io::Error::other(format!("others can change {}", parent.display())));
        }
    }
    if root.as_os_str().as_encoded_bytes().iter().any(|byte| b":; $".contains(byte)) {
        return Err(io::Error::other(
            "the loader cannot take a path with ':', ';', '$' or a space",
        ));
    }
    if statvfs(&root)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("its file system is mounted noexec"));
    }
    Ok(root)
}

/// Returns the directory under `root` that holds exactly the embedded files.
fn unpack(root: &Path) -> io::Result<PathBuf> {
    let library = Sha256::new_with_prefix(LIBRARY_DIGEST);
    let digest = FILES[1..].iter().fold(library, |hash, (_, it)| hash.chain_update(it)).finalize();
    let name = key(&digest);
    let version = root.join(&name);
    if is_unchanged(root, &name) {
        return Ok(version);
    }
    pruning::renew(&version);
    for (path, contents) in FILES {
        let path = version.join(path);
        if !holds(&path, contents) {
            write_whole(&path, contents)?;
        }
    }
    let link = pruning::passing_name(root);
    // A failure is harmless: the next start compares again, and an older version stays current.
    let _ = symlink(&name, &link).and_then(|()| fs::rename(&link, root.join(CURRENT)));
    pruning::prune(root);
    Ok(version)
}

/// Whether no file of this version has changed since all were last compared, which is when the link
/// to it was made. Reading them at every start would take a tenth of a launch.
fn is_unchanged(root: &Path, name: &str) -> bool {
    let link = root.join(CURRENT);
    let Ok(compared) = fs::symlink_metadata(&link) else { return false };
    // A crash may have left a file with its size and times, but without its data.
    let age = compared.modified().ok().and_then(|it| it.elapsed().ok());
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from);
    let is_older = |(path, contents): &(&str, &[u8])| {
        // Unlike the time of modification, no program can set this one back.
        fs::symlink_metadata(root.join(name).join(path)).is_ok_and(|it| {
            it.is_file()
                && it.len() == contents.len() as u64
                && (it.ctime(), it.ctime_nsec()) < (compared.ctime(), compared.ctime_nsec())
        })
    };
    age.zip(uptime.ok()).is_some_and(|(age, uptime)| age < uptime)
        && fs::read_link(link).is_ok_and(|it| it == Path::new(name))
        && FILES.iter().all(is_older)
}

fn holds(path: &Path, contents: &[u8]) -> bool {
    let Ok(mut file) = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path) else {
        return false;
    };
    let mut found = [0; 64 << 10];
    file.metadata().is_ok_and(|it| it.len() == contents.len() as u64)
        && contents.chunks(found.len()).all(|piece| {
            let found = &mut found[..piece.len()];
            file.read_exact(found).is_ok() && found == piece
        })
}

fn write_whole(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("the path is under the cache");
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    // Never replace a good copy: on a shared home, another host's ranks may have it mapped.
    match file.persist_noclobber(path) {
        Err(_) if holds(path, contents) => Ok(()),
        Err(damaged) => damaged.file.persist(path).map(drop).map_err(|it| it.error),
        Ok(_) => Ok(()),
    }
}
