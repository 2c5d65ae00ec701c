//! Messages from the start of the ranks to the end of the teardown.
//!
//! An agent sends output only against credit from the head, so the head can always keep reading and
//! no other message queues behind output.

use std::time::Duration;

use rcx_runtime::recorder::Event;
use serde::{Deserialize, Serialize};

use super::mpi::{Fence, ToCoordinator};
use super::pace::PaceReport;
use super::{Exit, PromptId, PromptReport, PromptRequest, RankStatus, StackReport, StackRequest};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RunRequest {
    /// Allows this many more bytes of output, as [`credit_cost`] counts them.
    Credit(OutputStream, u64),
    /// Answers `WantInput`. Empty bytes end the input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    Prompt(PromptId, PromptRequest),
    /// While this is set, the ranks' waiting times stand still, since someone is debugging them.
    HoldLimits(bool),
    /// Sends this signal to every rank.
    Signal(i32),
    /// The job goes on without these ranks, whose host is lost.
    Lost(Vec<u32>),
    Suspend,
    Resume,
    /// Sends TERM to all ranks but the spared ones, and KILL to everything after the grace.
    Stop {
        grace: Duration,
        spared: Vec<u32>,
    },
    /// Asks for `RankStatuses`, which repeats this reading of the head's clock.
    QueryRanks(Duration),
    /// Makes the next status of this rank hold all calls that its recorder page still has.
    QueryHistory(u32),
    /// Asks for the stacks of all running ranks.
    Stacks(StackRequest),
    /// Asks what the host shows that could make this rank slow.
    Inspect(u32),
    /// Answers `AskClock` with the head's time. Both are nanoseconds since 1970.
    Clock {
        asked: u64,
        head: u64,
    },
    /// Completes an MPI fence, with the data of all its hosts.
    Fenced(Fence),
}

/// What the head's event loop handles itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum IoReport {
    /// Empty bytes end the stream.
    Output {
        rank: u32,
        stream: OutputStream,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// The rank has read all of its standard input so far.
    WantInput,
    /// The rank has ended after reading only this many bytes of the last chunk, or of its file.
    InputRead(u64),
    Prompt(PromptId, PromptReport),
    /// Answers `Suspend`.
    Suspended,
    /// A message for the user, which names its host.
    Note(String),
    /// Asks for the head's time, to line up `--trace`. This is the host's.
    AskClock(u64),
    /// A rank's calls for `--trace`, and how many events before them were overwritten.
    Trace {
        rank: u32,
        events: Vec<Event>,
        lost: u64,
    },
}

/// What the head's event loop passes to the supervisor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RunReport {
    Started {
        rank: u32,
        pid: i32,
    },
    Exited(u32, Box<Exit>),
    Summary(RanksSummary),
    /// Answers `QueryRanks`, for the ranks that are still running.
    RankStatuses(Duration, Vec<(u32, RankStatus)>),
    Stacks(Box<StackReport>),
    Pace(PaceReport),
    Mpi(ToCoordinator),
    /// The agent may not signal a process of the job, which therefore goes on running.
    Survivor,
    /// No process is left, except these pids and names that KILL did not end.
    CleanupDone(Vec<(i32, String)>),
    /// All output has been sent, and the agent exits.
    Done,
    /// In place of `Done`, if the job may restart: the agent waits for `SetupRequest::Reset`.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl OutputStream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

/// A summary of a host's ranks, from which the supervisor decides whether to query them. An
/// agent sends it when it changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RanksSummary {
    pub uses_library: bool,
    /// A rank's recorder page has changed in the last few seconds.
    pub is_active: bool,
    /// A rank's calls are NCCL's or RCCL's, so it cannot report that it waits.
    pub uses_vendors_library: bool,
    /// The longest that a rank has been inside the library without progress.
    pub longest_wait: Duration,
    /// The ID and error of a communicator that mismatched calls have broken, while it is still open.
    pub mismatch: Option<(u64, String)>,
}

/// The credit that a chunk of output uses. Each message has a fixed cost, which bounds a flood of
/// tiny ones.
pub fn credit_cost(bytes: &[u8]) -> u64 {
    bytes.len() as u64 + 128
}
