//! The agent's side of `--stage`: tells the head which files it lacks, and writes them. It replaces
//! only files that an earlier staging wrote, never the user's own.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use tempfile::NamedTempFile;

use super::stage_records::{Fact, StagingRecords};
use crate::base::os;
use crate::protocol::stage::{FromReceiver, StageEntry, Stamp, ToReceiver};

/// A `File` message whose path starts with this is a staged file. The rest is the entry's index.
const PREFIX: &str = "stage:";

pub struct StageReceiver {
    records: StagingRecords,
    wanted: HashMap<usize, (StageEntry, Stamp)>,
    /// The file being received. The head sends one at a time.
    arriving: Option<Arrival>,
    /// Once set, it answers every later message: the rest of a failed file would otherwise be taken
    /// for the start of one.
    failure: Option<FromReceiver>,
}

/// At least one of the two is there.
struct Arrival {
    /// A temporary file beside the destination, which is removed unless it is committed. `None` if
    /// the user's own file is at the destination.
    draft: Option<NamedTempFile>,
    /// The file at the destination, for as long as the incoming bytes equal it.
    equal: Option<File>,
}

impl StageReceiver {
    pub fn new(cache: &Path) -> Self {
        Self {
            records: StagingRecords::new(cache),
            wanted: HashMap::new(),
            arriving: None,
            failure: None,
        }
    }

    pub fn handle(&mut self, message: ToReceiver) -> FromReceiver {
        self.unless_failed(|this| match message {
            ToReceiver::Offer { first, entries } => this.choose(first, entries),
            ToReceiver::Commit(index) => {
                this.commit(index).map_err(|error| this.explain(index, &error))?;
                Ok(FromReceiver::Committed)
            }
        })
    }

    /// Takes the next piece of a file, or returns `None` if `name` is no staged file's.
    pub fn receive(&mut self, name: &OsStr, bytes: &[u8]) -> Option<FromReceiver> {
        let index: usize = name.to_str()?.strip_prefix(PREFIX)?.parse().ok()?;
        Some(self.unless_failed(|this| {
            this.append(index, bytes).map_err(|error| this.explain(index, &error))?;
            Ok(FromReceiver::Received(bytes.len() as u64))
        }))
    }

    fn unless_failed(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<FromReceiver, FromReceiver>,
    ) -> FromReceiver {
        let answer = self.failure.take().map_or_else(|| work(self), Err);
        answer.unwrap_or_else(|failure| self.failure.insert(failure).clone())
    }

    fn choose(
        &mut self,
        first: usize,
        entries: Vec<StageEntry>,
    ) -> Result<FromReceiver, FromReceiver> {
        let mut wanted = Vec::new();
        for (index, entry) in (first..).zip(entries) {
            if let Some(stamp) = self.need(&entry).map_err(|error| explain(&entry, &error))? {
                wanted.push((index, format!("{PREFIX}{index}").into()));
                self.wanted.insert(index, (entry, stamp));
            }
        }
        Ok(FromReceiver::Wanted(wanted))
    }

    /// Creates the entry if it is a directory. For a file, returns its stamp if it must be sent.
    fn need(&self, entry: &StageEntry) -> io::Result<Option<Stamp>> {
        let path = Path::new(&entry.destination);
        let Some(original) = entry.stamp else {
            return self.make_directory(path, entry.mode).map(|()| None);
        };
        let is_jobs = |found: Stamp| {
            entry.launched.is_some_and(|it| found.changed.0 >= it)
                && !self.records.is_ours(path, found)
        };
        match stamp(path)? {
            Some(found) if is_jobs(found) => Ok(None),
            Some(found) if found == original => Ok(None),
            Some(found) if self.records.has(path, Fact::Equals(found, original)) => Ok(None),
            Some(found) if found.size != original.size && !self.records.is_ours(path, found) => {
                Err(ErrorKind::AlreadyExists.into())
            }
            _ => Ok(Some(original)),
        }
    }

    /// A directory that staging made follows its original's mode, until the user changes it.
    fn make_directory(&self, path: &Path, mode: Option<u32>) -> io::Result<()> {
        let Some(mode) = mode.map(|it| it | 0o700) else { return fs::create_dir_all(path) };
        let is_new = !path.exists();
        DirBuilder::new().recursive(true).mode(mode).create(path)?;
        let found = fs::metadata(path)?;
        let made = |mode: u32| Fact::Directory { inode: found.ino(), mode: mode & 0o777 };
        if is_new || (found.mode() & 0o777 != mode && self.records.has(path, made(found.mode()))) {
            // The set-group-ID bit is inherited from the parent, and must stay.
            fs::set_permissions(path, Permissions::from_mode(found.mode() & 0o7000 | mode))?;
            self.records.add(path, made(mode))?;
        }
        Ok(())
    }

