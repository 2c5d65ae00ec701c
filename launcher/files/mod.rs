//! The work on files behind `--sync`, `--fetch` and the comparison of Python code, for the head and
//! the agent. Nothing here uses the network.

mod flush;
mod imports;
pub mod inbox;
pub mod listing;
pub mod mirror;
pub mod modules;
mod plan;
pub mod record;
pub mod sharing;
pub mod side_copy;
pub mod stream;
#[cfg(test)]
mod tests;

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use sha2::{Digest as _, Sha256};
use tempfile::{NamedTempFile, TempPath};

use crate::base::{format, os};
use crate::protocol::files::{Digest, Kind};
use crate::protocol::stage::Stamp;

/// The directory in a mirror that holds rcx's records. rcx's passing files start with this too.
pub const STATE: &str = ".rcx-sync";
pub const PYCACHE: &str = "__pycache__";

/// A file in the head's directory, by which a host can tell that it has the same one. Inodes and
/// times would not do, since machines that are made from one image agree on them.
pub fn create_marker(directory: &Path, token: u64) -> Option<NamedTempFile> {
    tempfile::Builder::new().prefix(&marker(token)).rand_bytes(0).tempfile_in(directory).ok()
}

pub fn has_marker(directory: &Path, token: u64) -> bool {
    directory.join(marker(token)).exists()
}

fn marker(token: u64) -> String {
    format!("{STATE}-{token:016x}")
}

/// The permissions that others have on a directory, given that they must pass those above it.
pub fn effective_mode(directory: &Path) -> u32 {
    let real = directory.canonicalize().unwrap_or_else(|_| directory.into());
    let mode = |path: &Path| fs::metadata(path).map_or(0o700, |it| it.mode() & 0o777);
    let passing = |path: &Path| match mode(path) & 0o011 {
        0 => 0o700,
        0o010 => 0o770,
        _ => 0o777,
    };
    real.ancestors().skip(1).fold(mode(&real), |all, it| all & passing(it)) | 0o700
}

/// Whether a relative path names something inside the directory that it is joined to.
pub fn stays_inside(path: &Path) -> bool {
    path.components().all(|it| matches!(it, Component::Normal(_)))
}

/// Removes what Python compiled from a module. Python would trust it after an edit that kept the
/// size and the second.
pub fn forget_bytecode(module: &Path) {
    let Some(stem) = module.file_stem().filter(|_| module.extension() == Some("py".as_ref()))
    else {
        return;
    };
    let (folder, start) =
        (module.with_file_name(PYCACHE), [stem.as_encoded_bytes(), b"."].concat());
    for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
        let name = entry.file_name().into_encoded_bytes();
        if name.starts_with(&start) && name.ends_with(b".pyc") {
            let _ = fs::remove_file(entry.path());
        }
    }
    let _ = fs::remove_dir(folder);
}

fn is_code(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "py" || it == "sh")
}

fn finish(hash: Sha256) -> Digest {
    Digest::from_le_bytes(*hash.finalize().first_chunk().expect("SHA-256 has 32 bytes"))
}

/// What is at `path`, without following a link there.
fn look(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// Reads what `found` describes, unless its digest is known. `None` for a pipe, socket or device.
fn describe(path: &Path, found: &Metadata, known: Option<Digest>) -> io::Result<Option<Kind>> {
    let (mode, stamp) = (found.mode() & 0o777, Stamp::of(found));
    let read = || {
        let (mut file, mut hash) = (File::open(path)?, Sha256::new());
        io::copy(&mut file, &mut hash)?;
        if Stamp::of(&file.metadata()?) == stamp { Ok(finish(hash)) } else { Err(changed()) }
    };
    Ok(if found.is_file() {
        let digest = known.map_or_else(read, Ok)?;
        Some(Kind::File { size: stamp.size, digest, mode, modified: stamp.modified })
    } else if found.is_symlink() {
        Some(Kind::Link(fs::read_link(path)?.into()))
    } else {
        found.is_dir().then_some(Kind::Directory { mode })
    })
}

/// Whether what `found` describes has the content of `kind`.
fn holds(path: &Path, found: &Metadata, kind: &Kind) -> io::Result<bool> {
    let may_be_equal = kind.size() == found.is_file().then_some(found.len());
    Ok(may_be_equal && describe(path, found, None)?.is_some_and(|it| it.has_content_of(kind)))
}

/// Renames a file or link. It fails, and changes nothing, if the new name is taken.
fn rename_to_new(from: &Path, to: &Path) -> io::Result<()> {
    let mut from = TempPath::try_from_path(from)?;
    from.disable_cleanup(true);
    Ok(from.persist_noclobber(to)?)
}

/// `path` with a dot and `suffix` added.
fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.extend([".", suffix].map(std::ffi::OsStr::new));
    name.into()
}

fn changed() -> io::Error {
    io::Error::other("it changed while it was being copied")
}

/// A path as it may be printed.
pub fn shown(path: impl AsRef<Path>) -> String {
    format::plain(&path.as_ref().to_string_lossy()).to_string()
}

/// For `map_err`: puts the path in front of the reason.
fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {}", shown(path), os::reason(&error)))
}

/// The first few, and how many more there are.
pub fn some_of(paths: &[impl AsRef<Path>]) -> String {
    format::some_of(paths.iter().map(shown))
}
