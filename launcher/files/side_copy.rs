//! A second directory beside a mirror, for a job that starts while another runs in the mirror.
//!
//! It has the new files, and copies of the mirror's others, so that neither job writes to the
//! other's. When its job has ended, what that wrote moves into the mirror, and the copy goes. A
//! restart and a fetch find a job's own files, whatever they were renamed to. The copy's record
//! and lock are in `copies/NAME` in the mirror's state directory.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::mem;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use nix::sys::statvfs::statvfs;

use super::mirror::{self, RUNNING, try_lock};
use super::plan::{Action, Plan};
use super::record::{self, Known, RECORD, Record};
use super::{PYCACHE, STATE, at, describe, look, rename_to_new, shown, some_of, with_suffix};
use crate::base::os;
use crate::protocol::files::Kind;
use crate::protocol::stage::Stamp;

const COPIES: &str = "copies";
/// In a copy's state directory: a link to the copy.
const PLACE: &str = "place";
/// In the mirror's state directory: the stamps of the files that came from copies.
const MERGED: &str = "merged";
/// In the mirror's state directory: a link to the file in `jobs` of the last job that ran in the
/// mirror itself.
const OCCUPANT: &str = "occupant";
/// The ending of a file in `jobs` that was made when the next job started in the mirror.
const SUCCEEDED: &str = "succeeded";
/// In a copy's state directory: a link to its job's file in `jobs`.
const JOB: &str = "job";
/// How many bytes of what the running job has written a copy gets, the newest first.
const MOST_RECENT: u64 = 256 << 20;
/// A larger file is not hashed, and is copied only after a look at the free space.
const LARGE: u64 = 1 << 20;

/// What a copy needs to know of its job.
pub struct Terms {
    pub saved: Saved,
    /// No rank writes to the files, so they are linked.
    pub is_read_only: bool,
}

/// The files of a job's last attempt that rcx has moved, as the job's file in `jobs` lists them.
pub struct Saved {
    job: PathBuf,
    files: Vec<Moved>,
    /// The names of those that have been written since, or replaced.
    overwritten: Vec<OsString>,
}

/// The name that the job gave a file, and its name and stamp in the mirror.
type Moved = (OsString, OsString, Stamp);

impl Saved {
    /// Leaves out the files that have changed since.
    pub fn read(root: &Path, job: &Path) -> io::Result<Self> {
        let mut files: Vec<Moved> = record::load(job)?.unwrap_or_default();
        let mut overwritten = Vec::new();
        files.retain(|(_, name, stamp)| {
            let Ok(now) = fs::symlink_metadata(root.join(name)).map(|it| Stamp::of(&it)) else {
                return false;
            };
            overwritten.extend((now.modified != stamp.modified).then(|| name.clone()));
            now == *stamp
        });
        Ok(Self { job: job.into(), files, overwritten })
    }

    /// Returns a test of whether a later job has written a file, which takes its name in the mirror.
    pub fn later_files(&self) -> impl Fn(&Path, Stamp) -> bool {
        let marker = self.job.with_extension(SUCCEEDED).metadata();
        let succeeded = marker.ok().map(|it| Stamp::of(&it).modified);
        let own: HashSet<&Path> = self.files.iter().map(|it| it.1.as_ref()).collect();
        let overwritten: HashSet<&Path> = self.overwritten.iter().map(Path::new).collect();
        move |name, stamp| {
            let is_newer = succeeded.is_some_and(|it| stamp.modified > it);
            overwritten.contains(name) || is_newer && !name.ancestors().any(|it| own.contains(it))
        }
    }

    /// Whether the job would find another's file under one of its names in the mirror.
    pub fn is_displaced(&self) -> bool {
        self.displaced().next().is_some()
    }

    /// The names that the job gave such files, each with the name that its own has now.
    pub fn displaced(&self) -> impl Iterator<Item = (&Path, &Path)> {
        let displaced = self.files.iter().filter(|(usual, name, _)| usual != name);
        displaced.map(|(usual, name, _)| (usual.as_ref(), name.as_ref()))
    }

