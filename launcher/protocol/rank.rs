//! What an agent reports to the supervisor about one rank, running or exited.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::Signal;
use rcx_runtime::recorder::Snapshot;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WaitStatus {
    Code(u8),
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub status: WaitStatus,
    /// rcx had told it to stop.
    pub was_terminated: bool,
    /// It died of a SIGKILL from elsewhere, just after the kernel had killed for lack of memory.
    pub out_of_memory: bool,
    /// The last lines of its stderr.
    pub last_lines: Vec<String>,
    pub last_words: LastWords,
    pub snapshot: Snapshot,
}

/// What the end of a rank's stderr says about its exit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LastWords {
    /// The Python exception that it has just printed, such as `ValueError: bad batch`.
    pub exception: Option<String>,
    /// Its library says that another rank has gone, or never came.
    pub lost_peer: bool,
}

/// A running rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub snapshot: Snapshot,
    /// How long the snapshot has been the same.
    pub unchanged: Duration,
    pub activity: Activity,
    /// How long ago it was last seen to move data, or to wait for a file or a reader.
    pub since_progress: Option<Duration>,
    /// Every thread is blocked in the library, and no data is in flight, so only
    /// another rank can unblock it.
    pub all_threads_blocked: bool,
    /// The communicators that have just polled their peers without progress, while none of the
    /// rank's data was in flight.
    pub stuck_comms: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Running,
    #[default]
    Sleeping,
    Stopped,
    InIo,
    Writing,
    /// It prints, reads, uses the network or fills memory, as through a mapped file.
    Working,
    /// Nobody reads rcx's output, so the rank cannot print.
    HeldUp,
}

impl WaitStatus {
    /// The exit code as a shell would report it.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }

    pub fn is_success(self) -> bool {
        self == Self::Code(0)
    }
}

impl From<ExitStatus> for WaitStatus {
    fn from(status: ExitStatus) -> Self {
        status.signal().map_or(Self::Code(status.code().unwrap_or(0) as u8), Self::Signal)
    }
}

/// Completes "rank 3 …".
impl fmt::Display for WaitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(number) => match Signal::try_from(number) {
                Ok(signal) => write!(f, "was killed by {signal} (signal {number})"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
        }
    }
}

/// Completes "it is …".
impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "running",
            Self::Sleeping => "sleeping",
            Self::Stopped => "stopped",
            Self::InIo => "in I/O",
            Self::Writing => "writing to a file",
            Self::Working => "moving data",
            Self::HeldUp => "waiting for rcx's output to be read",
        })
    }
}
