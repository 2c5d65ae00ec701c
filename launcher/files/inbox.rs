//! Where `--fetch` puts results on the head's machine. It replaces only what it brought itself and
//! nobody has changed since; anything else in the way makes it choose another name.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::iter;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use super::{STATE, at, describe, look, stays_inside, with_suffix};
use crate::install::cache;
use crate::protocol::files::Kind;
use crate::protocol::stage::Stamp;

const RECEIPTS: &str = "fetched";

pub struct Inbox {
    /// Holds an empty file for each path and content that rcx has brought.
    receipts: PathBuf,
    /// The names that this fetch has given out, to a directory or else to something other.
    taken: HashMap<PathBuf, bool>,
}

/// A name for one version of a file or link.
pub struct Slot {
    pub path: PathBuf,
    pub kind: Kind,
    /// The stamp of an earlier result that is there.
    replaces: Option<Stamp>,
}

impl Inbox {
    pub fn new(cache: &Path) -> Self {
        Self { receipts: cache.join(RECEIPTS), taken: HashMap::new() }
    }

    /// Makes the directories from `root` to `path` in it, and returns the last. Links are followed
    /// only up to `root`, which the user named: one below it may have come from a host.
    pub fn directory(
        &mut self,
        root: &Path,
        path: &Path,
        mode: u32,
        host: &str,
    ) -> io::Result<PathBuf> {
        if !stays_inside(path) {
            return Err(at(path)(io::Error::other("it leads out of its folder")));
        }
        let mut builder = DirBuilder::new();
        builder.mode(mode | 0o700);
        fs::create_dir_all(root.parent().unwrap_or(root)).map_err(at(root))?;
        let mut make = |usual: PathBuf| {
            for name in names(&usual, host, true) {
                if !*self.taken.entry(name.clone()).or_insert(true) {
                    continue;
                }
                match builder.create(&name) {
                    Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                        return Err(at(&name)(error));
                    }
                    Ok(()) => return self.sign(&name, &Kind::Directory { mode }).map(|()| name),
                    _ if name.is_dir() && (name == root || !name.is_symlink()) => return Ok(name),
                    _ => _ = self.taken.remove(&name),
                }
            }
            unreachable!("the names do not end")
        };
        let top = make(root.into())?;
        path.components().try_fold(top, |folder, name| make(folder.join(name)))
    }

    /// Finds a name for the version of `usual` that `host` has. If hosts have different versions,
    /// none gets the usual name. Returns `None` if it is here already.
    pub fn place(
        &mut self,
        usual: &Path,
        kind: &Kind,
        host: &str,
        is_only: bool,
    ) -> io::Result<Option<Slot>> {
        for path in names(usual, host, is_only) {
            if self.taken.contains_key(&path) {
                continue;
            }
            let found = look(&path).map_err(at(&path))?;
            // What cannot be read is not known to be rcx's.
            let there = found.as_ref().and_then(|it| describe(&path, it, None).ok().flatten());
            let place = match (&found, there) {
                (_, Some(there)) if there.has_content_of(kind) => None,
                (Some(_), there)
                    if there.as_ref().is_none_or(|it| !self.receipt(&path, it).exists()) =>
                {
                    continue;
                }
                _ => Some(Slot {
                    path: path.clone(),
                    kind: kind.clone(),
                    replaces: found.as_ref().map(Stamp::of),
                }),
            };
            self.taken.insert(path, false);
            return Ok(place);
        }
        unreachable!("the names do not end")
    }

    /// Puts a finished draft in its slot.
    pub fn deliver<F>(&self, slot: &Slot, draft: NamedTempFile<F>) -> io::Result<()> {
        let is_untouched =
            look(&slot.path)?.is_some_and(|it| Some(Stamp::of(&it)) == slot.replaces);
        if is_untouched { draft.persist(&slot.path) } else { draft.persist_noclobber(&slot.path) }
            .map_err(|it| it.error)?;
        self.sign(&slot.path, &slot.kind)
    }

    fn sign(&self, path: &Path, kind: &Kind) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.receipts)?;
        File::create(self.receipt(path, kind)).map(drop)
    }

    /// Whether `--fetch` made what is at `path`, whose folder is named without links.
    pub fn has_brought(&self, path: &Path, kind: &Kind) -> bool {
        self.real_receipt(path, kind).exists()
    }

    pub fn deliver_link(&self, slot: &Slot, target: &Path) -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        let link = builder.prefix(STATE).make_in(slot.folder(), |path| symlink(target, path))?;
        self.deliver(slot, link)
    }

    fn receipt(&self, path: &Path, kind: &Kind) -> PathBuf {
        let real = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        self.real_receipt(real().as_deref().unwrap_or(path), kind)
    }

    fn real_receipt(&self, path: &Path, kind: &Kind) -> PathBuf {
        let hash = Sha256::new_with_prefix(path.as_os_str().as_encoded_bytes());
        let hash = match kind {
            Kind::File { digest, .. } => {
                hash.chain_update("\0file").chain_update(digest.to_le_bytes())
            }
            Kind::Link(target) => {
                hash.chain_update("\0link").chain_update(target.as_encoded_bytes())
            }
            Kind::Directory { .. } => hash,
        };
        self.receipts.join(cache::key(&hash.finalize()))
    }
}

impl Slot {
    /// It is removed unless it is delivered.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::with_prefix_in(STATE, self.folder())
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

/// `x` if it may be used, then `x.HOST`, `x.HOST.2` and so on.
fn names(usual: &Path, host: &str, may_be_usual: bool) -> impl Iterator<Item = PathBuf> {
    let suffixes = iter::once(host.to_owned()).chain((2..).map(move |it| format!("{host}.{it}")));
    may_be_usual.then(|| usual.into()).into_iter().chain(suffixes.map(|it| with_suffix(usual, &it)))
}
