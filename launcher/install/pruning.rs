//! Removes cache entries that nothing has used for a month.
//!
//! An entry's last use is its modification time, which running agents renew. Locks would not do:
//! hosts may share the cache on a file system where locking fails or hangs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::cache::CURRENT;
use super::scratch;
use crate::base::os;

pub const DAY: Duration = Duration::from_secs(86_400);
const KEPT_FOR: Duration = Duration::from_secs(30 * 86_400);
/// The prefix of temporary names in the cache.
const PASSING: &str = ".passing-";

/// Marks `entry` as in use. Returns true if it had not been renewed for a day.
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
        if entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"job-")) {
            scratch::clear(&entry);
            continue;
        }
        // Rename it first, so that it vanishes atomically. Put it back if it was renewed meanwhile.
        let aside = passing_name(root);
        if fs::rename(&entry, &aside).is_ok() {
            let _ = match is_older_than(KEPT_FOR, &aside) {
                true => fs::remove_dir_all(&aside),
                false => fs::rename(&aside, &entry),
            };
        }
    }
}

/// Whether the entry may be pruned: an installation, or something that a killed process left.
fn expires(entry: &Path) -> bool {
    let name = entry.file_name().unwrap_or_default().to_string_lossy();
    let is_key = name.len() == 32 && name.bytes().all(|it| it.is_ascii_hexdigit());
    is_key || name.starts_with("job-") || name.starts_with(PASSING)
}

fn is_older_than(age: Duration, entry: &Path) -> bool {
    let modified = fs::symlink_metadata(entry).and_then(|it| it.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|it| it > age))
}

/// Keeps the entries that a process has mapped, since a program that runs without an agent renews
/// nothing.
fn spare_mapped(old: &mut Vec<PathBuf>) {
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if old.is_empty() {
            return;
        }
        let maps = fs::read(process.path().join("maps")).unwrap_or_default();
        old.retain(|it| memchr::memmem::find(&maps, it.as_os_str().as_encoded_bytes()).is_none());
    }
}