    fn add(mut self, files: Vec<Moved>) -> io::Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        self.files.extend(files);
        fs::create_dir_all(self.job.with_file_name(""))?;
        record::save(&self.job, &self.files)
    }

    fn move_back(&self, root: &Path, copy: &Path) -> io::Result<()> {
        for (usual, name, _) in &self.files {
            let to = copy.join(usual);
            fs::create_dir_all(to.with_file_name(""))?;
            fs::rename(root.join(name), &to).map_err(at(&to))?;
        }
        Ok(())
    }
}

pub fn job_file(root: &Path, job: u64) -> PathBuf {
    root.join(STATE).join(format!("jobs/{job:016x}"))
}

/// The caller holds the mirror's lock.
pub fn set_occupant(root: &Path, job: &Path) -> io::Result<()> {
    let link = root.join(STATE).join(OCCUPANT);
    if let Some(last) = fs::read_link(&link).ok().filter(|it| it != job && it.exists()) {
        File::create(last.with_extension(SUCCEEDED)).map_err(at(&last))?;
    }
    for old in [&link, &job.with_extension(SUCCEEDED)] {
        let _ = fs::remove_file(old);
    }
    symlink(job, &link).map_err(at(&link))
}

pub fn state(root: &Path, copy: &Path) -> PathBuf {
    root.join(STATE).join(COPIES).join(copy.file_name().unwrap_or_default())
}

