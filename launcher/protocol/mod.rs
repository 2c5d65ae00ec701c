//! The messages between the head and an agent. Both are the same build of rcx, so there are no
//! versions to agree on.
//!
//! ```text
//! head                       agent
//!                        <-  AgentId
//! Hello                  ->
//!                        <-  Ready              the topology, and which programs are there
//! File ...               ->
//! OpenRendezvous         ->                     rank 0's host only
//!                        <-  Rendezvous
//! Start                  ->
//!                        <-  Started, Output, Exited ...
//! Stop                   ->                     also after every rank has succeeded
//!                        <-  CleanupDone, Done
//! ```
//!
//! Output travels against credit, so the head can always read on and nothing queues behind it.

pub mod checks;
pub mod frame;
#[cfg(test)]
mod fuzz;
pub mod mpi;
mod rank;
pub mod readings;
pub mod stage;

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use rcx_runtime::SocketConfig;
use rcx_runtime::recorder::Event;
use rcx_runtime::topology::HostTopology;
use serde::{Deserialize, Serialize};

use self::checks::{CheckRequest, CheckResult};
pub use self::rank::{Activity, Exit, RankStatus, WaitStatus};
use crate::base::error::Error;

/// The line that an agent prints before anything else.
pub const GREETING: &str = "rcx-agent: ready";
/// Where sent files go, under an agent's private directory.
pub const TOPOLOGY_FILE: &str = "topology.xml";

/// How long the head waits for a call stack.
pub const STACK_TIMEOUT: Duration = Duration::from_secs(5);

