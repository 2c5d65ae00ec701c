//! The messages of `--stage`.
//!
//! ```text
//! head                  agent
//! Offer             ->
//!                   <-  Wanted      the files that differ, and where to send each
//! File ..., Commit  ->
//!                   <-  Received ..., Committed
//! ```

use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToReceiver {
    /// Some of the entries, numbered from `first`.
    Offer { first: usize, entries: Vec<StageEntry> },
    /// All of this entry has been sent.
    Commit(usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromReceiver {
    /// Answers each offer.
    Wanted(Vec<(usize, OsString)>),
    Received(u64),
    Committed,
    /// The host's file system failed. The message is to follow the host's name.
    Failed(String),
    /// Likewise, for a fault that the user must correct.
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageEntry {
    /// An absolute path.
    pub destination: OsString,
    /// `None` for a directory.
    pub stamp: Option<Stamp>,
    /// `None` for the working directory, which has no original.
    pub mode: Option<u32>,
    /// On a restart: the time of the launch, as in [`Stamp::changed`]. A file that rcx did not write
    /// and that has changed since is the job's, and stays.
    pub launched: Option<i64>,
}

/// Identifies one version of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The inode's change time, which no program can set back.
    pub changed: (i64, i64),
    pub inode: u64,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self {
            size: file.len(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
            inode: file.ino(),
        }
    }
}
