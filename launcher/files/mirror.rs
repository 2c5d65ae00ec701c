//! A host's copy of one of the head's directories, and the steps that bring it up to date.
//!
//! All new files arrive as drafts before the first is put in place, so a copy that fails leaves the
//! mirror as it was. Everything that rcx knows about a mirror is in the mirror's own state directory:
//!
//! |Name|Is|
//! |-|-|
//! |`record`, `journal`|see [`record`]|
//! |`writing`|locked while a job changes the mirror|
//! |`running`|locked, shared, by each agent whose ranks use the mirror; modified when the first came|
//! |`writer-TOKEN`|a link to the index of the host that writes for all of one job's hosts|
//! |`made`|there if rcx made the mirror's top directory|
//! |`jobs/ID`|there for each job that may restart, is fetched later, or has run beside another; see [`side_copy`]|
//! |`drafts/`|files that are arriving; in `new/`, whole directories that the mirror's top lacks|
//! |`replaced/`|files that rcx has replaced or removed, and had not written|
//! |`copies/`, `merged`, `occupant`|see [`side_copy`]|

use std::collections::{HashSet, VecDeque};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use nix::unistd::{AccessFlags, access};
use sha2::{Digest as _, Sha256};
use tempfile::{NamedTempFile, TempPath};

use super::flush::Flush;
use super::plan::{self, Action, Context, Plan};
use super::record::{self, JOURNAL, Known, RECORD, Record};
use super::{
    STATE, at, forget_bytecode, listing, look, rename_to_new, shown, side_copy, some_of,
    stays_inside, stream,
};
use crate::base::os;
use crate::install::cache;
use crate::protocol::files::{Digest, Entry, Kind, Outcome, Piece, Terms, Tree};
use crate::protocol::stage::Stamp;

/// In the home directory: where trees go whose own paths cannot be written to.
const ELSEWHERE: &str = "rcx-sync";
pub(super) const RUNNING: &str = "running";
const MADE: &str = "made";
const NEW_TREES: &str = "drafts/new";
/// Written once, with the state directory.
const FIRST_FILE: &str = ".gitignore";
/// How long a job that has ended waits for another to finish its update.
const LEAVE_LIMIT: Duration = Duration::from_secs(5);
/// The pause before a mirror's lock is tried again.
pub const BUSY_PAUSE: Duration = Duration::from_millis(50);

pub struct Mirror {
    pub root: PathBuf,
    state: PathBuf,
    /// This host's claim to write for the job.
    writer: Option<TempPath>,
    /// The lock that keeps other jobs from changing the directory in which the ranks run.
    running: Option<Lock>,
    /// The ranks run in the mirror itself, and not in a side copy.
    is_used_itself: bool,
}

/// One change to a mirror. No other job can change it meanwhile.
pub struct Update {
    root: PathBuf,
    state: PathBuf,
    record: Record,
    /// The listing, as far as the record tells it.
    buckets: Vec<Vec<Entry>>,
    plan: Plan,
    /// The steps whose files have yet to arrive, and the draft of the first.
    awaited: VecDeque<usize>,
    draft: Option<File>,
    /// By step: whether it is a new directory at the top, or in one. Such a directory is drafted
    /// whole, and put in place with one rename.
    is_in_new_tree: Vec<bool>,
    is_read_only: bool,
    flush: Flush,
    /// The job's file in `jobs`.
    job: PathBuf,
    /// The commit makes that file, since a restart or a fetch may come after another job.
    returns: bool,
    notes: Vec<String>,
    _writing: Lock,
}

impl Mirror {
    /// Where a tree is, or would be, on this host.
    pub fn locate(tree: &Tree) -> PathBuf {
        let destination = Path::new(&tree.destination);
        if tree.is_for_head {
            let name = cache::key(&Sha256::digest(tree.destination.as_encoded_bytes()));
            let state = os::base_directory("XDG_STATE_HOME", ".local/state");
            return state.unwrap_or_default().join("rcx/sources").join(name);
        }
        let nearest = destination.ancestors().find(|it| it.exists());
        let is_writable = nearest.is_some_and(|it| access(it, AccessFlags::W_OK).is_ok());
        let moved = Self::elsewhere(destination).filter(|_| tree.may_move && !is_writable);
        moved.unwrap_or_else(|| destination.into())
    }

    /// Where an absolute path is if its mirror could not have the usual place.
    pub fn elsewhere(path: &Path) -> Option<PathBuf> {
        Some(env::home_dir()?.join(ELSEWHERE).join(path.strip_prefix("/").unwrap_or(path)))
    }

