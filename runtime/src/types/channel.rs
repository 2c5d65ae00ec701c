//! Names for the connections between two ranks.

use serde::{Deserialize, Serialize};

/// What a connection is for. Two ranks have one of each at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum ChannelId {
    /// A channel of the plans that the CPU runs.
    Plan(u16),
    P2p,
    AllToAllV,
    /// These four only hand over memory.
    PinnedArenas,
    ShmColl,
    NodeSharedPage,
    GpuArena,
    /// The socket that a transport's handle names.
    NetSocket(u64),
    /// The trial of an RDMA transport at init.
    NetProof(u8),
}

/// What a GPU's FIFOs are for. Sends may be pending during a collective, so they have their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Traffic {
    Collectives,
    P2p,
}

/// Names the FIFOs, one for each CTA, that the proxies carry from one rank to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct NetFifoId {
    pub(crate) traffic: Traffic,
    /// Among the FIFOs that one plan has between the two ranks.
    pub(crate) index: u32,
    pub(crate) shape: NetFifoShape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct NetFifoShape {
    pub(crate) ctas: u32,
    pub(crate) depth: u32,
    pub(crate) slot_bytes: u32,
    /// The connections that take a FIFO's messages in turn, so that threads can share its work.
    pub(crate) stripes: u32,
    /// Whether the sender's kernel writes LL packets, which spares it a fence. The proxy unpacks them.
    pub(crate) is_ll: bool,
}

impl NetFifoShape {
    pub(crate) fn connections(&self) -> u32 {
        self.ctas * self.stripes
    }
}
