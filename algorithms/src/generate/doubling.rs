//! Recursive doubling: the allreduce with the fewest hops.
//!
//! In each of log2(n) rounds, partners swap and reduce the whole buffer. Where there are several
//! hosts, only their first ranks do so, for their whole hosts.

use super::halving_doubling::Cube;
use super::pairwise::Owners;
use super::program::{Program, Team, input, output};
use super::tree::Node;
use super::{CostSummary, Recipe, Task, host_sizes, rounds_to_reach};
use crate::cost::Traffic;
use crate::{Collective, Place};

/// On hosts of up to this many ranks, each talks straight to the first. Larger ones use a tree.
const LARGEST_FLAT_HOST: u32 = 8;

pub const RECIPE: Recipe = Recipe {
    name: "doubling",
    serves: |collective, _| collective == Collective::AllReduce,
    summary,
    write,
};

fn summary(task: &Task) -> CostSummary {
    let hops = |members: u32| members.ilog2() + if members.is_power_of_two() { 0 } else { 2 };
    let (hosts, largest) = (task.nodes.host_count(), task.nodes.largest_host());
    let peers = largest - 1;
    let (mut local, neighbours) = match hosts {
        1 => (Traffic::whole_blocks(hops(largest)), rounds_to_reach(largest)),
        _ if largest <= LARGEST_FLAT_HOST => {
            (Traffic::new(2 * peers.min(1), 2 * peers, f64::from(2 * peers)), peers)
        }
        _ => (Traffic::whole_blocks(2 * rounds_to_reach(largest)), rounds_to_reach(largest)),
    };
    // Partners both reduce the whole buffer, where other schedules would each reduce half.
    local.blocks += f64::from(if hosts == 1 { largest } else { hosts }.ilog2()) / 2.0;
    CostSummary {
        most_incoming: neighbours + rounds_to_reach(hosts),
        local,
        remote: Traffic::whole_blocks(hops(hosts)),
        ..CostSummary::PLAIN
    }
}

fn write(task: &Task, program: &mut Program) {
    let hosts = task.nodes.hosts();
    let neighbours = Team::new(&hosts[task.nodes.host_of(program.rank)], program.rank);
    if hosts.len() == 1 {
        return all_reduce(program, neighbours, input(0), output(0));
    }
    let across_hosts = |program: &mut Program, value| {
        let leaders: Vec<u32> = hosts.iter().map(|host| host[0]).collect();
        let terms = host_sizes(hosts);
        all_reduce(program, Team::new(&leaders, program.rank).with_terms(&terms), value, output(0));
    };
    if task.nodes.largest_host() <= LARGEST_FLAT_HOST {
        let leader = Owners { team: neighbours, count: 1, chunks: 1 };
        let value = leader.reduce(program, |_| input(0), output(0));
        value.inspect(|&value| across_hosts(program, value));
        return leader.share(program, value.and(Some(output(0))), |_| output(0));
    }
    let node = Node::binomial(neighbours);
    let value = node.reduce_up(program, output(0));
    if node.parent.is_none() {
        across_hosts(program, value);
    }
    node.broadcast_down(program, output(0));
}

/// Reduces one chunk.
pub fn all_reduce(program: &mut Program, team: Team, source: Place, target: Place) {
    Cube::all_reduce_with(program, team, source, target, 1, |program, cube, mut value| {
        for distance in cube.distances() {
            program.send(value, cube.partner(distance), 1);
            let terms = cube.partner_terms(distance, |corner, partner| corner ^ partner < distance);
            program.combine((cube.partner(distance), terms), value, target, 1);
            value = target;
        }
        program.copy(value, target, 1);
    });
}
