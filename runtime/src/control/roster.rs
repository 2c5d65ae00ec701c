//! Who is in a communicator, and how to reach each of them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;

use rcx_algorithms::Layout;
use serde::{Deserialize, Serialize};

use crate::base::log;
use crate::base::os::lock;
use crate::base::wait::Patience;
use crate::bootstrap::{DialError, Endpoint, Key, Route, Secret, Stream, dial};
use crate::topology::Site;

/// What a rank tells the others at init.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) endpoint: Endpoint,
    pub(crate) key_name: u64,
    pub(crate) bell: u64,
    /// Equal for ranks that share memory.
    pub(crate) host: u64,
    pub(crate) host_name: String,
    pub(crate) job_rank: Option<u32>,
    /// The cores that it may run on, a bit each.
    pub(crate) cores: Vec<u64>,
    pub(crate) site: Site,
    pub(crate) has_gpu: bool,
    /// Fingerprints of what selection depends on.
    pub(crate) directories: u64,
    pub(crate) preferences: u64,
}

impl Member {
    /// Equal for ranks of one process.
    pub(crate) fn process(&self) -> u64 {
        self.endpoint.socket
    }
}

pub(crate) struct Roster {
    /// This rank.
    pub(crate) rank: u32,
    pub(crate) members: Vec<Member>,
    pub(crate) layout: Layout,
    pub(super) ranks_per_core: u32,
    secret: Secret,
    /// By machine.
    proven: Mutex<HashMap<u64, IpAddr>>,
}

impl Roster {
    pub(crate) fn new(rank: u32, members: Vec<Member>, secret: Secret) -> Self {
        let mut first_ranks = HashMap::new();
        let hosts =
            (0..).zip(&members).map(|(rank, it)| *first_ranks.entry(it.host).or_insert(rank));
        let layout = Layout::new(hosts.collect());
        let ranks_per_core = ranks_per_core(&members[rank as usize], &members);
        Self { rank, members, layout, ranks_per_core, secret, proven: Mutex::default() }
    }

    /// Spinning only pays while the ranks of this machine have a core each.
    pub(crate) fn patience(&self) -> Patience {
        if self.ranks_per_core > 1 { Patience::Yield } else { Patience::Spin }
    }

    pub(crate) fn size(&self) -> u32 {
        self.members.len() as u32
    }

    pub(crate) fn member(&self, rank: u32) -> &Member {
        &self.members[rank as usize]
    }

    pub(crate) fn shares_memory_with(&self, peer: u32) -> bool {
        self.member(peer).host == self.member(self.rank).host
    }

    /// "rank 3 on host2", with the rank in the job where that differs.
    pub(crate) fn name(&self, rank: u32) -> String {
        let member = self.member(rank);
        match member.job_rank.filter(|&it| it != rank) {
            Some(job_rank) => {
                format!("rank {rank} (rank {job_rank} of the job) on {}", member.host_name)
            }
            None => format!("rank {rank} on {}", member.host_name),
        }
    }

    /// A proven connection to the peer's service thread: a Unix socket if they share memory.
    pub(super) async fn dial(&self, peer: u32) -> Result<Stream, DialError> {
        let Member { endpoint, key_name, .. } = self.member(peer);
        let route = if self.shares_memory_with(peer) {
            Route::Local
        } else if endpoint.machine == self.member(self.rank).endpoint.machine {
            Route::Loopback
        } else {
            lock(&self.proven)
                .get(&endpoint.machine)
                .map_or(Route::Unknown, |&it| Route::Proven(it))
        };
        let stream = dial(endpoint, &Key { name: *key_name, secret: self.secret }, route).await?;
        if let (Route::Unknown, Some(address)) = (route, stream.peer_address())
            && lock(&self.proven).insert(endpoint.machine, address).is_none()
        {
            let host = &self.member(peer).host_name;
            log::info(format_args!("{} reaches {host} at {address}", self.name(self.rank)));
        }
        Ok(stream)
    }
}

/// On this rank's machine or on its own cores, whichever are more crowded; rounded up.
fn ranks_per_core(own: &Member, members: &[Member]) -> u32 {
    let mut all_cores = Vec::new();
    let (mut neighbours, mut on_same_cores) = (0u32, 0u32);
    for member in members.iter().filter(|it| it.endpoint.machine == own.endpoint.machine) {
        neighbours += 1;
        on_same_cores += u32::from(member.cores == own.cores);
        all_cores.resize(all_cores.len().max(member.cores.len()), 0);
        all_cores.iter_mut().zip(&member.cores).for_each(|(all, word)| *all |= word);
    }
    let count = |cores: &[u64]| cores.iter().map(|word| word.count_ones()).sum::<u32>().max(1);
    neighbours.div_ceil(count(&all_cores)).max(on_same_cores.div_ceil(count(&own.cores)))
}
