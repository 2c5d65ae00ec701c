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
        // A link to a directory would show the removed files in it.
        let removed = removed.iter().flat_map(|it| Path::new(it).ancestors()).collect();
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
                Some(record) => Merge { root, copy: &copy, record, older: &mut older }.run(),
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
    fn run(&mut self) -> io::Result<()> {
        self.prune(Path::new(""))?;
        self.move_out(Path::new(""))
    }

    fn children(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(self.copy.join(directory))?
            .map(|it| Ok(directory.join(it?.file_name())))
            .collect()
    }

    /// Removes what rcx put into one of the copy's directories, and bytecode.
    fn prune(&self, directory: &Path) -> io::Result<()> {
        for path in self.children(directory)? {
            let (from, to) = (self.copy.join(&path), self.root.join(&path));
            let (found, known) = (fs::symlink_metadata(&from)?, self.record.get(path.as_os_str()));
            let is_same = |it: fs::Metadata| (it.dev(), it.ino()) == (found.dev(), found.ino());
            if found.is_dir() && path.ends_with(PYCACHE) {
                fs::remove_dir_all(from)?;
            } else if found.is_dir() {
                self.prune(&path)?;
                // It stays if the job has files in it.
                let _ = known.map(|_| fs::remove_dir(from));
            } else if look(&to)?.is_some_and(is_same)
                || fs::read_link(&from).is_ok_and(|target| target == to)
                || known.map_or(Ok(false), |it| holds(&from, &found, &it.kind))?
            {
                fs::remove_file(from)?;
            }
        }
        Ok(())
    }

    /// Moves all in one of the copy's directories into the mirror's, and removes it.
    fn move_out(&mut self, directory: &Path) -> io::Result<()> {
        for path in self.children(directory)? {
            let (from, to) = (self.copy.join(&path), self.root.join(&path));
            let found = fs::symlink_metadata(&from)?;
            let Some(there) = look(&to)? else {
                rename(&from, &to)?;
                continue;
            };
            if found.is_dir() && there.is_dir() {
                self.move_out(&path)?;
                continue;
            }
            let mut names = (1..).map(|number| with_suffix(&to, &format!("older-{number}")));
            let aside =
                names.find(|it| fs::symlink_metadata(it).is_err()).expect("the numbers do not end");
            if there.modified()? > found.modified()? {
                rename(&from, &aside)?;
            } else {
                rename(&to, &aside)?;
                rename(&from, &to)?;
            }
            self.older.push(aside);
        }
        fs::remove_dir(self.copy.join(directory))
    }
}

/// It replaces nothing but an empty directory.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let is_directory = fs::symlink_metadata(from)?.is_dir();
    if is_directory { fs::rename(from, to) } else { rename_to_new(from, to) }.map_err(at(from))
}
