//! Recursive halving, then doubling: a ring's bytes in 2 log2(n) hops.
//!
//! Halving is a reduce-scatter, in which partners swap half of what they still hold. Doubling is
//! the allgather that mirrors it. Ranks beyond a power of two let a neighbour act for them, which
//! costs one more hop each way, with the whole buffer.

use super::program::{Program, Team, input, output, scratch};
use super::{CostSummary, Recipe, Task, rounds_to_reach};
use crate::Collective::{AllGather, AllReduce, ReduceScatter};
use crate::Place;
use crate::cost::Traffic;

pub const RECIPE: Recipe = Recipe {
    name: "halving-doubling",
    serves: |collective, _| matches!(collective, AllReduce | AllGather | ReduceScatter),
    summary,
    write,
};

fn summary(task: &Task) -> CostSummary {
    let (ranks, hosts) = (task.nodes.ranks(), task.nodes.host_count());
    let is_allreduce = task.collective == AllReduce;
    let chunks = if is_allreduce { corners(ranks) } else { ranks };
    let mut local = all_reduce_traffic(ranks);
    if !is_allreduce {
        local = Traffic::new(
            ranks.ilog2() + if ranks.is_power_of_two() { 0 } else { 2 },
            rounds_to_reach(ranks),
            local.blocks / 2.0 * f64::from(ranks),
        );
    }
    // The largest messages go farthest, and all ranks of a host send theirs over its one link.
    let sharing = f64::from(task.nodes.largest_host());
    let remote = Traffic { blocks: local.blocks * sharing, ..local };
    CostSummary {
        chunks_per_block: if is_allreduce { chunks } else { 1 },
        scratch_chunks: if task.collective == ReduceScatter { ranks } else { 0 },
        widest_message: if ranks.is_power_of_two() { chunks.div_ceil(2) } else { chunks },
        most_incoming: rounds_to_reach(ranks),
        most_messages: if is_allreduce { 2 } else { 1 },
        rails: task.nodes.largest_host(),
        local: if hosts == 1 { local } else { Traffic::NONE },
        remote: if hosts == 1 { Traffic::NONE } else { remote },
        ..CostSummary::PLAIN
    }
}

/// Returns the largest power of two that is at most `members`: the corners of the hypercube.
pub fn corners(members: u32) -> u32 {
    1 << members.ilog2()
}

pub fn all_reduce_traffic(members: u32) -> Traffic {
    let extra = if members.is_power_of_two() { 0 } else { 2 };
    let hops = 2 * members.ilog2() + extra;
    Traffic::new(hops, hops, 2.0 - 2.0 / f64::from(corners(members)) + f64::from(extra))
}

fn write(task: &Task, program: &mut Program) {
    // Blocks lie in rank order, and a message must be a run of them.
    let ranks: Vec<u32> = (0..task.nodes.ranks()).collect();
    let team = Team::new(&ranks, program.rank);
    match task.collective {
        AllReduce => all_reduce(program, team, input(0), output(0)),
        AllGather => all_gather(program, team),
        _ => reduce_scatter(program, team),
    }
}

/// Reduces as many chunks as the team has [`corners`].
pub fn all_reduce(program: &mut Program, team: Team, source: Place, target: Place) {
    let chunks = corners(team.size());
    Cube::all_reduce_with(program, team, source, target, chunks, |program, cube, value| {
        let value = cube.halve(program, value, target, |corner| corner);
        program.copy(value.plus(cube.corner), target.plus(cube.corner), 1);
        cube.double(program, target, |corner| corner);
    });
}

fn all_gather(program: &mut Program, team: Team) {
    let cube = Cube::new(team);
    if let Some(agent) = cube.agent() {
        program.send(input(0), agent, 1);
        return program.receive(agent, output(0), team.size());
    }
    program.copy(input(0), output(team.me), 1);
    if let Some(client) = cube.client() {
        program.receive(client, output(client), 1);
    }
    cube.double(program, output(0), |corner| cube.first_member(corner));
    if let Some(client) = cube.client() {
        program.send(output(0), client, team.size());
    }
}

