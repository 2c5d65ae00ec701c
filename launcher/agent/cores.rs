//! Under `--bind core`, moves ranks off the cores that other jobs on this host have taken.
//!
//! A claim is a socket with the core's number in its abstract name, so it ends with its agent.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rcx_runtime::topology::{Core, HostTopology};

use crate::protocol::RankStart;

/// With more ranks than this on every core, it no longer matters where the next one goes.
const MOST_CLAIMS: u32 = 8;

/// Gives each rank the least claimed core, looking first at its own and then at those after it. A
/// rank with a GPU stays on its NUMA node.
pub fn claim(ranks: &mut [RankStart], host: &HostTopology) -> Vec<UnixDatagram> {
    let mut claims = Vec::new();
    for rank in ranks {
        let Some(planned) = host.cores.iter().position(|core| core.cpus == rank.cpus) else {
            continue;
        };
        let node = host.cores[planned].numa_node;
        let (before, after) = host.cores.split_at(planned);
        let cores =
            after.iter().chain(before).filter(|it| rank.gpu.is_none() || it.numa_node == node);
        let mut choices = (0..MOST_CLAIMS).flat_map(|nth| cores.clone().map(move |it| (it, nth)));
        if let Some((core, claim)) = choices.find_map(|(core, nth)| Some((core, take(core, nth)?)))
        {
            rank.cpus = core.cpus.clone();
            claims.push(claim);
        }
    }
    claims
}

fn take(core: &Core, nth: u32) -> Option<UnixDatagram> {
    let name = SocketAddr::from_abstract_name(format!("rcx-core-{}-{nth}", core.cpus[0])).ok()?;
    UnixDatagram::bind_addr(&name).ok()
}
