//! Writes each rank's unmodified output to files under `--log-dir`, on the console's writer
//! threads.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::merger::Source;
use crate::protocol::OutputStream;

/// When this many files are open, all are closed, and each is reopened when it is next needed.
const MAX_OPEN: usize = 256;

pub struct Logs {
    directory: PathBuf,
    open: HashMap<Source, File>,
}

impl Logs {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, open: HashMap::new() }
    }

    /// Leaves an empty file for each stream of each rank.
    pub fn create(directory: &Path, ranks: u32) -> io::Result<()> {
        fs::create_dir_all(directory)?;
        for rank in 0..ranks {
            for stream in OutputStream::BOTH {
                File::create(path(directory, (rank, stream)))?;
            }
        }
        Ok(())
    }

    /// The error is a warning for the user.
    pub fn append(&mut self, source: Source, bytes: &[u8]) -> Result<(), String> {
        self.write(source, bytes).map_err(|error| {
            let path = path(&self.directory, source);
            format!("cannot write {}: {error}; the job goes on without its logs", path.display())
        })
    }

    fn write(&mut self, source: Source, bytes: &[u8]) -> io::Result<()> {
        if let Some(file) = self.open.get_mut(&source) {
            return file.write_all(bytes);
        }
        if self.open.len() == MAX_OPEN {
            self.open.clear();
        }
        let file = File::options().append(true).open(path(&self.directory, source))?;
        self.open.entry(source).or_insert(file).write_all(bytes)
    }
}

fn path(directory: &Path, (rank, stream): Source) -> PathBuf {
    let extension = if stream == OutputStream::Stdout { "out" } else { "err" };
    directory.join(format!("rank-{rank}.{extension}"))
}