    /// Whether `path` is absent or holds a file that staging wrote.
    fn is_free(&self, path: &Path) -> io::Result<bool> {
        Ok(!path.is_symlink() && stamp(path)?.is_none_or(|found| self.records.is_ours(path, found)))
    }

    fn append(&mut self, index: usize, bytes: &[u8]) -> io::Result<()> {
        let path = Path::new(&self.wanted[&index].0.destination);
        let mut arrival = match self.arriving.take() {
            Some(arrival) => arrival,
            None if self.is_free(path)? => {
                let folder = path.parent().unwrap_or(path);
                fs::create_dir_all(folder)?;
                let draft = NamedTempFile::with_prefix_in(".rcx-stage-", folder)?;
                Arrival { draft: Some(draft), equal: File::open(path).ok() }
            }
            None => Arrival { draft: None, equal: Some(File::open(path)?) },
        };
        if let Some(file) = &arrival.equal {
            let mut found = Vec::new();
            file.take(bytes.len() as u64).read_to_end(&mut found)?;
            arrival.equal.take_if(|_| found != bytes);
        }
        match &arrival.draft {
            Some(draft) => draft.as_file().write_all(bytes)?,
            None if arrival.equal.is_none() => return Err(ErrorKind::AlreadyExists.into()),
            None => {}
        }
        self.arriving = Some(arrival);
        Ok(())
    }

    fn commit(&mut self, index: usize) -> io::Result<()> {
        let (entry, original) = &self.wanted[&index];
        let path = Path::new(&entry.destination);
        let Arrival { draft, equal } =
            self.arriving.take().ok_or_else(|| io::Error::other("it did not arrive"))?;
        let equal = equal.map(|it| it.metadata()).transpose()?;
        let equal = equal.filter(|found| found.len() == original.size);
        let Some(draft) = draft else {
            let found = equal.ok_or(ErrorKind::AlreadyExists)?;
            return self.records.add(path, Fact::Equals(Stamp::of(&found), *original));
        };
        let (seconds, nanoseconds) = original.modified;
        let since_epoch = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        draft.as_file().set_permissions(Permissions::from_mode(entry.mode.unwrap_or(0o600)))?;
        draft.as_file().set_modified(UNIX_EPOCH + since_epoch)?;
        crate::files::stream::close(draft.as_file().try_clone()?)?;
        let written = draft.as_file().metadata()?;
        if written.len() != original.size {
            return Err(io::Error::other("it changed while it was being copied"));
        }
        // Hosts that share this file would otherwise replace each other's copy in every job.
        let shown = |file: &Metadata| (file.mode(), Stamp::of(file).modified);
        let kept = match equal.filter(|found| shown(found) == shown(&written)) {
            Some(found) => Stamp::of(&found),
            None => self.replace(path, draft)?,
        };
        self.records.add(path, Fact::Equals(kept, *original))
    }

    /// Returns the stamp that the draft has in its place.
    fn replace(&self, path: &Path, draft: NamedTempFile) -> io::Result<Stamp> {
        // Record it before the rename, or another host on a shared file system could take it for
        // the user's own.
        self.records.add(path, Fact::Wrote(Stamp::of(&draft.as_file().metadata()?)))?;
        let file = match draft.persist_noclobber(path) {
            Ok(file) => file,
            Err(taken) if self.is_free(path)? => taken.file.persist(path)?,
            Err(taken) => return Err(taken.error),
        };
        crate::files::forget_bytecode(path);
        let placed = Stamp::of(&file.metadata()?);
        self.records.add(path, Fact::Left(placed))?;
        self.records.add(path, Fact::Inode(placed))?;
        Ok(placed)
    }

    fn explain(&self, index: usize, error: &io::Error) -> FromReceiver {
        explain(&self.wanted[&index].0, error)
    }
}

fn explain(entry: &StageEntry, error: &io::Error) -> FromReceiver {
    let path = entry.destination.display();
    let words = if error.kind() == ErrorKind::AlreadyExists {
        format!(
            "has a {path} of its own, which differs\nrcx overwrites no such file. Move it away, or change --wdir."
        )
    } else if error.kind() == ErrorKind::Other {
        format!("cannot take {path}: {error}\nRun the job again.")
    } else {
        let reason = os::reason(error);
        format!(
            "cannot take {path}: {reason}\nGive --wdir a directory there that you can write to and that has room."
        )
    };
    match error.kind() {
        ErrorKind::AlreadyExists | ErrorKind::Other => FromReceiver::Refused(words),
        _ => FromReceiver::Failed(words),
    }
}

fn stamp(path: &Path) -> io::Result<Option<Stamp>> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => Ok(Some(Stamp::of(&found))),
        Ok(_) => Err(ErrorKind::AlreadyExists.into()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}
