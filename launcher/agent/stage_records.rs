//! What earlier stagings did on this host. Each fact is an empty file in the cache that is named by
//! its hash, so jobs and hosts can add facts without a lock.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::install::cache;
use crate::protocol::stage::Stamp;

pub struct StagingRecords(PathBuf);

/// A fact about one path.
#[derive(Clone, Copy)]
pub enum Fact {
    /// rcx wrote a file of this size and modification time. Hosts that share the path agree on it.
    Wrote(Stamp),
    /// It wrote that file into this inode.
    Inode(Stamp),
    /// It left that inode with this change time.
    Left(Stamp),
    /// The first version has the bytes of an original with the second stamp.
    Equals(Stamp, Stamp),
    /// rcx made this directory, and gave it this mode.
    Directory { inode: u64, mode: u32 },
}

impl StagingRecords {
    pub fn new(cache: &Path) -> Self {
        Self(cache.join("staged"))
    }

    pub fn has(&self, path: &Path, fact: Fact) -> bool {
        self.record(path, fact).exists()
    }

    /// Whether staging wrote this file, and nobody has changed it since.
    pub fn is_ours(&self, path: &Path, found: Stamp) -> bool {
        let has = |fact| self.has(path, fact);
        has(Fact::Wrote(found)) && (has(Fact::Left(found)) || !has(Fact::Inode(found)))
    }

    pub fn add(&self, path: &Path, fact: Fact) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        File::create(self.record(path, fact)).map(drop)
    }

    /// Changing what this hashes makes every staged file count as the user's own.
    fn record(&self, path: &Path, fact: Fact) -> PathBuf {
        let outward = |it: Stamp| format!("{} {} {}", it.size, it.modified.0, it.modified.1);
        let placed = |it: Stamp| format!("{} {}", outward(it), it.inode);
        let whole = |it: Stamp| format!("{} {} {}", placed(it), it.changed.0, it.changed.1);
        let text = match fact {
            Fact::Wrote(stamp) => outward(stamp),
            Fact::Inode(stamp) => placed(stamp),
            Fact::Left(stamp) => whole(stamp),
            Fact::Equals(found, original) => format!("{}\0{}", whole(found), whole(original)),
            Fact::Directory { inode, mode } => format!("directory {inode} {mode}"),
        };
        let hash = Sha256::new_with_prefix(path.as_os_str().as_bytes());
        self.0.join(cache::key(&hash.chain_update("\0").chain_update(text).finalize()))
    }
}