/// Returns the copy's path, and the files that it lacks. `draft` gives the file that has arrived for a step.
pub fn create(
    root: &Path,
    plan: &Plan,
    removed: &[OsString],
    draft: impl Fn(usize) -> PathBuf,
    Terms { saved, is_read_only }: &Terms,
) -> io::Result<(PathBuf, Vec<PathBuf>)> {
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
        symlink(&saved.job, state.join(JOB))?;
        let (mut record, mut files) = (Record::new(), Vec::new());
        for (step, (entry, action)) in plan.steps.iter().enumerate() {
            let (old, new) = (root.join(&entry.path), copy.join(&entry.path));
            match action {
                Action::Leave(_) => continue,
                Action::Keep(_) if entry.kind.size().is_some() => {
                    let found = fs::symlink_metadata(&old).map_err(at(&old))?;
                    files.push((PathBuf::from(&entry.path), found, Some(entry.kind.clone())));
                    continue;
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
        let own = saved.files.iter().flat_map(|(usual, name, _)| [usual, name]);
        let removed = removed.iter().chain(own).map(Path::new).collect();
        let listed = files.iter().map(|(path, ..)| path.clone()).collect();
        let mut rest = Rest { root, copy: &copy, removed, listed, record, files };
        rest.walk(Path::new(""))?;
        let lacking = rest.bring_files(*is_read_only)?;
        // No job starts in a copy that has no record.
        record::save(&state.join(RECORD), &rest.record).map(|()| lacking)
    };
    let lacking = fill().inspect_err(|_| drop([&copy, &state].map(fs::remove_dir_all)))?;
    // Only now, since a copy without a record is deleted.
    saved.move_back(root, &copy)?;
    Ok((copy, lacking))
}

/// What a new copy gets from the mirror.
struct Rest<'a> {
    root: &'a Path,
    copy: &'a Path,
    /// What the user has deleted, and what the job takes back.
    removed: HashSet<&'a Path>,
    /// The user's files among `files`.
    listed: HashSet<PathBuf>,
    record: Record,
    /// Still to be copied. The user's have their kinds.
    files: Vec<(PathBuf, Metadata, Option<Kind>)>,
}

impl Rest<'_> {
    /// Makes the directories and links that the copy lacks, and notes the files. A link to a
    /// directory would let the two jobs write files of one name there.
    fn walk(&mut self, directory: &Path) -> io::Result<()> {
        for child in fs::read_dir(self.root.join(directory))? {
            let name = child?.file_name();
            let path = directory.join(&name);
            let (old, new) = (self.root.join(&path), self.copy.join(&path));
            let is_rcxs = name == PYCACHE || name.as_encoded_bytes().starts_with(STATE.as_bytes());
            let is_wanted = !is_rcxs && !self.listed.contains(&path);
            let Some(found) = look(&old)?.filter(|_| is_wanted) else { continue };
            let is_removed = self.removed.contains(&*path);
            match look(&new)? {
                Some(there) if there.is_dir() && found.is_dir() => self.walk(&path)?,
                Some(_) => {}
                None if found.is_dir() => {
                    DirBuilder::new().mode(found.mode() & 0o777 | 0o700).create(&new)?;
                    self.note(&path, None)?;
                    let before = self.files.len();
                    match self.walk(&path) {
                        // The running job has just removed it, or it is another user's.
                        Err(error) if is_out_of_reach(&error) => {}
                        result => result?,
                    }
                    if is_removed && self.files.len() == before {
                        let _ = fs::remove_dir(&new);
                    }
                }
                None if is_removed => {}
                None if found.is_file() => self.files.push((path, found, None)),
                None => {
                    symlink(fs::read_link(&old).unwrap_or(old), &new)?;
                    self.note(&path, None)?;
                }
            }
        }
        Ok(())
    }

    /// Returns those that the running job has written and that are too large to copy.
    fn bring_files(&mut self, links: bool) -> io::Result<Vec<PathBuf>> {
        let began = Stamp::of(&fs::metadata(self.root.join(STATE).join(RUNNING))?).modified;
        let (mut files, mut room, mut lacking) =
            (mem::take(&mut self.files), MOST_RECENT, Vec::new());
        files.sort_by_key(|(_, found, _)| Reverse(Stamp::of(found).modified));
        // The running job must still be able to save.
        let reserve = free_space(self.copy)? / 2;
        for (path, found, kind) in files {
            let (old, new) = (self.root.join(&path), self.copy.join(&path));
            if kind.is_none() && Stamp::of(&found).modified >= began {
                let Some(left) = room.checked_sub(found.len()) else {
                    lacking.push(path);
                    continue;
                };
                room = left;
            }
            if !(links && fs::hard_link(&old, &new).is_ok()) {
                if found.len() > LARGE && free_space(self.copy)? < reserve + found.len() {
                    return Err(no_room(&old, reserve));
                }
                // A file system that can share blocks between files does so here.
                match fs::copy(&old, &new) {
                    Err(error) if kind.is_none() && is_out_of_reach(&error) => continue,
                    result => result.map_err(at(&new))?,
                };
                File::open(&new)?.set_modified(found.modified()?)?;
            }
            self.note(&path, kind)?;
        }
        Ok(lacking)
    }

    /// Records that rcx has put `path` into the copy.
    fn note(&mut self, path: &Path, kind: Option<Kind>) -> io::Result<()> {
        let whole = self.copy.join(path);
        let found = fs::symlink_metadata(&whole)?;
        // Without a digest, any change of its stamp counts as the job's.
        let digest = (found.len() > LARGE).then_some(0);
        let kind = if kind.is_some() { kind } else { describe(&whole, &found, digest)? };
        let known = kind.map(|kind| Known { kind, stamp: Stamp::of(&found), is_ours: true });
        self.record.extend(known.map(|it| (path.into(), it)));
        Ok(())
    }
}

fn free_space(directory: &Path) -> io::Result<u64> {
    let disk = statvfs(directory)?;
    Ok(disk.blocks_available() * disk.fragment_size())
}

fn no_room(file: &Path, room: u64) -> io::Error {
    let reason = format!(
        "another job runs there, and a copy for this one would take over {}, half of the free space. \
         Large data may lie outside the project, behind a link",
        HumanBytes(room)
    );
    at(file)(io::Error::new(ErrorKind::StorageFull, reason))
}

