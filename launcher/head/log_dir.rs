//! Prepares `--log-dir`, so that a job neither overwrites another's files nor mixes with them.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::report::Record;
use crate::base::error::{Error, Result};
use crate::base::{log, os};

/// Goes before a report's name if another file has that name.
const REPORT_PREFIX: &str = "rcx-";

/// Creates the directory and moves an earlier job's files aside. No other job can claim it while
/// the returned file is open.
pub fn claim(directory: &Path) -> Result<File> {
    let shown = directory.display();
    let refuse = |verb: &str, error: io::Error| {
        Error::usage(format!("cannot {verb} {shown} for --log-dir: {}", os::reason(&error)))
    };
    fs::create_dir_all(directory).map_err(|error| refuse("create", error))?;
    let lock = File::open(directory).map_err(|error| refuse("open", error))?;
    // Any other error means that the file system has no locks.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return Err(Error::usage(format!(
            "a running job keeps its logs in {shown}\nGive each job its own --log-dir."
        )));
    }
    let moved = move_aside(directory).map_err(|error| refuse("move the old logs in", error))?;
    if let Some(place) = moved {
        log::say(format_args!("the last job's logs are now in {}", place.display()));
    }
    Ok(lock)
}

/// Where to write the report `name` without replacing anything but a report.
pub fn report_path(directory: &Path, mut name: String) -> PathBuf {
    while directory.join(&name).is_file() && !Record::is_in(&directory.join(&name)) {
        name.insert_str(0, REPORT_PREFIX);
    }
    directory.join(name)
}

/// Returns the new directory, unless there was nothing to move.
fn move_aside(directory: &Path) -> io::Result<Option<PathBuf>> {
    let (mut old, mut last): (Vec<String>, u32) = (Vec::new(), 0);
    for entry in fs::read_dir(directory)? {
        let Ok(name) = entry?.file_name().into_string() else { continue };
        last = last.max(number(&name, "earlier-", "").unwrap_or(0));
        if is_a_jobs(&name, &directory.join(&name)) {
            old.push(name);
        }
    }
    if old.is_empty() {
        return Ok(None);
    }
    let next = last.checked_add(1).ok_or(ErrorKind::AlreadyExists)?;
    let place = directory.join(format!("earlier-{next}"));
    fs::create_dir(&place)?;
    old.iter().try_for_each(|name| fs::rename(directory.join(name), place.join(name)))?;
    Ok(Some(place))
}

/// A pipe or a device stays: the user put it there to receive this job's output.
fn is_a_jobs(name: &str, path: &Path) -> bool {
    if [".out", ".err"].iter().any(|end| number(name, "rank-", end).is_some()) {
        return path.is_file();
    }
    let name = name.trim_start_matches(REPORT_PREFIX);
    if name == super::REPORT || number(name, "report-", ".json").is_some() {
        return Record::is_in(path);
    }
    number(name, "attempt-", "").is_some() && path.join("rank-0.out").is_file()
}

fn number(name: &str, start: &str, end: &str) -> Option<u32> {
    name.strip_prefix(start)?.strip_suffix(end)?.parse().ok()
}
