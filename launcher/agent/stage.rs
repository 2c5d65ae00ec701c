//! The agent's side of `--stage`: tells the head which files it lacks, and writes them. It replaces
//! only files that an earlier staging wrote, never the user's own.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::base::os;
use crate::install::cache;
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
    failure: Option<String>,
}

enum Arrival {
    /// A temporary file beside the destination, which is removed unless it is committed.
    Writing(NamedTempFile),
    /// The user's own file is at the destination. The incoming bytes must equal it.
    Comparing(File),
}

/// Records of earlier stagings, each an empty file in the cache that is named by its hash.
struct StagingRecords(PathBuf);

impl StageReceiver {
    pub fn new(cache: &Path) -> Self {
        Self {
            records: StagingRecords(cache.join("staged")),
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
        work: impl FnOnce(&mut Self) -> Result<FromReceiver, String>,
    ) -> FromReceiver {
        let answer = self.failure.take().map_or_else(|| work(self), Err);
        answer.unwrap_or_else(|message| FromReceiver::Failed(self.failure.insert(message).clone()))
    }

    fn choose(&mut self, first: usize, entries: Vec<StageEntry>) -> Result<FromReceiver, String> {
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
            return DirBuilder::new()
                .recursive(true)
                .mode(entry.mode | 0o700)
                .create(path)
                .map(|()| None);
        };
        match stamp(path)? {
            Some(found) if found == original || self.records.has(path, &[found, original]) => {
                self.follow_chmod(path, entry.mode).map(|()| None)
            }
            Some(found) if found.size != original.size && !self.records.has(path, &[found]) => {
                Err(ErrorKind::AlreadyExists.into())
            }
            _ => Ok(Some(original)),
        }
    }

    /// Adds execute permission to an unchanged copy, since `chmod +x` changes neither size nor
    /// time.
    fn follow_chmod(&self, path: &Path, mode: u32) -> io::Result<()> {
        if mode & 0o111 == 0 {
            return Ok(());
        }
        let found = fs::metadata(path)?.permissions().mode();
        if found & 0o111 != 0 || !self.is_free(path)? {
            return Ok(());
        }
        fs::set_permissions(path, Permissions::from_mode(found | mode & 0o111))
    }

    /// Whether `path` is absent or holds a file that staging wrote.
    fn is_free(&self, path: &Path) -> io::Result<bool> {
        let is_ours = |found: Stamp| self.records.has(path, &[found]);
        Ok(!path.is_symlink() && stamp(path)?.is_none_or(is_ours))
    }

    fn append(&mut self, index: usize, bytes: &[u8]) -> io::Result<()> {
        let path = Path::new(&self.wanted[&index].0.destination);
        let mut arrival = match self.arriving.take() {
            Some(arrival) => arrival,
            None if self.is_free(path)? => {
                let folder = path.parent().unwrap_or(path);
                fs::create_dir_all(folder)?;
                Arrival::Writing(NamedTempFile::with_prefix_in(".rcx-stage-", folder)?)
            }
            None => Arrival::Comparing(File::open(path)?),
        };
        match &mut arrival {
            Arrival::Writing(file) => file.as_file().write_all(bytes)?,
            Arrival::Comparing(file) => {
                let mut found = Vec::new();
                file.take(bytes.len() as u64).read_to_end(&mut found)?;
                if found != bytes {
                    return Err(ErrorKind::AlreadyExists.into());
                }
            }
        }
        self.arriving = Some(arrival);
        Ok(())
    }

    fn commit(&mut self, index: usize) -> io::Result<()> {
        let (entry, original) = &self.wanted[&index];
        let path = Path::new(&entry.destination);
        let file = match self.arriving.take() {
            Some(Arrival::Writing(file)) => file,
            Some(Arrival::Comparing(file)) => {
                let found = Stamp::of(&file.metadata()?);
                if found.size != original.size {
                    return Err(ErrorKind::AlreadyExists.into());
                }
                return self.records.add(path, &[found, *original]);
            }
            None => return Err(io::Error::other("it did not arrive")),
        };
        let since_epoch =
            Duration::new(original.seconds.max(0) as u64, original.nanoseconds as u32);
        file.as_file().set_permissions(Permissions::from_mode(entry.mode))?;
        file.as_file().set_modified(UNIX_EPOCH + since_epoch)?;
        let written = Stamp::of(&file.as_file().metadata()?);
        if written.size != original.size {
            return Err(io::Error::other("it changed while it was being copied"));
        }
        // Record it before the rename, or another host on a shared file system could take it for
        // the user's own.
        self.records.add(path, &[written])?;
        if written != *original {
            // The file system has rounded the modification time.
            self.records.add(path, &[written, *original])?;
        }
        match file.persist_noclobber(path) {
            Ok(_) => Ok(()),
            Err(_) if stamp(path)? == Some(written) => Ok(()),
            Err(taken) if self.is_free(path)? => Ok(taken.file.persist(path).map(drop)?),
            Err(taken) => Err(taken.error),
        }
    }

    fn explain(&self, index: usize, error: &io::Error) -> String {
        explain(&self.wanted[&index].0, error)
    }
}

fn explain(entry: &StageEntry, error: &io::Error) -> String {
    let path = entry.destination.display();
    if error.kind() == ErrorKind::AlreadyExists {
        format!(
            "has a {path} of its own, which differs\nrcx overwrites no such file. Move it away, or change --wdir."
        )
    } else {
        let reason = os::reason(error);
        format!(
            "cannot take {path}: {reason}\nGive --wdir a directory there that you can write to and that has room."
        )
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

/// A record of one stamp says that rcx wrote that version of the file. A record of two says that
/// the version with the first stamp has the same bytes as a source with the second.
impl StagingRecords {
    fn has(&self, path: &Path, stamps: &[Stamp]) -> bool {
        self.record(path, stamps).exists()
    }

    fn add(&self, path: &Path, stamps: &[Stamp]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        File::create(self.record(path, stamps)).map(drop)
    }

    fn record(&self, path: &Path, stamps: &[Stamp]) -> PathBuf {
        let mut hash = Sha256::new_with_prefix(path.as_os_str().as_bytes());
        for Stamp { size, seconds, nanoseconds } in stamps {
            hash.update(format!("\0{size} {seconds} {nanoseconds}"));
        }
        self.0.join(cache::key(&hash.finalize()))
    }
}
