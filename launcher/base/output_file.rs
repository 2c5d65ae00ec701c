//! Keeps a flag that names an output file from destroying a file of another kind.

use std::fs::File;
use std::io::{self, Read, Write};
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

/// Appends to a file that was empty, until another process writes to it: that one's bytes come first.
pub struct Exclusive {
    file: File,
    written: u64,
}

impl Exclusive {
    pub fn new(file: File) -> Self {
        Self { file, written: 0 }
    }
}

impl Write for Exclusive {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.file.metadata().is_ok_and(|it| it.is_file() && it.len() != self.written) {
            return Err(io::Error::other("another program has written to it; name a new file"));
        }
        self.file.write(bytes).inspect(|&length| self.written += length as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
