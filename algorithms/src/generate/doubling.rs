//! Recursive doubling: the allreduce with the fewest hops.
//!
//! In each of log2(n) rounds, partners swap and reduce the whole buffer. Where there are several
//! hosts, only their first ranks do so, between a tree's way up and its way down.

use super::halving_doubling::Cube;
use super::program::{Program, Team, input, output};
use super::tree::Node;
use super::{CostSummary, Recipe, Task, rounds_to_reach};
use crate::cost::Traffic;
use crate::{Collective, Place};

pub const RECIPE: Recipe = Recipe {
    name: "doubling",
    serves: |collective, _| collective == Collective::AllReduce,
    summary,
    write,
};

fn summary(task: &Task) -> CostSummary {
    let hops = |members: u32| members.ilog2() + if members.is_power_of_two() { 0 } else { 2 };
    let (hosts, largest) = (task.nodes.host_count(), task.nodes.largest_host());
    let local_hops = if hosts == 1 { hops(largest) } else { 2 * rounds_to_reach(largest) };
    let mut local = Traffic::whole_blocks(local_hops);
    // Partners both reduce the whole buffer, where other schedules would each reduce half.
    local.blocks += f64::from(if hosts == 1 { largest } else { hosts }.ilog2()) / 2.0;
    CostSummary {
        most_incoming: rounds_to_reach(largest) + rounds_to_reach(hosts),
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
    let node = Node::binomial(neighbours);
    let value = node.reduce_up(program, output(0));
    if node.parent.is_none() {
        let leaders: Vec<u32> = hosts.iter().map(|host| host[0]).collect();
        all_reduce(program, Team::new(&leaders, program.rank), value, output(0));
    }
    node.broadcast_down(program, output(0));
}

/// Reduces one chunk.
pub fn all_reduce(program: &mut Program, team: Team, source: Place, target: Place) {
    Cube::all_reduce_with(program, team, source, target, 1, |program, cube, mut value| {
        for distance in cube.distances() {
            program.send(value, cube.partner(distance), 1);
            program.combine(cube.partner(distance), value, target, 1);
            value = target;
        }
        program.copy(value, target, 1);
    });
}
