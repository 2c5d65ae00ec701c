//! The error type of every command: a message for the user, and the exit code that goes with it.

use serde::{Deserialize, Serialize};

/// rcx's own exit codes. Scripts rely on them.
pub mod code {
    /// A check or a measurement found a fault.
    pub const FAILED: u8 = 1;
    /// Bad flags, job file, host list or algorithm file.
    pub const USAGE: u8 = 2;
    /// rcx ended the job: a timeout, a stall, a deadlock or mismatched calls.
    pub const ENDED: u8 = 124;
    /// rcx could not start or keep the job.
    pub const LAUNCH: u8 = 125;
    pub const CANNOT_RUN: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
}

pub type Result<T> = std::result::Result<T, Error>;

/// A message that names the cause and the remedy. It may have several lines.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    code: u8,
    message: String,
}

impl Error {
    pub fn new(code: u8, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    /// The user gave bad input.
    pub fn usage(message: impl ToString) -> Self {
        Self::new(code::USAGE, message)
    }

    /// A host, or this machine, could not do what a job needs.
    pub fn launch(message: impl ToString) -> Self {
        Self::new(code::LAUNCH, super::limits::with_remedy(message.to_string()))
    }

    pub fn code(&self) -> u8 {
        self.code
    }
}