    /// Creates the directory if need be. One that rcx has made allows no more than `mode`.
    pub fn open(root: PathBuf, mode: u32) -> io::Result<Self> {
        let state = root.join(STATE);
        fs::create_dir_all(root.parent().unwrap_or(&root)).map_err(at(&root))?;
        let is_new = match DirBuilder::new().mode(mode).create(&root) {
            Err(_) if root.is_dir() => false,
            made => made.map(|()| true).map_err(at(&root))?,
        };
        match DirBuilder::new().mode(0o700).create(&state) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => {
                made.and_then(|()| fs::write(state.join(FIRST_FILE), "*\n")).map_err(at(&state))?
            }
        }
        let found = fs::metadata(&root).map_err(at(&root))?.permissions().mode();
        if is_new {
            File::create(state.join(MADE)).map_err(at(&state))?;
        } else if found & 0o777 & !mode != 0 && state.join(MADE).exists() {
            let narrower = Permissions::from_mode(found & (0o7000 | mode));
            fs::set_permissions(&root, narrower).map_err(at(&root))?;
        }
        Ok(Self { root, state, writer: None, running: None, is_used_itself: false })
    }

    /// Returns the index of the job's host that came first to this directory.
    pub fn elect_writer(&mut self, token: u64, host: usize) -> io::Result<usize> {
        let link = self.state.join(format!("writer-{token:016x}"));
        match symlink(host.to_string(), &link) {
            Ok(()) => self.writer = Some(TempPath::try_from_path(&link)?),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(at(&link)(error)),
        }
        fs::read_link(&link)?.to_string_lossy().parse().map_err(io::Error::other)
    }

    /// `None` while another job is changing the mirror.
    pub fn begin(&self) -> io::Result<Option<Update>> {
        let Some(writing) = try_lock(&self.state.join("writing"))? else { return Ok(None) };
        let notes = side_copy::dissolve_idle(&self.root)?;
        let record = record::read(&self.root)?;
        let entry = |(path, known): (&OsString, &Known)| Entry {
            path: path.clone(),
            kind: known.kind.clone(),
        };
        let update = Update {
            root: self.root.clone(),
            state: self.state.clone(),
            buckets: listing::into_buckets(record.iter().map(entry)),
            record,
            plan: Plan::default(),
            awaited: VecDeque::new(),
            draft: None,
            is_in_new_tree: Vec::new(),
            is_read_only: false,
            flush: Flush::default(),
            job: PathBuf::new(),
            returns: false,
            notes,
            _writing: writing,
        };
        if self.state.join(JOURNAL).exists() {
            // The next journal replaces this one.
            record::save(&self.state.join(RECORD), &update.record)?;
        }
        update.clear_drafts();
        Ok(Some(update))
    }

    /// Puts the update into effect: in the mirror or, if another job's files are at stake, in a side
    /// copy.
    pub fn commit(&mut self, mut update: Update, ignored: Vec<OsString>) -> io::Result<Outcome> {
        let ignored: HashSet<OsString> = ignored.into_iter().collect();
        let mut removed = Vec::new();
        for path in update.plan.unlisted.iter().filter(|it| !ignored.contains(*it)) {
            let is_removable = plan::is_removable(&self.root, path.as_ref(), &update.record[path]);
            removed.extend(is_removable.map_err(at(path.as_ref()))?.then(|| path.clone()));
        }
        let is_file = |path: &&OsString| !update.record[*path].kind.is_directory();
        let count = removed.iter().filter(is_file).count() as u64;
        let changes = count > 0 || update.plan.steps.iter().any(|(_, action)| action.writes());
        let left =
            update.plan.steps.iter().filter(|(_, action)| matches!(action, Action::Leave(_)));
        let left: Vec<&OsString> = left.map(|(entry, _)| &entry.path).collect();
        if !left.is_empty() {
            update.notes.push(format!("what was changed there stays as it is: {}", some_of(&left)));
        }
        let running = self.state.join(RUNNING);
        let is_in_use = try_lock(&running)?.is_none();
        if !is_in_use {
            File::create(&running).map_err(at(&running))?;
        }
        let saved = side_copy::Saved::read(&self.root, &update.job)?;
        let needs_copy = is_in_use && (changes || !update.is_read_only) || saved.is_displaced();
        let directory = if needs_copy {
            let terms = side_copy::Terms { saved, is_read_only: update.is_read_only };
            let draft = |step| update.draft_path(step);
            let (directory, lacking) =
                side_copy::create(&self.root, &update.plan, &removed, draft, &terms)?;
            update.notes.push(format!(
                "another job has its files in {}, so this one uses a copy until it ends",
                shown(&self.root)
            ));
            if !lacking.is_empty() {
                update.notes.push(format!(
                    "the copy lacks large files that the running job has written: {}",
                    some_of(&lacking)
                ));
            }
            directory
        } else {
            update.apply(&removed, &ignored)?;
            if !update.is_read_only {
                side_copy::set_occupant(&self.root, &update.job)?;
            }
            self.root.clone()
        };
        let is_broken = |(entry, action): &&(Entry, Action)| {
            let is_link = matches!(entry.kind, Kind::Link(_));
            is_link && action.writes() && !directory.join(&entry.path).exists()
        };
        let broken = update.plan.steps.iter().filter(is_broken).map(|(entry, _)| &entry.path);
        let broken: Vec<&OsString> = broken.collect();
        if !broken.is_empty() {
            update.notes.push(format!("these links lead nowhere: {}", some_of(&broken)));
        }
        if update.returns {
            let job = &update.job;
            fs::create_dir_all(job.with_file_name(""))
                .and_then(|()| File::create(job))
                .map_err(at(job))?;
        }
        self.join(&directory)?;
        Ok(Outcome {
            directory: directory.into(),
            removed: count,
            notes: mem::take(&mut update.notes),
        })
    }

    /// Marks `directory`, which is the mirror or a side copy, as in use until [`Self::leave`].
    pub fn join(&mut self, directory: &Path) -> io::Result<()> {
        self.is_used_itself = directory == self.root;
        let state = if self.is_used_itself {
            self.state.clone()
        } else {
            side_copy::state(&self.root, directory)
        };
        let path = state.join(RUNNING);
        let file = open_lock(&path)?;
        file.0.lock_shared().map_err(at(&path))?;
        self.running = Some(file);
        Ok(())
    }

    /// Moves what ended jobs wrote in side copies into the mirror. Returns notes for the user.
    pub fn leave(&mut self) -> io::Result<Vec<String>> {
        self.running = None;
        if !side_copy::is_any(&self.root) {
            return Ok(Vec::new());
        }
        let began = Instant::now();
        loop {
            match try_lock(&self.state.join("writing"))? {
                Some(_writing) => return side_copy::dissolve_idle(&self.root),
                // The copies are other jobs'.
                None if self.is_used_itself => return Ok(Vec::new()),
                None if began.elapsed() < LEAVE_LIMIT => thread::sleep(BUSY_PAUSE),
                None => {
                    return Err(at(&self.root)(io::Error::other(
                        "another job is changing it, so what was written in a copy of it comes back with a later job",
                    )));
                }
            }
        }
    }
}

