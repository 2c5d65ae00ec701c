//! Finds out which machines see one directory. Inodes and times would not do, since machines that
//! are made from one image agree on them.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempPath;

use crate::base::os;

/// The first machine to come leaves a random number in the directory, and the others read it.
#[derive(Default)]
pub struct Sharing {
    /// Equal on machines that share the directory. `None` if no rank could write to it.
    pub id: Option<u64>,
    _link: Option<TempPath>,
}

impl Sharing {
    /// Keep the result until all machines have looked with the same `token`.
    pub fn look(directory: &Path, token: u64) -> Self {
        let (link, own) = (directory.join(super::marker(token)), os::random());
        let read = || fs::read_link(&link).ok()?.to_str()?.parse().ok();
        match symlink(own.to_string(), &link).map_err(|it| it.kind()) {
            Ok(()) => Self { id: Some(own), _link: TempPath::try_from_path(&link).ok() },
            Err(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => Self::default(),
            Err(_) => Self { id: read().or(Some(own)), _link: None },
        }
    }
}
