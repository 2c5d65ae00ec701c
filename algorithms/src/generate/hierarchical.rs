//! Work inside each host first, so that as little as possible crosses between hosts.
//!
//! An allreduce gives each of a host's first ranks a part of the buffer. The ranks that hold the
//! same part form a *rail*, which reduces it across the H hosts: by halving and doubling, or round
//! a ring, which has more hops but suits any H. Each host's link carries 2(H-1)/H of the buffer.
//!
//! In an allgather or a reduce-scatter each block crosses once between its rank and every other
//! host, where one rank, its *carrier*, deals with it for all.

use super::halving_doubling::{self, corners};
use super::pairwise::Owners;
use super::program::{Program, Team, input, output, scratch};
use super::{CostSummary, Recipe, Task, ring, rounds_to_reach};
use crate::Collective::{AllGather, AllReduce, ReduceScatter};
use crate::NodeMap;
use crate::cost::Traffic;

/// More rails than this would add links, and no bandwidth.
const MOST_RAILS: u32 = 16;

pub const HALVING: Recipe = Recipe {
    name: "hierarchical",
    serves: |collective, nodes| {
        matches!(collective, AllReduce | AllGather | ReduceScatter) && nodes.host_count() > 1
    },
    summary: |task| match task.collective {
        AllReduce => halving_summary(task.nodes),
        _ => carrier_summary(task),
    },
    write: |task, program| match task.collective {
        AllReduce => all_reduce_by_halving(task.nodes, program),
        AllGather => all_gather(task.nodes, program),
        _ => reduce_scatter(task.nodes, program),
    },
};

pub const RING: Recipe = Recipe {
    name: "hierarchical-ring",
    serves: |collective, nodes| collective == AllReduce && nodes.host_count() > 1,
    summary: |task| ring_summary(task.nodes),
    write: |task, program| all_reduce_by_ring(task.nodes, program),
};

fn rails(nodes: &NodeMap) -> u32 {
    nodes.smallest_host().min(MOST_RAILS)
}

fn neighbours(nodes: &NodeMap, rank: u32) -> Team<'_> {
    Team::new(&nodes.hosts()[nodes.host_of(rank)], rank)
}

fn rail(nodes: &NodeMap, index: u32) -> Vec<u32> {
    nodes.hosts().iter().map(|host| host[index as usize]).collect()
}

/// The traffic inside a host, where a part moves in `pieces` messages.
fn traffic_of_parts(nodes: &NodeMap, pieces: u32) -> Traffic {
    let peers = nodes.largest_host() - 1;
    let blocks = f64::from(2 * peers) / f64::from(rails(nodes));
    Traffic::new(2 * pieces * peers.min(1), 2 * pieces * peers, blocks)
}

fn halving_summary(nodes: &NodeMap) -> CostSummary {
    let hosts = nodes.host_count();
    CostSummary {
        chunks_per_block: rails(nodes) * corners(hosts),
        widest_message: corners(hosts),
        most_incoming: nodes.largest_host() - 1 + rounds_to_reach(hosts),
        local: traffic_of_parts(nodes, 1),
        remote: halving_doubling::all_reduce_traffic(hosts),
        ..CostSummary::PLAIN
    }
}

fn all_reduce_by_halving(nodes: &NodeMap, program: &mut Program) {
    let chunks = corners(nodes.host_count());
    let team = neighbours(nodes, program.rank);
    let owners = Owners { team, count: rails(nodes), chunks };
    let part = output(team.me * chunks);
    let value = owners.reduce(program, |owner| input(owner * chunks), part);
    if let Some(value) = value {
        let rail = rail(nodes, team.me);
        halving_doubling::all_reduce(program, Team::new(&rail, program.rank), value, part);
    }
    owners.share(program, value.and(Some(part)), |owner| output(owner * chunks));
}

fn ring_summary(nodes: &NodeMap) -> CostSummary {
    let hosts = nodes.host_count();
    let hops = 2 * (hosts - 1);
    CostSummary {
        chunks_per_block: rails(nodes) * hosts,
        depth: 2,
        most_incoming: nodes.largest_host(),
        local: traffic_of_parts(nodes, hosts),
        remote: Traffic::new(hops, hops, f64::from(hops) / f64::from(hosts)),
        ..CostSummary::PLAIN
    }
}

