//! Removes entries of the cache that nothing has used for a month.
//!
//! Use is the time of an entry's directory, which agents renew while they run. Locks would not do:
//! hosts may share the cache, on file systems where a lock fails or hangs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::cache::CURRENT;
use crate::base::os;

pub const DAY: Duration = Duration::from_secs(86_400);
const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);
/// Starts the names of files that should last only a moment.
const PASSING: &str = ".passing-";

/// Notes that `entry` is in use. True if nobody had for a day.
pub fn renew(entry: &Path) -> bool {
    let note = || File::open(entry)?.set_modified(SystemTime::now());
    is_older_than(DAY, entry) && note().is_ok()
}

pub fn passing_name(root: &Path) -> PathBuf {
    root.join(format!("{PASSING}{:016x}", os::random()))
}

pub fn prune(root: &Path) {
    let current = fs::read_link(root.join(CURRENT)).ok().map(|name| root.join(name));
    let entries = fs::read_dir(root).into_iter().flatten().flatten().map(|it| it.path());
    let mut old: Vec<PathBuf> = entries
        .filter(|it| expires(it) && Some(it) != current.as_ref() && is_older_than(KEPT_FOR, it))
        .collect();
    spare_mapped(&mut old);
    for entry in old {
        // It vanishes at once and whole, unless somebody renewed it in the meantime.
        let aside = passing_name(root);
        if fs::rename(&entry, &aside).is_ok() {
            let _ = match is_older_than(KEPT_FOR, &aside) {
                true => fs::remove_dir_all(&aside),
                false => fs::rename(&aside, &entry),
            };
        }
    }
}

/// Versions of rcx, and what killed processes left behind.
fn expires(entry: &Path) -> bool {
    let name = entry.file_name().unwrap_or_default().to_string_lossy();
    let is_key = name.len() == 32 && name.bytes().all(|it| it.is_ascii_hexdigit());
    is_key || name.starts_with("job-") || name.starts_with(PASSING)
}

fn is_older_than(age: Duration, entry: &Path) -> bool {
    let modified = fs::symlink_metadata(entry).and_then(|it| it.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|it| it > age))
}

/// A program that runs without an agent renews nothing, but has the library mapped.
fn spare_mapped(old: &mut Vec<PathBuf>) {
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if old.is_empty() {
            return;
        }
        let maps = fs::read(process.path().join("maps")).unwrap_or_default();
        old.retain(|it| memchr::memmem::find(&maps, it.as_os_str().as_encoded_bytes()).is_none());
    }
}
