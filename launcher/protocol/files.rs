//! The messages of `--sync` and `--fetch`. Each request gets one reply.
//!
//! ```text
//!         head          agent
//! sync    Open      ->
//!                   <-  Opened      a digest of each bucket of what it got last time
//!         Compare   ->              the buckets that differ
//!                   <-  Wanted
//!         Data ...  ->
//!                   <-  Received ...
//!         Commit    ->
//!                   <-  Committed
//! fetch   List      ->
//!                   <-  Listed
//!         Read ...  ->
//!                   <-  Data ...
//! ```

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// The first half of a SHA-256.
pub type Digest = u128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileRequest {
    Open(Tree),
    Compare(Vec<(usize, Vec<Entry>)>, Terms),
    Data(Vec<Piece>),
    /// `ignored` are those of the unlisted paths that the user has excluded rather than deleted.
    Commit {
        ignored: Vec<OsString>,
    },
    /// Follows `SharedWith`: that host has brought the tree up to date in this directory.
    Join(OsString),
    List(Results),
    /// Adds to the files that are to be sent, by their index in `Listed`, and asks for one batch.
    Read(Vec<usize>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileReply {
    /// The host has the head's own directory, or an environment that rcx did not put there.
    NotNeeded,
    /// The host with this index has the same directory, and writes to it for both.
    SharedWith(usize),
    /// Another job is writing to the directory. The head asks again.
    Busy,
    Opened(Vec<Digest>),
    /// `unlisted` came with an earlier listing, and not with this one.
    Wanted {
        files: Vec<OsString>,
        unlisted: Vec<OsString>,
    },
    Received,
    /// The files are not on disk yet. The head asks for the commit again.
    Flushing,
    Committed(Outcome),
    Listed(Listed),
    Data(Vec<Piece>),
    /// The host's file system failed. The message is to follow the host's name.
    Failed(String),
    /// Likewise, for a fault that the user must correct.
    Refused(String),
}

/// A directory to be mirrored. Both paths are absolute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    pub source: OsString,
    pub destination: OsString,
    /// The permissions of the mirror's top directory, if rcx makes it.
    pub mode: u32,
    /// Whether a host that cannot write to `destination` may use its home directory instead.
    pub may_move: bool,
    /// An environment goes only to hosts that have none of their own.
    pub is_environment: bool,
    /// The receiver is to be the `--head`, and keeps a private mirror from which it serves all hosts.
    pub is_for_head: bool,
    /// New for each tree and attempt. It names the marker in the head's directory.
    pub token: u64,
    /// The receiver's index among the job's hosts.
    pub host: usize,
}

/// What tells a job's output from the user's edits, besides the mirror's record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// The same in all attempts of a job.
    pub job: u64,
    pub may_restart: bool,
    /// Other jobs may use the mirror before this one's results are fetched.
    pub is_fetched_later: bool,
    /// Some ranks run in the user's own directory, so the listing holds their output too.
    pub is_shared: bool,
    /// No rank writes to the tree, so jobs may share its files.
    pub is_read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// Where the tree is for this job.
    pub directory: OsString,
    pub removed: u64,
    /// For the user. Each is to follow "on HOST, ".
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Relative to the tree's root.
    pub path: OsString,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Directory { mode: u32 },
    File { size: u64, digest: Digest, mode: u32, modified: (i64, i64) },
    Link(OsString),
}

/// Part of a file. Files are sent whole, in the order in which they were asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// `Some` on a file's last piece. The error says why the file must be discarded.
    pub end: Option<Result<(), String>>,
}

/// What `--fetch` asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub wdir: OsString,
    /// Under `--sync`, the project and [`Terms::job`].
    pub project: Option<(Tree, u64)>,
    /// Names the marker in the head's directory.
    pub token: u64,
    pub paths: Vec<OsString>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    /// The indices of the paths that exist.
    pub found: Vec<usize>,
    /// Each with the index of the path that it is relative to.
    pub entries: Vec<(usize, Entry)>,
    /// What could not be read, and why.
    pub faults: Vec<String>,
    /// For the user. Each is to follow "on HOST, ".
    pub notes: Vec<String>,
}

impl Kind {
    /// Whether both have the same bytes or target, whatever their modes and times.
    pub fn has_content_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Directory { .. }, Self::Directory { .. }) => true,
            (Self::File { digest: a, .. }, Self::File { digest: b, .. }) => a == b,
            (Self::Link(a), Self::Link(b)) => a == b,
            _ => false,
        }
    }

    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }

    pub fn mode(&self) -> Option<u32> {
        match *self {
            Self::Directory { mode } | Self::File { mode, .. } => Some(mode),
            Self::Link(_) => None,
        }
    }

    /// `None` unless it is a file.
    pub fn size(&self) -> Option<u64> {
        if let Self::File { size, .. } = *self { Some(size) } else { None }
    }
}