/// Moves one chunk to a message throughout, so that slices stay large however many hosts there are.
fn all_reduce_by_ring(nodes: &NodeMap, program: &mut Program) {
    let hosts = nodes.host_count();
    let team = neighbours(nodes, program.rank);
    let owners = Owners { team, count: rails(nodes), chunks: 1 };
    let part = output(team.me * hosts);
    let mut first_value = None;
    for piece in 0..hosts {
        let value = owners.reduce(program, |owner| input(owner * hosts + piece), part.plus(piece));
        first_value = first_value.or(value);
    }
    if let Some(value) = first_value {
        let rail = rail(nodes, team.me);
        ring::all_reduce(program, Team::new(&rail, program.rank), value, part);
    }
    for piece in 0..hosts {
        let own = first_value.and(Some(part.plus(piece)));
        owners.share(program, own, |owner| output(owner * hosts + piece));
    }
}

fn carrier_summary(task: &Task) -> CostSummary {
    let nodes = task.nodes;
    let (ranks, hosts) = (nodes.ranks(), nodes.host_count());
    let (smallest, largest) = (nodes.smallest_host(), nodes.largest_host());
    let carried = (hosts - 1).max((ranks - smallest).div_ceil(smallest));
    let rounds = ranks.div_ceil(largest);
    let local = rounds * (largest - 1);
    CostSummary {
        scratch_chunks: u32::from(task.collective == ReduceScatter),
        most_incoming: largest - 1 + carried,
        local: Traffic::new(rounds.min(local), local, f64::from(local)),
        remote: Traffic::new(1, carried, f64::from((ranks - smallest).max(largest * (hosts - 1)))),
        ..CostSummary::PLAIN
    }
}

/// All ranks, host by host from this rank's host on. The host's ranks carry their blocks in turn,
/// a round at a time, so in the first round each carries its own.
fn carrying_order(nodes: &NodeMap, rank: u32) -> Vec<u32> {
    nodes.hosts_from(nodes.hosts()[nodes.host_of(rank)][0]).concat()
}

/// The carriers of this rank's block on the other hosts, the one that reaches it soonest first.
fn carriers(nodes: &NodeMap, rank: u32) -> Vec<u32> {
    let (hosts, own) = (nodes.hosts(), nodes.host_of(rank));
    let mut position = neighbours(nodes, rank).me as usize;
    let earlier_hosts = hosts[..own].iter().rev().chain(hosts[own + 1..].iter().rev());
    earlier_hosts
        .map(|host| {
            position += host.len();
            host[position % host.len()]
        })
        .collect()
}

fn all_gather(nodes: &NodeMap, program: &mut Program) {
    let team = neighbours(nodes, program.rank);
    for carrier in carriers(nodes, program.rank) {
        program.send(input(0), carrier, 1);
    }
    for round in carrying_order(nodes, program.rank).chunks(team.size() as usize) {
        let carried = round.get(team.me as usize).map(|&origin| {
            if origin == program.rank {
                return input(0);
            }
            program.receive(origin, output(origin), 1);
            output(origin)
        });
        let owners = Owners { team, count: round.len() as u32, chunks: 1 };
        owners.share(program, carried, |owner| output(round[owner as usize]));
    }
}

fn reduce_scatter(nodes: &NodeMap, program: &mut Program) {
    let (team, rank) = (neighbours(nodes, program.rank), program.rank);
    let mut own = input(rank);
    for round in carrying_order(nodes, rank).chunks(team.size() as usize) {
        let owners = Owners { team, count: round.len() as u32, chunks: 1 };
        let work = if round.contains(&rank) { output(0) } else { scratch(0) };
        match owners.reduce(program, |owner| input(round[owner as usize]), work) {
            Some(value) if work == output(0) => own = value,
            Some(value) => program.send(value, round[team.me as usize], 1),
            None => {}
        }
    }
    for carrier in carriers(nodes, rank) {
        program.combine(carrier, own, output(0), 1);
        own = output(0);
    }
}
