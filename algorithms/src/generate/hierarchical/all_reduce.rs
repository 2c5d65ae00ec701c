//! The two-level allreduce. Each of a host's first ranks reduces a part of the buffer for its host.
//!
//! A rail then reduces its part across the H hosts: by halving and doubling, or round a ring, which
//! has more hops but suits any H. Each host's link carries 2(H-1)/H of the buffer.

use super::{neighbours, rails};
use crate::NodeMap;
use crate::cost::Traffic;
use crate::generate::halving_doubling::{self, corners};
use crate::generate::pairwise::Owners;
use crate::generate::program::{Program, Team, input, output};
use crate::generate::{CostSummary, doubling, host_sizes, ring, rounds_to_reach};

fn rail(nodes: &NodeMap, index: u32) -> Vec<u32> {
    nodes.hosts().iter().map(|host| host[index as usize]).collect()
}

/// Two hosts swap their whole parts, which takes the same bytes as halving and one hop fewer.
fn chunks_per_part(hosts: u32) -> u32 {
    if hosts == 2 { 1 } else { corners(hosts) }
}

/// The traffic inside a host, where a part moves in `pieces` messages.
fn traffic_of_parts(nodes: &NodeMap, pieces: u32) -> Traffic {
    let peers = nodes.largest_host() - 1;
    let blocks = f64::from(2 * peers) / f64::from(rails(nodes));
    Traffic::new(2 * pieces * peers.min(1), 2 * pieces * peers, blocks)
}

pub fn halving_summary(nodes: &NodeMap) -> CostSummary {
    let hosts = nodes.host_count();
    CostSummary {
        chunks_per_block: rails(nodes) * chunks_per_part(hosts),
        widest_message: chunks_per_part(hosts),
        most_messages: 2,
        rails: rails(nodes),
        most_incoming: nodes.largest_host() - 1 + rounds_to_reach(hosts),
        local: traffic_of_parts(nodes, 1),
        remote: match hosts {
            2 => Traffic::whole_blocks(1),
            _ => halving_doubling::all_reduce_traffic(hosts),
        },
        ..CostSummary::PLAIN
    }
}

pub fn by_halving(nodes: &NodeMap, program: &mut Program) {
    let chunks = chunks_per_part(nodes.host_count());
    let team = neighbours(nodes, program.rank);
    let owners = Owners { team, count: rails(nodes), chunks };
    let part = output(team.me * chunks);
    let value = owners.reduce(program, |owner| input(owner * chunks), part);
    if let Some(value) = value {
        let rail = rail(nodes, team.me);
        let across =
            if rail.len() == 2 { doubling::all_reduce } else { halving_doubling::all_reduce };
        let terms = host_sizes(nodes.hosts());
        across(program, Team::new(&rail, program.rank).with_terms(&terms), value, part);
    }
    owners.share(program, value.and(Some(part)), |owner| output(owner * chunks));
}

pub fn ring_summary(nodes: &NodeMap) -> CostSummary {
    let hosts = nodes.host_count();
    let hops = 2 * (hosts - 1);
    CostSummary {
        chunks_per_block: rails(nodes) * hosts,
        depth: 2,
        most_channels: 2,
        most_messages: 2 * hosts,
        rails: rails(nodes),
        overlaps: true,
        most_incoming: 2 * nodes.largest_host() - 1,
        local: traffic_of_parts(nodes, hosts),
        remote: Traffic::new(hops, hops, f64::from(hops) / f64::from(hosts)),
        ..CostSummary::PLAIN
    }
}

/// Moves one chunk to a message throughout, so that slices stay large however many hosts there are.
pub fn by_ring(nodes: &NodeMap, program: &mut Program) {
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
        let terms = host_sizes(nodes.hosts());
        ring::all_reduce(program, Team::new(&rail, program.rank).with_terms(&terms), value, part);
    }
    // On a channel of its own, this stage can lag behind the first by several passes.
    program.channel = 1;
    for piece in 0..hosts {
        let own = first_value.and(Some(part.plus(piece)));
        owners.share(program, own, |owner| output(owner * hosts + piece));
    }
}
