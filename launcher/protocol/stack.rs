//! The ranks' call stacks, which an agent reads from outside when the head asks.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long the head waits for stacks. An agent answers a second sooner, with those that it has.
pub const STACK_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StackRequest {
    /// The head's clock, which the answer repeats.
    pub asked: Duration,
    pub occasion: Occasion,
}

/// Why stacks are read, which decides whether a running thread may be stopped for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Occasion {
    /// The job is only silent. A rank that makes system calls is left out.
    Periodic,
    /// A stall's warning or `rcx status`, after which the job goes on. The agent waits for a moment
    /// at which the rank makes no system call.
    Once,
    /// The ranks are about to be stopped anyway.
    JobEnd,
}

/// One host's answer to `RunRequest::Stacks`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StackReport {
    /// The reading of the head's clock in the latest request that this answers.
    pub asked: Duration,
    /// Each distinct stack, with the ranks that have it.
    pub stacks: Vec<(Stack, Vec<(u32, Motion)>)>,
    /// The host's own addresses, by which the head names the other end of a connection.
    pub addresses: Vec<IpAddr>,
    pub unanswered: Vec<Unanswered>,
}

/// Where a rank is. All frames are listed from the innermost outward.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    /// Those of the main thread: Python's if it runs Python, else native ones.
    pub frames: Vec<Frame>,
    /// The native frames that the innermost Python frame has called.
    pub native: Vec<Frame>,
    /// The call of a communication or GPU library that the main thread is in.
    pub waits_in: Option<String>,
    pub is_stopped: bool,
    /// The rank's child processes, and its other threads that run the program's Python code.
    pub workers: Vec<Worker>,
    /// Why some or all of the frames could not be read.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Worker {
    pub is_thread: bool,
    pub frames: Vec<Frame>,
}

/// report.json and `rcx status --json` print it as it is, so the field names are public.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The source file, or the binary if it has no line information.
    pub file: String,
    pub line: Option<u32>,
    pub function: String,
    /// It is the user's own code, and not an installed library's.
    pub in_program: bool,
}

/// What a rank's main thread has done since its stack was last read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Motion {
    /// Its place or its variables have changed, or that is not known.
    Moved,
    /// It has run, and nothing that can be seen from outside has changed.
    Unchanged,
    /// It has certainly not left the call that it was in.
    Still,
}

/// A rank's TCP connection whose packets the kernel has sent several times, without an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unanswered {
    pub rank: u32,
    pub peer: SocketAddr,
    /// The bytes that wait, or `None` if the connection is still being opened.
    pub bytes: Option<u64>,
}

impl Stack {
    pub fn unreadable(why: impl Into<String>) -> Self {
        Self { problem: Some(why.into()), ..Self::default() }
    }
}

impl Frame {
    /// The innermost frame of the user's own code.
    pub fn own(frames: &[Self]) -> Option<&Self> {
        frames.iter().find(|frame| frame.in_program)
    }
}
