//! The table of a communicator's ranks, which init builds from their peer info. The control plane
//! uses it to connect to a peer's service thread, and to name peers in errors.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Mutex;

use rcx_algorithms::NodeMap;

use super::peer_infos::{PeerInfo, PeerInfos};
use crate::base::log;
use crate::base::os::lock;
use crate::base::wait::SpinPolicy;
use crate::bootstrap::{ControlSocket, DialError, Key, Route, Secret, Table, dial};
use crate::topology::NumaMap;
use crate::{Error, ErrorKind, Signature};

pub(crate) struct PeerTable {
    /// This rank.
    pub(crate) rank: u32,
    pub(crate) infos: PeerInfos,
    pub(crate) nodes: NodeMap,
    pub(super) ranks_per_core: u32,
    pub(crate) cores_per_rank: u32,
    secret: Secret,
    /// The address at which a handshake has succeeded, by the peer's network namespace.
    proven: Mutex<HashMap<u64, IpAddr>>,
}

impl PeerTable {
    pub(crate) fn new(rank: u32, table: Table, secret: Secret) -> Self {
        let infos = PeerInfos::new(table);
        let mut first_ranks = HashMap::new();
        let hosts =
            (0..).zip(infos.iter()).map(|(rank, it)| *first_ranks.entry(it.host).or_insert(rank));
        let nodes = NodeMap::new(hosts.collect());
        let shares = core_shares(rank, &infos);
        let ranks_per_core =
            shares.iter().fold(1, |most, (ranks, cores)| ranks.div_ceil(*cores).max(most));
        let cores_per_rank =
            shares.iter().fold(u32::MAX, |least, (ranks, cores)| (cores / ranks).min(least));
        Self {
            rank,
            infos,
            nodes,
            ranks_per_core,
            cores_per_rank,
            secret,
            proven: Mutex::default(),
        }
    }

    /// Returns how to wait. Spinning pays only while the ranks of this host have a core each.
    pub(crate) fn spin_policy(&self) -> SpinPolicy {
        if self.ranks_per_core > 1 { SpinPolicy::Yield } else { SpinPolicy::Spin }
    }

    pub(crate) fn size(&self) -> u32 {
        self.nodes.ranks()
    }

    pub(crate) fn info(&self, rank: u32) -> &PeerInfo {
        self.infos.get(rank)
    }

    pub(crate) fn shares_memory_with(&self, peer: u32) -> bool {
        self.nodes.host_of(peer) == self.nodes.host_of(self.rank)
    }

    /// Returns the NUMA node for the shared memory of a rank on this host, if there is a choice.
    pub(crate) fn home_node(&self, rank: u32) -> Option<u32> {
        NumaMap::of_this_host().home_node(&self.info(rank).cores)
    }

    /// Returns a name such as "rank 3 on host2", with the rank in the job where that differs.
    pub(crate) fn name(&self, rank: u32) -> String {
        let info = self.info(rank);
        match info.job_rank.filter(|&it| it != rank) {
            Some(job_rank) => {
                format!("rank {rank} (rank {job_rank} of the job) on {}", info.host_name)
            }
            None => format!("rank {rank} on {}", info.host_name),
        }
    }

    /// Returns the error for a peer that can no longer do its part in `call`.
    pub(crate) fn lost(&self, peer: u32, call: Option<&Signature>, how: &str) -> Error {
        let message = format!(
            "lost {} in {}: {how}; that rank's own output or exit status says why",
            self.name(peer),
            describe(call)
        );
        Error::new(ErrorKind::LostPeer, message).caused_by(peer).seen_by(self.rank)
    }

    /// Rewords a peer's report that it has lost this very rank, which is evidently still there. If
    /// this rank has not begun to leave either, the network between them has failed.
    pub(super) fn error_for_self(&self, error: Error, is_leaving: bool) -> Error {
        let is_about_us = error.culprit() == Some(self.rank);
        let Some(witness) = error.witness().filter(|_| is_about_us) else { return error };
        let lost = format!("{} has lost its connection to this rank", self.name(witness));
        if is_leaving || self.shares_memory_with(witness) {
            return Error::new(ErrorKind::LostPeer, lost).caused_by(self.rank);
        }
        let [theirs, ours] = [witness, self.rank].map(|rank| &self.info(rank).host_name);
        let message = format!(
            "{lost}, though both are running; check the network between {theirs} and {ours}"
        );
        Error::new(ErrorKind::LostPeer, message).caused_by(witness).seen_by(self.rank)
    }