/// Variables to set, or with `None` to remove.
pub type EnvChanges = Vec<(OsString, Option<OsString>)>;
/// A `UniqueId`.
pub type IdBytes = serde_bytes::ByteArray<128>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    /// Comes before `Prepare`, and so has the host timeout too.
    Stage(stage::ToReceiver, Option<Duration>),
    Mpi(mpi::ToServer),
    /// In place of `Prepare`, which would wait for the GPU driver.
    Health(Box<CheckRequest>, Option<Duration>),
    Prepare(Prepare),
    /// Appends to a file under the agent's private directory.
    File {
        path: OsString,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    OpenRendezvous {
        network: SocketConfig,
        master_port: Option<u16>,
    },
    /// Asks at which address this host reaches the rendezvous.
    ProbeRendezvous(IdBytes),
    Start(Box<Start>),
    Credit(OutputStream, u64),
    /// Answers `WantInput`. Empty bytes end the input.
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// For every rank.
    Signal(i32),
    /// The job goes on without these ranks, whose host is lost.
    Lost(Vec<u32>),
    Suspend,
    Resume,
    /// TERM for all ranks but the spared ones, and KILL for everything after the grace.
    Stop {
        grace: Duration,
        spared: Vec<u32>,
    },
    /// With the head's time, which the answer repeats.
    QueryRanks(Duration),
    /// The next query is to show all the calls that this watched rank's page still has.
    QueryHistory(u32),
    /// Asks for a rank's call stack.
    Stack(u32),
    /// Looks in on this host's agent that has the ID, and clears up after it if it is dead.
    ProbeAgent(AgentId),
    Heartbeat,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHead {
    Stage(stage::FromReceiver),
    Mpi(mpi::ToCoordinator),
    Health(Box<CheckResult>),
    /// An agent's first message.
    AgentId(AgentId),
    /// Whether that agent answered.
    AgentProbed(bool),
    /// The agent has heard nothing for the host timeout, and will soon give up.
    HeadSilent,
    /// From the head's own end of the connection: the agent has said nothing for this long.
    Silent(Duration),
    /// The scheduler is ending the job, and has sent TERM to the ranks.
    Cancelled,
    Ready(Box<Ready>),
    Rendezvous {
        id: IdBytes,
        /// The likeliest first, and never loopback.
        addresses: Vec<IpAddr>,
        master_port: u16,
    },
    /// The address, `None` if the rendezvous is on this very machine, or the attempts.
    RendezvousProbed(Result<Option<IpAddr>, String>),
    /// The agent cannot go on with the job. It still cleans up.
    Failed(Error),
    Started {
        rank: u32,
        pid: i32,
    },
    /// Empty bytes end the stream.
    Output {
        rank: u32,
        stream: OutputStream,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    WantInput,
    Exited(u32, Box<Exit>),
    Suspended,
    /// The ranks that are still running.
    RankStatuses(Duration, Vec<(u32, RankStatus)>),
    Trace {
        rank: u32,
        events: Vec<Event>,
        lost: u64,
    },
    Stack(u32, Vec<String>),
    /// No process is left, but for these pids and names that KILL did not end.
    CleanupDone(Vec<(i32, String)>),
    /// All output has been sent, and the agent exits.
    Done,
    Heartbeat(HeartbeatStatus),
}

/// Names one agent's socket, directory and processes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentId(pub u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prepare {
    /// What the user calls this host.
    pub name: String,
    pub host_timeout: Option<Duration>,
    /// The head is on the same machine, so its silence is no sign that it has gone.
    pub is_local: bool,
    /// For each stream.
    pub credit: u64,
    pub environment: Vec<(OsString, OsString)>,
    /// `None` if no rank will start.
    pub wdir: Option<OsString>,
    pub programs: Vec<ProgramSpec>,
    /// [`TOPOLOGY_FILE`] has been sent, and replaces detection.
    pub is_described: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramSpec {
    pub command: Vec<OsString>,
    /// The SHA-256 of the head's copy, if that is to be sent where the host has no equal one.
    pub digest: Option<[u8; 32]>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    pub topology: HostTopology,
    /// Why the working directory cannot be used, and where ranks would start instead.
    pub wdir_fault: Option<(String, String)>,
    pub programs: Vec<Result<Presence, Error>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Presence {
    Present,
    /// The head must send its copy to this path.
    Wanted {
        path: OsString,
        differs: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub id: IdBytes,
    pub ranks: Vec<RankStart>,
    pub environment: EnvChanges,
    /// Under the agent's private directory.
    pub algorithms: Vec<OsString>,
    /// For stdin, stdout and stderr: the user's terminal, if it is one.
    pub windows: [Option<WindowSize>; 3],
    pub is_traced: bool,
    pub runtime: PreloadMode,
    /// For when the agent has to stop the ranks without the head.
    pub grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStart {
    pub rank: u32,
    /// An index into [`Prepare::programs`].
    pub program: usize,
    /// Empty if it may run anywhere.
    pub cpus: Vec<u32>,
    pub environment: EnvChanges,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

impl OutputStream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// Enough about a host's ranks for the head to tell whether a query is called for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HeartbeatStatus {
    pub uses_library: bool,
    /// The longest that a rank has been inside the library without progress.
    pub longest_wait: Duration,
    /// The error of a communicator that mismatched calls have broken, while it is still open.
    pub mismatch: Option<String>,
}

/// Counts the message too, so that a flood of tiny ones is bounded as well.
pub fn credit_cost(bytes: &[u8]) -> u64 {
    bytes.len() as u64 + 128
}

/// How long a new connection to a silent host may take.
pub fn probe_timeout(host_timeout: Duration) -> Duration {
    (host_timeout / 10).clamp(Duration::from_secs(2), Duration::from_secs(10))
}

/// How often each side gives a sign of life, and looks for one.
pub fn heartbeat_interval(host_timeout: Option<Duration>) -> Duration {
    let longest = Duration::from_secs(1);
    host_timeout.map_or(longest, |limit| (limit / 20).clamp(Duration::from_millis(5), longest))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum PreloadMode {
    /// Nothing is preloaded
    #[default]
    Auto,
    /// NCCL and RCCL programs use rcx's library
    Rcx,
    /// They keep their library, and rcx records their calls
    Watch,
}