impl Update {
    pub fn digests(&self) -> Vec<Digest> {
        self.buckets.iter().map(|it| listing::digest(it)).collect()
    }

    /// Plans the update. Returns the paths at which the host has something that must not be replaced.
    pub fn compare(
        &mut self,
        differing: Vec<(usize, Vec<Entry>)>,
        terms: Terms,
        was_staged: &dyn Fn(&Path, Stamp) -> bool,
    ) -> io::Result<&[OsString]> {
        for (index, bucket) in differing {
            if let Some(entry) = bucket.iter().find(|it| !stays_inside(it.path.as_ref())) {
                return Err(at(entry.path.as_ref())(io::Error::other(
                    "it leads out of its folder",
                )));
            }
            self.buckets[index] = bucket;
        }
        let entries = mem::take(&mut self.buckets).into_iter().flatten().collect();
        self.job = side_copy::job_file(&self.root, terms.job);
        self.returns = terms.may_restart || terms.is_fetched_later;
        let first = look(&self.state.join(FIRST_FILE))?.filter(|_| terms.is_shared);
        let context = Context {
            was_staged,
            is_restart: terms.may_restart && self.job.exists(),
            shared_since: first.as_ref().map(Stamp::of),
        };
        self.plan = Plan::new(&self.root, entries, &self.record, &context)?;
        let is_sent =
            |(entry, action): &(Entry, Action)| action.writes() && entry.kind.size().is_some();
        self.awaited =
            (0..self.plan.steps.len()).filter(|&it| is_sent(&self.plan.steps[it])).collect();
        self.is_read_only = terms.is_read_only;
        if self.plan.conflicts.is_empty() {
            self.draft_new_trees()?;
        }
        Ok(&self.plan.conflicts)
    }

