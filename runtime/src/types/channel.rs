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
    pub(crate) lane: Lane,
}

/// If either of two ranks has GPUDirect, their sends take a set of FIFOs of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Lane {
    /// A set that carries whole messages. Under GPUDirect, those of medium size.
    Only,
    /// One FIFO in pinned memory, for small messages and the signatures of all others. Its receives
    /// are posted ahead of the calls.
    Eager,
    /// For the data of large messages. Its receives are posted once a signature has been checked.
    Direct,
}

impl NetFifoShape {
    pub(crate) fn connections(&self) -> u32 {
        self.ctas * self.stripes
    }

    /// Returns the size of the pieces in which a send takes the FIFOs in turn.
    pub(crate) fn piece_bytes(&self, bytes: u64, least: u32) -> u32 {
        let even = bytes.div_ceil(self.ctas.into()).next_power_of_two();
        even.max(least.into()).min(self.slot_bytes.into()) as u32
    }

    /// The same on a direct lane, where the kernel and the proxy both cut messages.
    pub(crate) fn direct_piece_bytes(&self, bytes: u64) -> u32 {
        self.piece_bytes(bytes, self.slot_bytes / 2)
    }
}
