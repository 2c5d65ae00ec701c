//! Two-level schedules: work inside each host, so that as little as possible crosses between hosts.
//!
//! The ranks with one local rank on all hosts form a *rail*. Data crosses the network within rails,
//! so all of a host's ranks share that work, and each talks to one rank of another host.

mod all_reduce;
mod all_to_all;
mod broadcast;
mod carriers;

use super::Recipe;
use super::program::Team;
use crate::Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
use crate::NodeMap;

/// More rails than this would add connections, and no bandwidth.
const MOST_RAILS: u32 = 16;

pub const HALVING: Recipe = Recipe {
    name: "hierarchical",
    serves: |collective, nodes| {
        matches!(collective, AllReduce | AllGather | ReduceScatter | AllToAll | Broadcast)
            && nodes.host_count() > 1
    },
    summary: |task| match task.collective {
        AllReduce => all_reduce::halving_summary(task.nodes),
        AllToAll => all_to_all::summary(task.nodes),
        Broadcast => broadcast::summary(task.nodes),
        _ => carriers::summary(task),
    },
    write: |task, program| match task.collective {
        AllReduce => all_reduce::by_halving(task.nodes, program),
        AllToAll => all_to_all::write(task.nodes, program),
        Broadcast => broadcast::write(task, program),
        AllGather => carriers::all_gather(task.nodes, program),
        _ => carriers::reduce_scatter(task.nodes, program),
    },
};

pub const RING: Recipe = Recipe {
    name: "hierarchical-ring",
    serves: |collective, nodes| collective == AllReduce && nodes.host_count() > 1,
    summary: |task| all_reduce::ring_summary(task.nodes),
    write: |task, program| all_reduce::by_ring(task.nodes, program),
};

fn rails(nodes: &NodeMap) -> u32 {
    nodes.smallest_host().min(MOST_RAILS)
}

fn neighbours(nodes: &NodeMap, rank: u32) -> Team<'_> {
    Team::new(&nodes.hosts()[nodes.host_of(rank)], rank)
}