    /// Drafts all of the new directories at the top but their files.
    fn draft_new_trees(&mut self) -> io::Result<()> {
        let (mut directories, drafts) = (HashSet::new(), self.state.join(NEW_TREES));
        for (Entry { path, kind }, action) in &self.plan.steps {
            let (path, parent) = (Path::new(path), Path::new(path).parent().unwrap_or("".as_ref()));
            let is_top = parent == "" && kind.is_directory() && matches!(action, Action::Create);
            let is_in_new_tree = is_top || directories.contains(parent.as_os_str());
            self.is_in_new_tree.push(is_in_new_tree);
            if is_top && directories.is_empty() {
                fs::create_dir_all(&drafts).map_err(at(&drafts))?;
            }
            if is_in_new_tree && kind.size().is_none() {
                create(&drafts.join(path), kind, &drafts, false)
                    .map_err(at(&self.root.join(path)))?;
                directories.extend(kind.is_directory().then_some(path.as_os_str()));
            }
        }
        Ok(())
    }

    /// The files that must be sent, in order.
    pub fn wanted(&self) -> Vec<OsString> {
        self.awaited.iter().map(|&it| self.plan.steps[it].0.path.clone()).collect()
    }

    /// The paths that the user has either deleted or excluded.
    pub fn unlisted(&self) -> Vec<OsString> {
        // What was in a directory that is now a file or a link has certainly gone.
        let written = self
            .plan
            .steps
            .iter()
            .filter(|(it, action)| action.writes() && !it.kind.is_directory());
        let written: HashSet<&Path> = written.map(|(entry, _)| entry.path.as_ref()).collect();
        let is_open =
            |path: &&OsString| !Path::new(path).ancestors().any(|it| written.contains(it));
        self.plan.unlisted.iter().filter(is_open).cloned().collect()
    }

    pub fn receive(&mut self, piece: &Piece) -> io::Result<()> {
        let &step = self.awaited.front().ok_or_else(|| io::Error::other("too many files came"))?;
        let entry = &self.plan.steps[step].0;
        let path = self.draft_path(step);
        let create = || {
            let open = || File::options().write(true).create_new(true).mode(0o600).open(&path);
            open().or_else(|_| fs::create_dir_all(path.with_file_name("")).and_then(|()| open()))
        };
        let write = |draft: File| stream::write(&draft, piece, &entry.kind).map(|()| draft);
        let draft = self.draft.take().map_or_else(create, Ok).and_then(write);
        let whole = self.root.join(&entry.path);
        let draft = draft.map_err(at(&whole))?;
        if piece.end.is_none() {
            self.draft = Some(draft);
            return Ok(());
        }
        self.awaited.pop_front();
        self.flush.add(draft).map_err(at(&whole))
    }

    /// Whether all that has arrived is on disk, as it must be before the commit.
    pub fn is_flushed(&mut self, patience: Duration) -> io::Result<bool> {
        self.flush.wait(patience).map_err(at(&self.root))
    }

    /// Large directories are slow to change, so drafts are spread over many.
    fn draft_path(&self, step: usize) -> PathBuf {
        match self.is_in_new_tree[step] {
            true => self.state.join(NEW_TREES).join(&self.plan.steps[step].0.path),
            false => self.state.join(format!("drafts/{}/{step}", step / 64)),
        }
    }

    fn clear_drafts(&self) {
        let _ = fs::remove_dir_all(self.state.join("drafts"));
    }

    fn apply(&mut self, removed: &[OsString], ignored: &HashSet<OsString>) -> io::Result<()> {
        let written = self.plan.steps.iter().filter(|(_, action)| action.writes());
        let written: Vec<&Entry> = written.map(|(entry, _)| entry).collect();
        if !written.is_empty() {
            record::save(&self.state.join(JOURNAL), &written)?;
        }
        let mut set_aside = Vec::new();
        for path in removed {
            let (whole, known) = (self.root.join(path), &self.record[path]);
            if known.kind.is_directory() {
                // It stays if the job has files in it.
                let _ = fs::remove_dir(&whole);
            } else if known.is_ours {
                fs::remove_file(&whole).map_err(at(&whole))?;
            } else {
                self.set_aside(path.as_ref()).map_err(at(&whole))?;
                set_aside.push(path);
            }
            forget_bytecode(&whole);
        }
        let mut record = Record::with_capacity(self.plan.steps.len());
        for (step, (entry, action)) in self.plan.steps.iter().enumerate() {
            let whole = self.root.join(&entry.path);
            set_aside.extend(
                matches!(action, Action::Replace { is_ours: false, .. }).then_some(&entry.path),
            );
            let known = self.carry_out(step, &whole).map_err(at(&whole))?;
            record.extend(known.map(|it| (entry.path.clone(), it)));
        }
        if !set_aside.is_empty() {
            let (files, place) = (some_of(&set_aside), shown(self.state.join("replaced")));
            self.notes
                .push(format!("rcx had not written {files}, so {place} keeps what was there"));
        }
        record.extend(
            ignored.iter().filter_map(|it| Some((it.clone(), self.record.get(it)?.clone()))),
        );
        if record != self.record {
            record::save(&self.state.join(RECORD), &record)?;
        }
        let _ = fs::remove_file(self.state.join(JOURNAL));
        Ok(())
    }