fn is_out_of_reach(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied)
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
            let (mut older, mut diverted) = (Vec::new(), Vec::new());
            let result = match record::load(&state.join(RECORD))? {
                Some(record) => Merge {
                    root,
                    copy: &copy,
                    record,
                    is_in_use: try_lock(&root.join(STATE).join(RUNNING))?.is_none(),
                    merged: record::load(&root.join(STATE).join(MERGED))?.unwrap_or_default(),
                    older: &mut older,
                    diverted: &mut diverted,
                    moved: Vec::new(),
                    occupants: Vec::new(),
                }
                .run(&state),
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
            if !diverted.is_empty() {
                notes.push(format!(
                    "a running job keeps its files, so another job's of those names are now {}",
                    some_of(&diverted)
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
    /// The names of the copy's files that gave way to a running job's.
    diverted: &'a mut Vec<PathBuf>,
    /// A job runs in the mirror. All files there but the `merged` may be its own.
    is_in_use: bool,
    merged: HashMap<OsString, Stamp>,
    moved: Vec<Moved>,
    /// The files that gave way, of the job that ran in the mirror. It may be about to restart or
    /// to fetch.
    occupants: Vec<Moved>,
}

impl Merge<'_> {
    fn run(mut self, state: &Path) -> io::Result<()> {
        self.prune(Path::new(""))?;
        self.move_out(Path::new(""))?;
        let root = self.root;
        let job = fs::read_link(state.join(JOB)).ok();
        // A job that has moved from the mirror to a copy replaces its own older files.
        let occupant = fs::read_link(root.join(STATE).join(OCCUPANT)).ok();
        let occupant = occupant.filter(|it| Some(it) != job.as_ref());
        for (job, files) in [(job, self.moved), (occupant, self.occupants)] {
            if let Some(job) = job {
                Saved::read(root, &job)?.add(files)?;
            }
        }
        self.merged.retain(|path, _| root.join(path).exists());
        record::save(&root.join(STATE).join(MERGED), &self.merged)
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
                || known.map_or(Ok(false), |it| it.is_intact(&from, &found))?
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
            if found.is_dir() && look(&to)?.is_none() {
                fs::create_dir(&to)?;
                fs::set_permissions(&to, Permissions::from_mode(found.mode() | 0o700))?;
            }
            let aside = |word: &str| {
                let mut names = (1..).map(|number| with_suffix(&to, &format!("{word}-{number}")));
                names.find(|it| fs::symlink_metadata(it).is_err()).expect("the numbers do not end")
            };
            let merged = self.merged.get(path.as_os_str()).copied();
            match look(&to)? {
                Some(there) if found.is_dir() && there.is_dir() => self.move_out(&path)?,
                Some(there) if self.is_in_use && merged != Some(Stamp::of(&there)) => {
                    let aside = aside("other");
                    self.move_file(&path, &aside)?;
                    self.diverted.push(aside);
                }
                Some(there) if there.modified()? > found.modified()? => {
                    let aside = aside("older");
                    self.move_file(&path, &aside)?;
                    self.older.push(aside);
                }
                there => {
                    if let Some(there) = there {
                        let aside = aside("older");
                        rename(&to, &aside)?;
                        if merged != Some(Stamp::of(&there)) {
                            self.occupants.push(moved(&path, &aside)?);
                        }
                        self.older.push(aside);
                    }
                    self.move_file(&path, &to)?;
                    self.merged.insert(path.into(), Stamp::of(&fs::symlink_metadata(&to)?));
                }
            }
        }
        fs::remove_dir(self.copy.join(directory))
    }

    fn move_file(&mut self, path: &Path, to: &Path) -> io::Result<()> {
        rename(&self.copy.join(path), to)?;
        self.moved.push(moved(path, to)?);
        Ok(())
    }
}

/// `path` is from the mirror's top, and the file is now at `to`, in the same directory.
fn moved(path: &Path, to: &Path) -> io::Result<Moved> {
    let name = path.with_file_name(to.file_name().unwrap_or_default());
    Ok((path.into(), name.into(), Stamp::of(&fs::symlink_metadata(to)?)))
}

/// It replaces nothing but an empty directory.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let is_directory = fs::symlink_metadata(from)?.is_dir();
    if is_directory { fs::rename(from, to) } else { rename_to_new(from, to) }.map_err(at(from))
}
