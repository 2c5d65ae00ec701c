//! Messages that set up and monitor the connection itself. On the head, only `remote` sees them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConnRequest {
    /// The head's first message, whatever it wants of the agent.
    Init(Init),
    /// Sent when the head has had nothing else to send for a heartbeat interval.
    Heartbeat,
    /// Asks whether another agent on this host is alive, and cleans up after it if it is not.
    ProbeAgent(AgentId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConnReport {
    /// The agent's first message.
    AgentId(AgentId),
    /// Whether the probed agent answered.
    AgentProbed(bool),
    /// The agent has received nothing for the host timeout, and will soon stop its ranks.
    HeadSilent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Init {
    /// The host's name in the host list, for error messages.
    pub name: String,
    pub host_timeout: Option<Duration>,
    /// The head is on the same machine, so its silence is no sign that it has gone.
    pub is_local: bool,
}

/// Identifies an agent on its host; see `agent::id`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentId(pub u64);

/// How long a probe of a silent host may take.
pub fn probe_timeout(host_timeout: Duration) -> Duration {
    (host_timeout / 10).clamp(Duration::from_secs(2), Duration::from_secs(10))
}

/// How often each side sends a heartbeat and checks for one.
pub fn heartbeat_interval(host_timeout: Option<Duration>) -> Duration {
    let longest = Duration::from_secs(1);
    host_timeout.map_or(longest, |limit| (limit / 20).clamp(Duration::from_millis(5), longest))
}
