//! Which of a communicator's ranks an executor joins, and on which channels.

use std::borrow::Cow;

use rcx_algorithms::{NodeMap, PeerChannel};

use crate::control::PeerTable;

/// By default all ranks, on the channels that plans name.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// Keeps the links apart from those of the communicator's other executors.
    pub(crate) first_channel: u16,
    /// A *rail*, which has one rank of each host, in place of all ranks.
    pub(crate) rail: Option<Vec<u32>>,
}

impl Scope {
    /// This rank and the number of ranks, as plans count them.
    #[inline]
    pub(super) fn place(&self, peers: &PeerTable) -> (u32, u32) {
        match &self.rail {
            None => (peers.rank, peers.size()),
            Some(rail) => (peers.nodes.host_of(peers.rank) as u32, rail.len() as u32),
        }
    }

    pub(super) fn nodes<'a>(&self, peers: &'a PeerTable) -> Cow<'a, NodeMap> {
        match &self.rail {
            None => Cow::Borrowed(&peers.nodes),
            Some(rail) => Cow::Owned(NodeMap::uniform(rail.len() as u32, 1)),
        }
    }

    /// The communicator's name for a plan's port.
    pub(super) fn port(&self, PeerChannel { peer, channel }: PeerChannel) -> PeerChannel {
        PeerChannel {
            peer: self.rail.as_ref().map_or(peer, |rail| rail[peer as usize]),
            channel: channel.wrapping_add(self.first_channel),
        }
    }
}
