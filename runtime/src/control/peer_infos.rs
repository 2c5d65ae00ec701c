//! What a rank tells the others at init, and how it reads theirs from the shared [`Table`].
//!
//! What init compares across all ranks is a [`PeerSummary`], which needs no decoding. The rest is
//! decoded only for the peers that a rank deals with.

use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use crate::base::settings::Net;
use crate::bootstrap::{Endpoint, Table, fingerprint};
use crate::topology::RankLocality;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub(crate) endpoint: Endpoint,
    pub(crate) key_name: u64,
    pub(crate) host_name: String,
    pub(crate) job_rank: Option<u32>,
    /// The rank's CPU affinity mask.
    pub(crate) cores: Vec<u64>,
    pub(crate) locality: RankLocality,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PeerSummary {
    /// A host ID, which is equal for ranks that can share memory.
    pub(crate) host: u64,
    pub(crate) doorbell: u64,
    /// Fingerprints of the algorithm directories and the selection settings, which must be equal on
    /// all ranks.
    pub(crate) directories: u64,
    pub(crate) preferences: u64,
    pub(super) netns_id: u64,
    process: u64,
    /// A fingerprint of the affinity mask.
    pub(super) cores: u64,
    /// One bit for each [`Net`].
    net_choice: u16,
    nets_present: u16,
    has_gpu: u32,
}

pub(crate) struct NetOffer {
    pub(crate) choice: Net,
    /// Under `auto`, the RDMA transports that the rank's host seems to have.
    pub(crate) present: Vec<Net>,
}

pub(crate) struct PeerInfos {
    pub(super) table: Table,
    decoded: Vec<OnceLock<Box<PeerInfo>>>,
}

fn bit(net: Net) -> u16 {
    1 << net as u16
}

impl PeerInfo {
    /// Returns an ID that is equal for ranks of one process.
    pub(crate) fn process(&self) -> u64 {
        self.endpoint.socket
    }

    /// Returns a summary whose public fields are still to be filled in.
    pub(crate) fn summary(&self, net: &NetOffer, has_gpu: bool) -> PeerSummary {
        PeerSummary {
            netns_id: self.endpoint.netns_id,
            process: self.process(),
            cores: fingerprint(&[bytemuck::cast_slice(&self.cores)]),
            net_choice: bit(net.choice),
            nets_present: net.present.iter().copied().map(bit).sum(),
            has_gpu: has_gpu.into(),
            ..PeerSummary::zeroed()
        }
    }

    /// Returns the rank's entry in the table.
    pub(crate) fn encode(&self, summary: &PeerSummary) -> Vec<u8> {
        postcard::to_extend(self, bytemuck::bytes_of(summary).to_vec()).expect("it is plain data")
    }
}

impl PeerSummary {
    pub(crate) fn process(&self) -> u64 {
        self.process
    }

    pub(crate) fn has_gpu(&self) -> bool {
        self.has_gpu != 0
    }

    pub(crate) fn net_choice(&self) -> Net {
        let named = [Net::Plugin, Net::Verbs, Net::Tcp];
        named.into_iter().find(|&it| self.net_choice == bit(it)).unwrap_or(Net::Auto)
    }

    pub(crate) fn seems_to_have(&self, net: Net) -> bool {
        self.nets_present & bit(net) != 0
    }
}

impl PeerInfos {
    pub(super) fn new(table: Table) -> Self {
        Self { decoded: vec![OnceLock::new(); table.len()], table }
    }

    pub(crate) fn summary(&self, rank: u32) -> PeerSummary {
        bytemuck::pod_read_unaligned(&self.table.entry(rank as usize)[..size_of::<PeerSummary>()])
    }

    /// The summaries, in rank order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = PeerSummary> {
        (0..self.decoded.len() as u32).map(|rank| self.summary(rank))
    }

    /// Unlike [`Self::get`], it keeps nothing.
    pub(crate) fn decode(&self, rank: u32) -> PeerInfo {
        let bytes = &self.table.entry(rank as usize)[size_of::<PeerSummary>()..];
        postcard::from_bytes(bytes).expect("the handshake admits only this version of rcx")
    }

    pub(super) fn get(&self, rank: u32) -> &PeerInfo {
        self.decoded[rank as usize].get_or_init(|| Box::new(self.decode(rank)))
    }
}
