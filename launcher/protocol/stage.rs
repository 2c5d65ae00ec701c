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
    /// An error message that is to follow the host's name.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageEntry {
    /// An absolute path.
    pub destination: OsString,
    /// `None` for a directory.
    pub stamp: Option<Stamp>,
    pub mode: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub seconds: i64,
    pub nanoseconds: i64,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self { size: file.len(), seconds: file.mtime(), nanoseconds: file.mtime_nsec() }
    }
}
