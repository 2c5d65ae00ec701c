//! What a mirror held after the last `--sync`. It tells the user's edits from the job's writes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{STATE, at, holds, look};
use crate::protocol::files::{Entry, Kind};
use crate::protocol::stage::Stamp;

/// Starts every stored file. Another format needs another line.
const FORMAT: &[u8] = b"rcx-sync 1\n";
pub(super) const RECORD: &str = "record";
/// The entries that a commit is about to write, so that they are known as rcx's if it is cut short.
pub(super) const JOURNAL: &str = "journal";

pub type Record = HashMap<OsString, Known>;

/// A path at which the host had what the head had.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Known {
    pub kind: Kind,
    /// That of the host's file at that time.
    pub stamp: Stamp,
    /// rcx wrote it. Otherwise it was there already, and may be the job's.
    pub is_ours: bool,
}

impl Known {
    /// Whether the host's file still has that content.
    pub fn is_intact(&self, path: &Path, found: &Metadata) -> io::Result<bool> {
        Ok((found.is_file() && Stamp::of(found) == self.stamp) || holds(path, found, &self.kind)?)
    }
}

/// The record of the mirror at `root`, with what an interrupted commit wrote.
pub fn read(root: &Path) -> io::Result<Record> {
    let state = root.join(STATE);
    let mut record: Record = load(&state.join(RECORD))?.unwrap_or_default();
    for Entry { path, kind } in load::<Vec<Entry>>(&state.join(JOURNAL))?.unwrap_or_default() {
        let whole = root.join(&path);
        if let Some(found) = look(&whole)?
            && holds(&whole, &found, &kind)?
        {
            record.insert(path, Known { kind, stamp: Stamp::of(&found), is_ours: true });
        }
    }
    Ok(record)
}

/// `None` if the file is missing or damaged. Without a record, no file counts as rcx's.
pub(super) fn load<T: DeserializeOwned>(file: &Path) -> io::Result<Option<T>> {
    match fs::read(file) {
        Ok(bytes) => Ok(bytes.strip_prefix(FORMAT).and_then(|it| postcard::from_bytes(it).ok())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(at(file)(error)),
    }
}

pub(super) fn save(file: &Path, value: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_extend(value, FORMAT.to_vec()).map_err(io::Error::other)?;
    let write = || {
        let draft = NamedTempFile::new_in(file.with_file_name(""))?;
        draft.as_file().write_all(&bytes)?;
        draft.as_file().sync_data()?;
        Ok(draft.persist(file).map(drop)?)
    };
    write().map_err(at(file))
}
