//! A job's private directory in the cache, for the files that the head sends.
//!
//! A copied script may save its results beside itself. So rcx lists the files that it writes here,
//! and removes only those.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The names of rcx's own files, each ended by a zero byte.
const LIST: &str = ".rcx-files";

/// Appends to the file `name`, which is relative to `scratch`.
pub fn append(scratch: &Path, name: &OsStr, bytes: &[u8]) -> io::Result<()> {
    let open = |path: &Path| File::options().append(true).create(true).mode(0o700).open(path);
    let path = scratch.join(name);
    if !path.exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(scratch))?;
        open(&scratch.join(LIST))?.write_all(&[name.as_bytes(), b"\0"].concat())?;
    }
    open(&path)?.write_all(bytes)
}

/// Removes rcx's own files. If the job has written others, returns the directory that holds them.
pub fn clear(scratch: &Path) -> Option<PathBuf> {
    let list = fs::read(scratch.join(LIST)).unwrap_or_default();
    for name in list.split(|&byte| byte == 0).map(OsStr::from_bytes).chain([LIST.as_ref()]) {
        let _ = fs::remove_file(scratch.join(name));
    }
    remove_empty(scratch);
    let mut kept = scratch.exists().then(|| scratch.to_owned())?;
    while let [only] = &entries(&kept)[..]
        && is_directory(only)
    {
        kept = only.clone();
    }
    Some(kept)
}

fn remove_empty(directory: &Path) {
    for inner in entries(directory).iter().filter(|it| is_directory(it)) {
        if inner.ends_with("__pycache__") {
            // Python compiled the copied script, which has gone.
            let _ = fs::remove_dir_all(inner);
        }
        remove_empty(inner);
    }
    let _ = fs::remove_dir(directory);
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn is_directory(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|it| it.is_dir())
}
