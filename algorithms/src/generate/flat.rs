//! An allreduce in one hop: each rank sends its whole buffer to all others, and sums what it gets.
//!
//! It is the one-shot path as a plan, for the GPUs of a host that lack peer access.

use super::program::{Program, Team, input, output, scratch};
use super::{CostSummary, Recipe, Task};
use crate::Collective;
use crate::cost::Traffic;

pub const RECIPE: Recipe = Recipe {
    name: "flat",
    // For two ranks this is `doubling`.
    serves: |collective, nodes| {
        collective == Collective::AllReduce
            && nodes.host_count() == 1
            && (3..=8).contains(&nodes.ranks())
    },
    summary,
    write,
};

fn summary(task: &Task) -> CostSummary {
    let peers = task.nodes.ranks() - 1;
    CostSummary {
        scratch_chunks: 1,
        most_incoming: peers,
        local: Traffic::new(1, peers, peers.into()),
        ..CostSummary::PLAIN
    }
}

fn write(task: &Task, program: &mut Program) {
    let team = Team::new(&task.nodes.hosts()[0], program.rank);
    team.others_ahead().for_each(|peer| program.send(input(0), team.rank(peer), 1));
    // All ranks sum in the same order, so that they get the same bits.
    let sum = scratch(0);
    for index in 0..team.size() {
        match (index == 0, index == team.me) {
            (true, true) => program.copy(input(0), sum, 1),
            (true, false) => program.receive(team.rank(index), sum, 1),
            (false, true) => program.reduce(input(0), sum, 1),
            (false, false) => program.combine(team.rank(index), sum, sum, 1),
        }
    }
    program.copy(sum, output(0), 1);
}
