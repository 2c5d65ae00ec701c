//! The route from this rank to each peer, which decides where a connection's FIFOs lie. Both ranks
//! of a pair choose the same.

use std::collections::HashMap;

use super::config::KernelConfig;
use crate::Result;
use crate::base::settings;
use crate::control::PeerTable;
use crate::topology::Distance;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// Peer access, with this GPU's address for the peer's arena.
    P2p(u64),
    /// Pinned memory that both ranks map.
    Shm,
    /// The network, through both ranks' proxies.
    Net,
}

/// What NCCL's settings say.
#[derive(Clone, Copy)]
pub(super) struct AllowedRoutes {
    pub p2p: bool,
    pub p2p_level: Option<Distance>,
    pub shm: bool,
}

impl AllowedRoutes {
    pub fn read() -> Result<Self> {
        let is_off = |name| settings::parsed(name, "0 or 1", |it| it.parse::<u8>().ok());
        let levels = "LOC, NVL, PIX, PXB, PHB or SYS";
        Ok(Self {
            p2p: is_off("NCCL_P2P_DISABLE")? != Some(1),
            p2p_level: settings::parsed("NCCL_P2P_LEVEL", levels, Distance::parse)?,
            shm: is_off("NCCL_SHM_DISABLE")? != Some(1),
        })
    }
}

pub(super) struct Routes {
    pub team: Vec<u32>,
    /// The arenas of the peers with which peer access is proven.
    pub arenas: HashMap<u32, u64>,
    pub is_shm_disabled: bool,
    /// Whether every rank has peer access to every other on its host.
    pub has_peer_access: bool,
}

impl Routes {
    pub fn new(config: &KernelConfig, arenas: HashMap<u32, u64>, has_peer_access: bool) -> Self {
        Self {
            team: config.team.clone(),
            arenas,
            is_shm_disabled: config.is_shm_disabled,
            has_peer_access,
        }
    }

    pub fn to(&self, peers: &PeerTable, peer: u32) -> Route {
        match self.arenas.get(&peer) {
            Some(&arena) => Route::P2p(arena),
            None if peers.shares_memory_with(peer) && !self.is_shm_disabled => Route::Shm,
            None => Route::Net,
        }
    }

    /// Returns a rank's index in the team.
    pub fn member(&self, rank: u32) -> usize {
        self.team.partition_point(|&it| it < rank)
    }

    /// Whether any pair of the communicator may need the proxies.
    pub fn uses_network(&self, peers: &PeerTable) -> bool {
        peers.nodes.hosts().len() > 1 || (self.is_shm_disabled && !self.has_peer_access)
    }

    /// For example "ranks 1-3 by peer access; ranks 4-7 by TCP".
    pub fn describe(&self, peers: &PeerTable, network: &str) -> String {
        let names = ["peer access", "pinned memory", network];
        let mut ranks: [Vec<u32>; 3] = Default::default();
        for peer in (0..peers.size()).filter(|&it| it != peers.rank) {
            let kind = match self.to(peers, peer) {
                Route::P2p(_) => 0,
                Route::Shm => 1,
                Route::Net => 2,
            };
            ranks[kind].push(peer);
        }
        let used = ranks.iter().zip(names).filter(|(ranks, _)| !ranks.is_empty());
        let parts = used.map(|(ranks, name)| {
            let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
            format!("{noun} {} by {name}", crate::topology::format_cpu_list(ranks))
        });
        parts.collect::<Vec<_>>().join("; ")
    }
}
