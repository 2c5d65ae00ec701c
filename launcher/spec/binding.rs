//! Chooses the cores for each rank of one host, for `placement`.

use std::collections::BTreeMap;

use rcx_runtime::topology::{Core, HostTopology};

use super::Bind;

/// The CPUs for each local rank, given its GPU. An empty list leaves the rank unbound.
pub fn bind(mode: Bind, host: &HostTopology, gpus: &[Option<usize>]) -> Vec<Vec<u32>> {
    let mut bound = vec![Vec::new(); gpus.len()];
    if mode == Bind::None || host.cores.is_empty() {
        return bound;
    }
    let nodes = host.numa_nodes();
    let near = |gpu: &Option<usize>| host.gpus[(*gpu)?].numa_node.filter(|it| nodes.contains(it));
    // Ranks whose GPUs are on one NUMA node share its cores. If any rank has no such node, all
    // ranks share all cores.
    let mut homes: Vec<Option<u32>> = gpus.iter().map(near).collect();
    if mode == Bind::Numa {
        for (rank, home) in homes.iter_mut().enumerate() {
            home.get_or_insert(nodes[rank * nodes.len() / gpus.len()]);
        }
    } else if homes.contains(&None) {
        homes.fill(None);
    }
    let mut neighbours: BTreeMap<Option<u32>, Vec<usize>> = BTreeMap::new();
    for (rank, home) in homes.into_iter().enumerate() {
        neighbours.entry(home).or_default().push(rank);
    }
    for (home, ranks) in neighbours {
        let at_home = |core: &&Core| home.is_none_or(|node| core.numa_node == node);
        let cores: Vec<&Core> = host.cores.iter().filter(at_home).collect();
        let start = |index: usize| index * cores.len() / ranks.len();
        for (index, &rank) in ranks.iter().enumerate() {
            let share = match mode {
                Bind::Core => &cores[index % cores.len()..][..1],
                Bind::Auto if ranks.len() <= cores.len() => &cores[start(index)..start(index + 1)],
                // With fewer cores than ranks, the kernel balances better than a fixed split.
                _ => &cores[..],
            };
            bound[rank] = share.iter().flat_map(|core| &core.cpus).copied().collect();
            bound[rank].sort_unstable();
        }
    }
    bound
}