fn reduce_scatter(program: &mut Program, team: Team) {
    let cube = Cube::new(team);
    if let Some(agent) = cube.agent() {
        program.send(input(0), agent, team.size());
        return program.receive(agent, output(0), 1);
    }
    let mut value = input(0);
    if let Some(client) = cube.client() {
        program.combine((client, 1), value, scratch(0), team.size());
        value = scratch(0);
    }
    value = cube.halve(program, value, scratch(0), |corner| cube.first_member(corner));
    if let Some(client) = cube.client() {
        program.send(value.plus(client), client, 1);
    }
    program.copy(value.plus(team.me), output(0), 1);
}

/// A team as a hypercube. Its first corners hold two members: an *agent*, then its *client*.
pub struct Cube<'a> {
    team: Team<'a>,
    shared_corners: u32,
    corner: u32,
}

impl<'a> Cube<'a> {
    fn new(team: Team<'a>) -> Self {
        let shared_corners = team.size() - corners(team.size());
        Self { team, shared_corners, corner: team.me - shared_corners.min(team.me.div_ceil(2)) }
    }

    /// Extends an allreduce among the corners, from the place that it is given, to the whole team.
    pub fn all_reduce_with(
        program: &mut Program,
        team: Team<'a>,
        source: Place,
        target: Place,
        chunks: u32,
        among_corners: impl FnOnce(&mut Program, &Self, Place),
    ) {
        let cube = Self::new(team);
        if let Some(agent) = cube.agent() {
            program.send(source, agent, chunks);
            program.receive(agent, target, chunks);
        } else if let Some(client) = cube.client() {
            program.combine((client, team.terms_of([team.me + 1])), source, target, chunks);
            among_corners(program, &cube, target);
            program.send(target, client, chunks);
        } else {
            among_corners(program, &cube, source);
        }
    }

    pub fn distances(&self) -> impl DoubleEndedIterator<Item = u32> {
        (0..self.team.size().ilog2()).map(|bit| 1 << bit)
    }

    pub fn partner(&self, distance: u32) -> u32 {
        self.team.rank(self.first_member(self.corner ^ distance))
    }

    /// The terms that a partner holds, given which corners it has heard from.
    pub fn partner_terms(&self, distance: u32, has_reached: impl Fn(u32, u32) -> bool) -> u32 {
        let corners =
            (0..corners(self.team.size())).filter(|&it| has_reached(it, self.corner ^ distance));
        self.team.terms_of(corners.flat_map(|it| self.first_member(it)..self.first_member(it + 1)))
    }

    fn first_member(&self, corner: u32) -> u32 {
        corner + corner.min(self.shared_corners)
    }

    fn agent(&self) -> Option<u32> {
        let first = self.first_member(self.corner);
        (first != self.team.me).then(|| self.team.rank(first))
    }

    fn client(&self) -> Option<u32> {
        (self.corner < self.shared_corners).then(|| self.team.rank(self.team.me + 1))
    }

    /// The first chunk and the length of this side of a split, and then of the partner's side.
    fn sides(&self, distance: u32, first_chunk: &impl Fn(u32) -> u32) -> [(u32, u32); 2] {
        let own = self.corner & !(distance - 1);
        [own, own ^ distance].map(|corner| {
            (first_chunk(corner), first_chunk(corner + distance) - first_chunk(corner))
        })
    }

    /// Reduces this corner's chunks in `work`. Returns the start of the buffer that has them.
    fn halve(
        &self,
        program: &mut Program,
        mut value: Place,
        work: Place,
        first_chunk: impl Fn(u32) -> u32,
    ) -> Place {
        for distance in self.distances().rev() {
            let [(kept, keeping), (given, giving)] = self.sides(distance, &first_chunk);
            program.send(value.plus(given), self.partner(distance), giving);
            let terms = self.partner_terms(distance, |corner, partner| {
                (corner ^ partner).is_multiple_of(2 * distance)
            });
            program.combine(
                (self.partner(distance), terms),
                value.plus(kept),
                work.plus(kept),
                keeping,
            );
            value = work;
        }
        value
    }

    fn double(&self, program: &mut Program, buffer: Place, first_chunk: impl Fn(u32) -> u32) {
        for distance in self.distances() {
            let [(held, holding), (missing, lacking)] = self.sides(distance, &first_chunk);
            program.send(buffer.plus(held), self.partner(distance), holding);
            program.receive(self.partner(distance), buffer.plus(missing), lacking);
        }
    }
}
