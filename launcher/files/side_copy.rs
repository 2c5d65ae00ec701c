//! A second directory beside a mirror, for a job whose files differ from those of a job that still
//! runs in the mirror.
//!
//! It has the new files, hard links to the unchanged ones, and symbolic links to all that jobs have
//! written in the mirror. When its job has ended, what that wrote moves into the mirror, and the
//! copy goes. Its record and its lock are in `copies/NAME` in the mirror's state directory.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use super::mirror::{self, RUNNING, try_lock};
use super::plan::{Action, Plan};
use super::record::{self, Known, RECORD, Record};
use super::{PYCACHE, STATE, at, holds, look, rename_to_new, shown, some_of, with_suffix};
use crate::base::os;
use crate::protocol::stage::Stamp;

const COPIES: &str = "copies";
/// In a copy's state directory: a link to the copy.
const PLACE: &str = "place";

pub fn state(root: &Path, copy: &Path) -> PathBuf {
    root.join(STATE).join(COPIES).join(copy.file_name().unwrap_or_default())
}

/// Returns the copy's path. `draft` gives the file that has arrived for a step.
pub fn create(
    root: &Path,
    plan: &Plan,
    removed: &[OsString],
    draft: impl Fn(usize) -> PathBuf,
) -> io::Result<PathBuf> {
    // Beside the mirror, `..` means the same in both. But files must be able to move between them.
    let name = format!("{STATE}-copy-{:08x}", os::random() as u32);
    let real = root.canonicalize()?;
    let found = fs::metadata(&real)?;
    let beside = real.parent().filter(|it| it.metadata().is_ok_and(|it| it.dev() == found.dev()));
    let make = |folder: &Path| {
        let copy = folder.join(&name);
        DirBuilder::new().mode(found.mode() & 0o777).create(&copy).map(|()| copy)
    };
    let copy = beside.and_then(|it| make(it).ok()).map_or_else(|| make(&real.join(STATE)), Ok)?;
    let state = state(root, &copy);
    let fill = || {
        fs::create_dir_all(&state)?;
        symlink(&copy, state.join(PLACE))?;
        let mut record = Record::new();
        for (step, (entry, action)) in plan.steps.iter().enumerate() {
            let (old, new) = (root.join(&entry.path), copy.join(&entry.path));
            match action {
                Action::Leave(_) => continue,
                Action::Keep(_) if entry.kind.size().is_some() => {
                    fs::hard_link(&old, &new).or_else(|_| fs::copy(&old, &new).map(drop))
                }
                _ => mirror::create(&new, &entry.kind, &draft(step), false),
            }
            .map_err(at(&new))?;
            let stamp = Stamp::of(&fs::symlink_metadata(&new)?);
            record.insert(
                entry.path.clone(),
                Known { kind: entry.kind.clone(), stamp, is_ours: true },
            );
        }
        let removed = removed.iter().map(Path::new).collect();
        link_the_rest(root, &copy, Path::new(""), &removed)?;
        // No job starts in a copy that has no record.
        record::save(&state.join(RECORD), &record)
    };
    fill().inspect_err(|_| drop([&copy, &state].map(fs::remove_dir_all)))?;
    Ok(copy)
}

