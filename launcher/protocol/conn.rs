//! Messages that set up, monitor and resume the connection itself. On the head, only `remote` sees
//! them. Unlike all other messages they are not numbered, and never sent twice; see `resume`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::command::CommandRequest;

/// Without a host timeout, how long the head tries to replace a broken connection.
pub const RECONNECT_FOR: Duration = Duration::from_secs(30);

/// Part of the error of an agent whose lease has run out.
pub const LEASE_ENDED: &str = "it could not hear from rcx for too long";

/// A connection starts with `Init`, `Resume`, `Kill`, `Command` or `Relay`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConnRequest {
    Init(Init),
    /// Hands this connection to an agent that already runs on the host.
    Resume(Resume),
    /// Kills an agent that does not answer, with all its processes.
    Kill(AgentId),
    /// Runs another rcx command in place of an agent.
    Command(CommandRequest),
    Heartbeat(Heartbeat),
    /// The head wants nothing more, so the agent cleans up and exits at once.
    Close,
    /// The head has given the host up, so the agent acts as if its lease had run out.
    Abandon,
    /// Makes this process a relay of the launch tree; see `remote::tree`.
    Relay,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConnReport {
    /// Answers `Init`.
    AgentId(AgentId),
    /// Answers `Resume`, with the offset from which the head must send again.
    Resumed(u64),
    /// Answers `Resume` or `Kill`: the agent is dead, and so are its processes.
    Gone,
    Heartbeat(Heartbeat),
    /// From a relay of the launch tree. With `None` it gathers this agent's heartbeats from now on.
    /// Otherwise it passes them on again, after a silence of this length.
    SilenceAtRelay(Option<Duration>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Init {
    /// The host's name in the host list, for error messages.
    pub name: String,
    pub host_timeout: Option<Duration>,
    /// The head is on the same machine, so it has gone exactly when the connection closes.
    pub is_local: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    pub agent: AgentId,
    /// Counts the connections to the agent, so that a delayed one cannot replace a newer one.
    pub serial: u32,
    /// The offset from which the agent must send again.
    pub received: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Acknowledges the numbered frames up to this offset.
    pub received: u64,
    /// False if the sender has received nothing lately.
    pub hears_peer: bool,
}

/// Identifies an agent on its host; see `agent::id`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentId(pub u64);

/// How long the head's last try to reach a silent host may take. It starts at the host timeout.
pub fn last_try(host_timeout: Duration) -> Duration {
    (host_timeout / 10).clamp(Duration::from_secs(2), Duration::from_secs(10))
}

/// For how long of a silence an agent keeps its ranks running. It covers the head's last try.
pub fn lease(host_timeout: Duration) -> Duration {
    host_timeout + last_try(host_timeout) + 3 * heartbeat_interval(Some(host_timeout))
}

/// How often each side sends a heartbeat and checks for one.
pub fn heartbeat_interval(host_timeout: Option<Duration>) -> Duration {
    let longest = Duration::from_secs(1);
    host_timeout.map_or(longest, |limit| (limit / 20).clamp(Duration::from_millis(5), longest))
}