    fn carry_out(&self, step: usize, whole: &Path) -> io::Result<Option<Known>> {
        let (Entry { path, kind }, action) = &self.plan.steps[step];
        let mut replaces = false;
        match action {
            Action::Leave(known) => return Ok(known.clone()),
            Action::Keep(known) => {
                if let Kind::Directory { mode } = *kind
                    && self.record.get(path).is_some_and(|it| it.is_ours && it.kind != *kind)
                {
                    // The set-group-ID bit is inherited from the parent, and must stay.
                    let special = fs::metadata(whole)?.permissions().mode() & 0o7000;
                    fs::set_permissions(whole, Permissions::from_mode(special | mode | 0o700))?;
                }
                return Ok(Some(known.clone()));
            }
            Action::Create => {}
            Action::Replace { stamp, is_ours } => match look(whole)? {
                None => {}
                Some(found) if found.is_dir() => {
                    let _ = fs::remove_dir_all(whole.join(super::PYCACHE));
                    fs::remove_dir(whole)?;
                }
                Some(found) if Stamp::of(&found) != *stamp => return Err(super::changed()),
                Some(_) if !is_ours => self.set_aside(path.as_ref())?,
                Some(_) if kind.size().is_none() => fs::remove_file(whole)?,
                Some(_) => replaces = true,
            },
        }
        if !self.is_in_new_tree[step] {
            create(whole, kind, &self.draft_path(step), replaces)?;
        } else if whole.parent() == Some(&*self.root) {
            // This replaces nothing but an empty directory.
            fs::rename(self.draft_path(step), whole)?;
        }
        if matches!(action, Action::Replace { .. }) || self.record.contains_key(path) {
            forget_bytecode(whole);
        }
        Ok(Some(Known {
            kind: kind.clone(),
            stamp: Stamp::of(&fs::symlink_metadata(whole)?),
            is_ours: true,
        }))
    }

    fn set_aside(&self, path: &Path) -> io::Result<()> {
        let mut places = (1..).map(|number| self.state.join(format!("replaced/{number}")));
        let place = places
            .find(|it| fs::symlink_metadata(it.join(path)).is_err() && !is_obstructed(it, path));
        let kept = place.expect("the numbers do not end").join(path);
        fs::create_dir_all(kept.with_file_name(""))?;
        rename_to_new(&self.root.join(path), &kept)
    }
}

impl Drop for Update {
    fn drop(&mut self) {
        self.clear_drafts();
    }
}

/// Whether something other than a directory is on the way from `root` to `path`.
fn is_obstructed(root: &Path, path: &Path) -> bool {
    path.ancestors()
        .skip(1)
        .any(|it| matches!(look(&root.join(it)), Ok(Some(found)) if !found.is_dir()))
}

/// Makes a directory or a link, or puts a file's draft in place.
pub(super) fn create(whole: &Path, kind: &Kind, draft: &Path, replaces: bool) -> io::Result<()> {
    let place =
        |from: &Path| if replaces { fs::rename(from, whole) } else { rename_to_new(from, whole) };
    match kind {
        Kind::Directory { mode } => DirBuilder::new().mode(mode | 0o700).create(whole),
        Kind::Link(target) => symlink(target, whole),
        Kind::File { .. } => match place(draft) {
            // Another file system is mounted inside the mirror.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                let near = NamedTempFile::with_prefix_in(STATE, whole.with_file_name(""))?;
                fs::copy(draft, &near)?;
                near.as_file().set_modified(fs::metadata(draft)?.modified()?)?;
                near.as_file().sync_all()?;
                place(near.path())
            }
            result => result,
        },
    }
}

/// Closing the file would not release it while a child that is being started has a copy.
pub(super) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn open_lock(path: &Path) -> io::Result<Lock> {
    File::options().read(true).append(true).create(true).open(path).map(Lock).map_err(at(path))
}

/// `None` if anyone else holds the lock.
pub(super) fn try_lock(path: &Path) -> io::Result<Option<Lock>> {
    let file = open_lock(path)?;
    match file.0.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(at(path)(error)),
    }
}
