//! The two-level allgather and reduce-scatter.
//!
//! Each block crosses once between its rank and every other host. There one rank, the block's
//! *carrier*, passes it on to its neighbours, or has reduced it for them.

use super::neighbours;
use crate::Collective::ReduceScatter;
use crate::NodeMap;
use crate::cost::Traffic;
use crate::generate::pairwise::Owners;
use crate::generate::program::{Program, input, output, scratch};
use crate::generate::{CostSummary, Task};

pub fn summary(task: &Task) -> CostSummary {
    let nodes = task.nodes;
    let (ranks, hosts) = (nodes.ranks(), nodes.host_count());
    let (smallest, largest) = (nodes.smallest_host(), nodes.largest_host());
    let carried = (hosts - 1).max((ranks - smallest).div_ceil(smallest));
    let rounds = ranks.div_ceil(largest);
    let local = rounds * (largest - 1);
    CostSummary {
        scratch_chunks: u32::from(task.collective == ReduceScatter),
        most_incoming: largest - 1 + carried,
        most_messages: if largest == 1 { 1 } else { ranks.div_ceil(smallest.max(2)) },
        rails: smallest,
        overlaps: true,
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

pub fn all_gather(nodes: &NodeMap, program: &mut Program) {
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

pub fn reduce_scatter(nodes: &NodeMap, program: &mut Program) {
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
        program.combine(
            (carrier, nodes.hosts()[nodes.host_of(carrier)].len() as u32),
            own,
            output(0),
            1,
        );
        own = output(0);
    }
}