    /// Converts this rank's error for the broadcast. Peers see a local problem as a lost rank.
    pub(super) fn error_for_peers(&self, error: &Error) -> Error {
        if matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::LostPeer | ErrorKind::Stalled) {
            return error.clone();
        }
        self.failed(self.rank, error)
    }

    /// Returns what the other ranks get when `rank` has a problem of its own.
    pub(super) fn failed(&self, rank: u32, error: &Error) -> Error {
        let message = format!("{} failed: {error}", self.name(rank));
        Error::new(ErrorKind::LostPeer, message).caused_by(rank)
    }

    /// Like [`Self::dial`], with an error for the user.
    pub(super) async fn reach(
        &self,
        peer: u32,
        call: Option<&Signature>,
    ) -> crate::Result<ControlSocket> {
        self.dial(peer).await.map_err(|cause| match cause.local_cause() {
            Some(cause) => Error::system("connect to another rank", cause),
            None if cause.refused => self.lost(peer, call, &format!("it has gone ({cause})")),
            None => {
                let message = format!(
                    "cannot reach {} ({cause}); open those ports, or choose others with --iface \
                     and --ports (RCX_IFACE and RCX_PORTS)",
                    self.name(peer)
                );
                Error::new(ErrorKind::LostPeer, message).caused_by(peer).seen_by(self.rank)
            }
        })
    }

    /// Opens an authenticated connection to the peer's service thread, over a Unix socket if they
    /// share memory.
    pub(super) async fn dial(&self, peer: u32) -> Result<ControlSocket, DialError> {
        let PeerInfo { endpoint, key_name, .. } = self.info(peer);
        let route = if self.shares_memory_with(peer) {
            Route::Local
        } else if endpoint.netns_id == self.info(self.rank).endpoint.netns_id {
            Route::Loopback
        } else {
            lock(&self.proven)
                .get(&endpoint.netns_id)
                .map_or(Route::Unknown, |&it| Route::Proven(it))
        };
        let stream = dial(endpoint, &Key { name: *key_name, secret: self.secret }, route).await?;
        if let (Route::Unknown, Some(address)) = (route, stream.peer_address())
            && lock(&self.proven).insert(endpoint.netns_id, address).is_none()
        {
            let host = &self.info(peer).host_name;
            log::info(format_args!("{} reaches {host} at {address}", self.name(self.rank)));
        }
        Ok(stream)
    }
}

pub(super) fn describe(call: Option<&Signature>) -> String {
    call.filter(|it| it.number() > 0).map_or("init".into(), Signature::to_string)
}

/// Returns two pairs of (ranks, cores): for all ranks in this network namespace, and for those with
/// this rank's affinity mask.
fn core_shares(rank: u32, infos: &PeerInfos) -> [(u32, u32); 2] {
    let own = infos.summary(rank);
    // For each mask: a rank that has it, and how many do.
    let mut masks: BTreeMap<u64, (u32, u32)> = BTreeMap::new();
    for (rank, it) in (0..).zip(infos.iter()).filter(|(_, it)| it.netns_id == own.netns_id) {
        masks.entry(it.cores).or_insert((rank, 0)).1 += 1;
    }
    let (mut all_cores, mut neighbours) = (Vec::new(), 0);
    for &(rank, count) in masks.values() {
        let cores = infos.decode(rank).cores;
        neighbours += count;
        all_cores.resize(all_cores.len().max(cores.len()), 0);
        all_cores.iter_mut().zip(&cores).for_each(|(all, word)| *all |= word);
    }
    let count = |cores: &[u64]| cores.iter().map(|word| word.count_ones()).sum::<u32>().max(1);
    [(neighbours, count(&all_cores)), (masks[&own.cores].1, count(&infos.get(rank).cores))]
}
