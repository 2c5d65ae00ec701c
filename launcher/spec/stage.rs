//! Lists the files and directories that `--stage` names, for the head to offer to the agents.
//!
//! A file counts as unchanged while its [`Stamp`] is, so an unchanged data set costs one `stat` a
//! file, and a shared file system costs no copy.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::base::{log, os};
use crate::protocol::stage::{StageEntry, Stamp};

/// As with rsync, the part of a path before this is dropped at the destination.
const CUT: &str = "/./";

/// Everything to be staged, with folders before what they hold.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub entries: Vec<StageEntry>,
    /// Where each entry is on this machine.
    #[serde(skip)]
    pub sources: Vec<PathBuf>,
    /// When the files were listed, in seconds since 1970.
    listed: i64,
}

impl Manifest {
    /// An absolute path has the same path on the hosts, and a relative one goes under `wdir`.
    pub fn new(paths: &[PathBuf], wdir: &Path) -> Result<Self> {
        let listed = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let mut manifest = Self { listed, ..Self::default() };
        if !paths.is_empty() {
            manifest.push(
                wdir,
                StageEntry { destination: wdir.into(), stamp: None, mode: None, launched: None },
            );
        }
        for path in paths {
            let bytes = path.as_os_str().as_bytes();
            let cut = memchr::memmem::rfind(bytes, CUT.as_bytes()).map_or(0, |at| at + CUT.len());
            let destination = wdir.join(std::ffi::OsStr::from_bytes(&bytes[cut..]));
            let source = path::absolute(path).map_err(|error| unreadable(path, &error))?;
            manifest.add(
                &source,
                &destination.components().collect::<PathBuf>(),
                &mut Vec::new(),
            )?;
        }
        manifest.check_destinations()?;
        Ok(manifest)
    }

    /// On a `--head`, where the entries have been staged: passes on those copies.
    pub fn use_copies(&mut self) -> Result<()> {
        self.sources = self.entries.iter().map(|it| it.destination.clone().into()).collect();
        for (entry, copy) in self.entries.iter_mut().zip(&self.sources) {
            if let Some(stamp) = &mut entry.stamp {
                *stamp = Stamp::of(&fs::metadata(copy).map_err(|error| unreadable(copy, &error))?);
            }
        }
        Ok(())
    }

    /// Lets hosts keep the files that the job has written over, from now on.
    pub fn note_restart(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.launched = Some(self.listed));
    }

    /// Whether a file is no longer as it was listed.
    pub fn has_changed(&self, index: usize) -> bool {
        let outward = |it: Stamp| (it.size, it.modified);
        let now = fs::metadata(&self.sources[index]).ok().map(|it| Stamp::of(&it));
        now.map(outward) != self.entries[index].stamp.map(outward)
    }

    fn check_destinations(&self) -> Result<()> {
        let mut taken: HashMap<&OsString, &Path> = HashMap::new();
        for (entry, source) in self.entries.iter().zip(&self.sources) {
            if entry.stamp.is_some()
                && let Some(first) = taken.insert(&entry.destination, source)
                && first.canonicalize().ok() != source.canonicalize().ok()
            {
                return Err(Error::usage(format!(
                    "--stage would copy both {} and {} to {}\nStage only one of them.",
                    first.display(),
                    source.display(),
                    entry.destination.display()
                )));
            }
        }
        Ok(())
    }

    /// Adds a file or a tree, following symlinks. `ancestors` holds the device and inode of the
    /// directories being walked, to detect loops.
    fn add(
        &mut self,
        source: &Path,
        destination: &Path,
        ancestors: &mut Vec<(u64, u64)>,
    ) -> Result<()> {
        let refuse = |error: io::Error| unreadable(source, &error);
        let identity = |it: &Metadata| (it.dev(), it.ino());
        let found = match fs::metadata(source) {
            Ok(it) if it.is_file() || (it.is_dir() && !ancestors.contains(&identity(&it))) => it,
            Err(error) if ancestors.is_empty() || !source.is_symlink() => {
                return Err(refuse(error));
            }
            _ => {
                let source = source.display();
                log::warn(format_args!(
                    "--stage leaves out {source}: it is special, or a bad link"
                ));
                return Ok(());
            }
        };
        let stamp = found.is_file().then(|| Stamp::of(&found));
        self.push(
            source,
            StageEntry {
                destination: destination.into(),
                stamp,
                mode: Some(found.mode() & 0o777),
                launched: None,
            },
        );
        if found.is_dir() {
            ancestors.push(identity(&found));
            for child in fs::read_dir(source).map_err(refuse)? {
                let name = child.map_err(refuse)?.file_name();
                // Each host's Python writes its own, and each mirror has its own records.
                if name != "__pycache__" && name != ".rcx-sync" {
                    self.add(&source.join(&name), &destination.join(&name), ancestors)?;
                }
            }
            ancestors.pop();
        }
        Ok(())
    }

    fn push(&mut self, source: &Path, entry: StageEntry) {
        self.sources.push(source.into());
        self.entries.push(entry);
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::usage(format!("cannot stage {}: {}\nCheck the path.", path.display(), os::reason(error)))
}
