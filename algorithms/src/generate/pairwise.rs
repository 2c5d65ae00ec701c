//! Pairwise exchange: every chunk goes straight to the rank that needs it, in one hop, or two for
//! an allreduce.
//!
//! A rank posts all its sends before its first receive, which also makes an alltoall right in
//! place. The price is a connection to each of the n-1 peers.

use super::program::{Program, Team, input, output};
use super::{CostSummary, Recipe, Task};
use crate::Collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
};
use crate::Place;
use crate::cost::Traffic;

pub const RECIPE: Recipe = Recipe { name: "pairwise", serves: |_, _| true, summary, write };

fn summary(task: &Task) -> CostSummary {
    let (ranks, largest) = (task.nodes.ranks(), task.nodes.largest_host());
    let (rounds, chunks) = if task.collective == AllReduce { (2, ranks) } else { (1, 1) };
    let traffic = |peers: u32, senders: u32| {
        let blocks = f64::from(rounds * peers) * f64::from(senders) / f64::from(chunks);
        Traffic::new(rounds * peers.min(1), rounds * peers, blocks)
    };
    let senders = if task.collective.has_root() { 1 } else { largest };
    CostSummary {
        chunks_per_block: chunks,
        most_incoming: if matches!(task.collective, Broadcast | Scatter) { 1 } else { ranks - 1 },
        most_messages: rounds,
        rails: senders,
        local: traffic(largest - 1, 1),
        remote: traffic(ranks - largest, senders),
        ..CostSummary::PLAIN
    }
}

fn write(task: &Task, program: &mut Program) {
    let members = task.nodes.hosts_from(task.root).concat();
    let team = Team::new(&members, program.rank);
    let (rank, root) = (program.rank, task.root);
    let everyone = Owners { team, count: team.size(), chunks: 1 };
    let root_only = Owners { count: 1, ..everyone };
    let input_of = |index: u32| input(team.rank(index));
    let output_of = |index: u32| output(team.rank(index));
    match task.collective {
        AllReduce => {
            let value = everyone.reduce(program, input_of, output(rank));
            everyone.share(program, value, output_of);
        }
        AllGather => everyone.share(program, Some(input(0)), output_of),
        Broadcast => root_only.share(program, (rank == root).then_some(input(0)), |_| output(0)),
        ReduceScatter => everyone.reduce_into(program, input_of, output(0)),
        Reduce => root_only.reduce_into(program, |_| input(0), output(0)),
        Gather if rank != root => program.send(input(0), root, 1),
        Scatter if rank != root => program.receive(root, output(0), 1),
        AllToAll | Gather | Scatter => {
            let (sends, receives) = (task.collective != Gather, task.collective != Scatter);
            for index in team.others_ahead().filter(|_| sends) {
                program.send(input_of(index), team.rank(index), 1);
            }
            let own = |has_all_blocks: bool| if has_all_blocks { rank } else { 0 };
            program.copy(input(own(sends)), output(own(receives)), 1);
            for index in team.others_behind().filter(|_| receives) {
                program.receive(team.rank(index), output_of(index), 1);
            }
        }
    }
}

/// The first `count` members of a team, each in charge of a part of `chunks` chunks.
#[derive(Clone, Copy)]
pub struct Owners<'a> {
    pub team: Team<'a>,
    pub count: u32,
    pub chunks: u32,
}

impl Owners<'_> {
    /// Reduces each part on its owner, in `work`. Returns where an owner has its part.
    pub fn reduce(
        self,
        program: &mut Program,
        part: impl Fn(u32) -> Place,
        work: Place,
    ) -> Option<Place> {
        for owner in self.team.others_ahead().filter(|&index| index < self.count) {
            program.send(part(owner), self.team.rank(owner), self.chunks);
        }
        let mut value = (self.team.me < self.count).then(|| part(self.team.me))?;
        for index in self.team.others_behind() {
            program.combine((self.team.rank(index), 1), value, work, self.chunks);
            value = work;
        }
        Some(value)
    }

    fn reduce_into(self, program: &mut Program, part: impl Fn(u32) -> Place, target: Place) {
        if let Some(value) = self.reduce(program, part, target) {
            program.copy(value, target, self.chunks);
        }
    }

    /// Gives every member all parts. An owner's is in `own`.
    pub fn share(self, program: &mut Program, own: Option<Place>, part: impl Fn(u32) -> Place) {
        if let Some(own) = own {
            for index in self.team.others_ahead() {
                program.send(own, self.team.rank(index), self.chunks);
            }
            program.copy(own, part(self.team.me), self.chunks);
        }
        for owner in self.team.others_behind().filter(|&index| index < self.count) {
            program.receive(self.team.rank(owner), part(owner), self.chunks);
        }
    }
}
