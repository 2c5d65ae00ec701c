//! The user's private key, with which `id_server` masks the ID where the job's variables are easy
//! to guess. It is a file in the home directory, made by the first rank that needs it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::unistd::geteuid;

use crate::base::os::{random_bytes, random_number};
use crate::base::settings;
use crate::{Error, Result};

pub(super) const FILE_NAME: &str = ".rcx-key";
pub(super) const REMEDY: &str = "set RCX_JOB_SECRET to one random text for all ranks";
const KEY_BYTES: usize = 32;

pub(super) fn load() -> Result<String> {
    let Some(home) = settings::path(&["HOME"]) else {
        return Err(Error::usage(format!("HOME is not set, so it has no {FILE_NAME}; {REMEDY}")));
    };
    let path = home.join(FILE_NAME);
    let key = read(&path).or_else(|cause| match cause.kind() {
        io::ErrorKind::NotFound => create(&path).and_then(|()| read(&path)),
        _ => Err(cause),
    });
    key.map_err(|cause| {
        Error::usage(format!("cannot use {} as a private key: {cause}; {REMEDY}", path.display()))
    })
}

fn read(path: &Path) -> io::Result<String> {
    let (mut file, mut key) = (File::open(path)?, String::new());
    let found = file.metadata()?;
    if found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
        return Err(io::Error::other("it is not yours alone, and should be deleted"));
    }
    file.read_to_string(&mut key)?;
    if key.trim().len() < KEY_BYTES {
        return Err(io::Error::other("it is too short, and should be deleted"));
    }
    Ok(key.trim().into())
}

/// Creates the key file, which ranks on many hosts may do at once. A hard link appears whole and
/// replaces nothing, also on NFS, so the first wins.
fn create(path: &Path) -> io::Result<()> {
    let key = hex::encode(random_bytes::<KEY_BYTES>().map_err(io::Error::other)?);
    let draft = path.with_extension(format!("{:x}", random_number().map_err(io::Error::other)?));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = writeln!(file, "{key}").and_then(|()| file.sync_all());
    drop(file);
    let linked = written.and_then(|()| fs::hard_link(&draft, path));
    let _ = fs::remove_file(&draft);
    linked.or_else(|cause| match cause.kind() {
        io::ErrorKind::AlreadyExists => Ok(()),
        _ => Err(cause),
    })
}
