//! The error type of the whole runtime. It is serialisable, because a rank sends its failure to its
//! peers and to its agent.

use std::io;

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

// It is boxed so that a result fits in a register, which shows in the time of a small call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{}", .0.message)]
#[serde(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: Box<str>,
    /// The rank of the communicator that caused the error, if one did.
    culprit: Option<u32>,
    /// The rank that lost the culprit, if that is the error.
    witness: Option<u32>,
}

/// After `InvalidArgument` and `InvalidUsage` the communicator still works. After any other kind
/// it can only be destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    InvalidArgument,
    InvalidUsage,
    /// A system call failed.
    System,
    /// A call to the GPU driver failed.
    Device,
    /// A bug in rcx.
    Internal,
    /// Ranks made calls that do not match.
    Mismatch,
    /// A peer died, left or cannot be reached.
    LostPeer,
    /// A wait outlasted the stall timeout.
    Stalled,
    Aborted,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into().into(),
            culprit: None,
            witness: None,
        }))
    }

    pub(crate) fn caused_by(mut self, rank: u32) -> Self {
        self.0.culprit = Some(rank);
        self
    }

    pub(crate) fn seen_by(mut self, rank: u32) -> Self {
        self.0.witness = Some(rank);
        self
    }

    pub(crate) fn witness(&self) -> Option<u32> {
        self.0.witness
    }

    pub(crate) fn culprit(&self) -> Option<u32> {
        self.0.culprit
    }

    pub fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }

    /// Describes a failed system call. `attempt` completes the sentence "cannot …".
    pub(crate) fn system(attempt: &str, cause: impl Into<io::Error>) -> Self {
        let cause: io::Error = cause.into();
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE) => "; raise the limit on open files (ulimit -n)",
            Some(libc::EFBIG) => "; raise the limit on the size of files (ulimit -f)",
            Some(libc::EAGAIN) => "; raise the limit on processes (ulimit -u) or memory (-v, -d)",
            Some(libc::ENOMEM | libc::ENOSPC) => {
                "; free some memory, raise its limit (ulimit -v) or run fewer ranks here"
            }
            _ => "",
        };
        Self::new(ErrorKind::System, format!("cannot {attempt}: {cause}{remedy}"))
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl From<rcx_algorithms::Error> for Error {
    fn from(cause: rcx_algorithms::Error) -> Self {
        Self::argument(cause.to_string())
    }
}
