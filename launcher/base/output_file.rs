//! Keeps a flag that names an output file from destroying a file of another kind.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::error::{Error, Result};

/// Fails if `path` holds anything but an earlier output of `flag`, which starts with `start`.
pub fn check(flag: &str, path: &Path, start: &str) -> Result<()> {
    if !path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0) {
        return Ok(());
    }
    let mut found = vec![0; start.len()];
    let is_read = File::open(path).and_then(|mut file| file.read_exact(&mut found)).is_ok();
    if is_read && found == start.as_bytes() {
        return Ok(());
    }
    Err(Error::usage(format!(
        "{flag} would overwrite {}, which it did not write\nName a new file after {flag}.",
        path.display()
    )))
}