/// Links to all in `directory` of the mirror that the copy lacks, and that the user has not deleted.
fn link_the_rest(
    root: &Path,
    copy: &Path,
    directory: &Path,
    removed: &HashSet<&Path>,
) -> io::Result<()> {
    for child in fs::read_dir(root.join(directory))? {
        let child = child?;
        let (name, is_directory) = (child.file_name(), child.file_type()?.is_dir());
        let path = directory.join(&name);
        if name == PYCACHE || name.as_encoded_bytes().starts_with(STATE.as_bytes()) {
            continue;
        }
        match look(&copy.join(&path))? {
            None if !removed.contains(&*path) => {
                fs::create_dir_all(copy.join(directory))?;
                symlink(child.path(), copy.join(&path))?;
            }
            found if is_directory && found.as_ref().is_none_or(|it| it.is_dir()) => {
                link_the_rest(root, copy, &path, removed)?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// The state directories of the copies that no job uses.
fn idle(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut idle = Vec::new();
    for state in fs::read_dir(root.join(STATE).join(COPIES)).into_iter().flatten() {
        let state = state?.path();
        match try_lock(&state.join(RUNNING)) {
            // Another host has just dissolved it.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            lock => idle.extend(lock?.map(|_| state)),
        }
    }
    Ok(idle)
}

/// Whether there is a copy at all. Only the holder of the mirror's lock may test a copy's, or two
/// hosts that leave together could each take the other for a running job.
pub fn is_any(root: &Path) -> bool {
    fs::read_dir(root.join(STATE).join(COPIES)).is_ok_and(|mut it| it.next().is_some())
}

/// The caller holds the mirror's lock. Returns notes for the user.
pub fn dissolve_idle(root: &Path) -> io::Result<Vec<String>> {
    let mut notes = Vec::new();
    for state in idle(root)? {
        if let Some(copy) = fs::read_link(state.join(PLACE)).ok().filter(|it| it.is_dir()) {
            let mut older = Vec::new();
            let result = match record::load(&state.join(RECORD))? {
                Some(record) => {
                    Merge { root, copy: &copy, record, older: &mut older }.directory(Path::new(""))
                }
                None if state.join(RECORD).exists() => {
                    Err(io::Error::other("its record is damaged"))
                }
                None => fs::remove_dir_all(&copy),
            };
            if !older.is_empty() {
                notes.push(format!(
                    "two jobs wrote files of one name; the older are now {}",
                    some_of(&older)
                ));
            }
            if let Err(error) = result {
                notes.push(format!("what a job wrote stays in {}: {error}", shown(&copy)));
                continue;
            }
        }
        fs::remove_dir_all(&state).map_err(at(&state))?;
    }
    Ok(notes)
}

struct Merge<'a> {
    root: &'a Path,
    copy: &'a Path,
    record: Record,
    /// The new names of files that gave way to newer ones.
    older: &'a mut Vec<PathBuf>,
}

impl Merge<'_> {
    /// Empties and removes one of the copy's directories.
    fn directory(&mut self, directory: &Path) -> io::Result<()> {
        let whole = self.copy.join(directory);
        for child in fs::read_dir(&whole)?.collect::<io::Result<Vec<_>>>()? {
            self.entry(&directory.join(child.file_name())).map_err(at(&child.path()))?;
        }
        fs::remove_dir(whole)
    }

    fn entry(&mut self, path: &Path) -> io::Result<()> {
        let (from, to) = (self.copy.join(path), self.root.join(path));
        let (found, there) = (fs::symlink_metadata(&from)?, look(&to)?);
        let known = self.record.get(path.as_os_str());
        if found.is_dir() && path.ends_with(PYCACHE) {
            return fs::remove_dir_all(from);
        }
        if found.is_dir() && (known.is_some() || there.as_ref().is_some_and(|it| it.is_dir())) {
            return self.directory(path);
        }
        let is_same = |it: &fs::Metadata| (it.dev(), it.ino()) == (found.dev(), found.ino());
        if there.as_ref().is_some_and(is_same)
            || fs::read_link(&from).is_ok_and(|target| target == to)
            || known.map_or(Ok(false), |it| holds(&from, &found, &it.kind))?
        {
            return fs::remove_file(from);
        }
        fs::create_dir_all(to.with_file_name(""))?;
        let rename = |from: &Path, to: &Path| match fs::symlink_metadata(from)?.is_dir() {
            true => fs::rename(from, to),
            false => rename_to_new(from, to),
        };
        let Some(there) = there else { return rename(&from, &to) };
        let mut names = (1..).map(|number| with_suffix(&to, &format!("older-{number}")));
        let aside =
            names.find(|it| fs::symlink_metadata(it).is_err()).expect("the numbers do not end");
        self.older.push(aside.clone());
        if there.modified()? > found.modified()? {
            return rename(&from, &aside);
        }
        rename(&to, &aside)?;
        rename(&from, &to)
    }
}
