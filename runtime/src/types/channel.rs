//! Identifies the connections between two ranks, for the control plane and the transports.

use serde::{Deserialize, Serialize};

/// What a connection is for. Two ranks have one of each at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum ChannelId {
    /// A channel of the plans that the CPU runs.
    Plan(u16),
    P2p,
    AllToAllV,
    Tagged,
    /// This channel and the next three carry no data. They only share memory during set-up.
    PinnedArenas,
    ShmColl,
    NodeSharedPage,
    GpuArena,
    /// A socket that a network transport opens, by the number in its connection handle.
    NetSocket(u64),
    /// The test of an RDMA transport at init.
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
    /// The index among the FIFOs that one plan has between the two ranks.
    pub(crate) index: u32,
    pub(crate) shape: NetFifoShape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct NetFifoShape {
    pub(crate) ctas: u32,
    pub(crate) depth: u32,
    pub(crate) slot_bytes: u32,
    /// The number of connections that take a FIFO's messages in turn, so that proxy threads can
    /// share its work.
    pub(crate) stripes: u32,
    /// Whether the sender's kernel writes LL packets, which spares it a fence. The proxy unpacks
    /// them.
    pub(crate) is_ll: bool,
}

impl NetFifoShape {
    pub(crate) fn connections(&self) -> u32 {
        self.ctas * self.stripes
    }
}
