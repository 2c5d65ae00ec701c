//! Ring schedules. Chunks travel from neighbour to neighbour: the fewest bytes and connections, and
//! the most hops.
//!
//! With n ranks, an allreduce takes 2(n-1) hops and sends 2(n-1)/n of the buffer over each link.
//! Broadcast and reduce use the ring as a chain, which successive passes keep full.

use super::program::{Program, Team, input, output};
use super::{CostSummary, Recipe, Task};
use crate::Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
use crate::Place;
use crate::cost::Traffic;

pub const RECIPE: Recipe = Recipe {
    name: "ring",
    serves: |collective, _| {
        matches!(collective, AllReduce | AllGather | ReduceScatter | Broadcast | Reduce)
    },
    summary,
    write,
};

fn summary(task: &Task) -> CostSummary {
    let (ranks, hosts) = (task.nodes.ranks(), task.nodes.host_count());
    let rings = task.rings.len() as u32;
    let (laps, chunks) = if task.collective == AllReduce { (2, ranks) } else { (1, 1) };
    let is_chain = task.collective.has_root();
    let hops = laps * (ranks - 1);
    let messages = if is_chain { 1 } else { hops };
    let blocks = f64::from(messages) / f64::from(chunks);
    let crossings = if is_chain { hosts - 1 } else { hops.min(laps * hosts) };
    let remote = if hosts > 1 { Traffic::new(crossings, messages, blocks) } else { Traffic::NONE };
    CostSummary {
        chunks_per_block: chunks * rings,
        // A relay holds its incoming message while it waits for room, and so does its neighbour.
        depth: if is_chain { 1 } else { 2 },
        most_incoming: rings,
        most_channels: rings,
        most_messages: messages * rings,
        local: Traffic::new(hops - remote.hops, messages, blocks),
        remote,
        ..CostSummary::PLAIN
    }
}

fn write(task: &Task, program: &mut Program) {
    let rings = task.rings.len() as u32;
    for (share, ring) in (0..).zip(&task.rings) {
        program.channel = share as u16;
        let team = Team::new(ring, program.rank);
        let block_of = |index: u32| team.rank(index) * rings + share;
        let first = share * team.size();
        match task.collective {
            AllReduce => all_reduce(program, team, input(first), output(first)),
            _ if team.size() == 1 => program.copy(input(share), output(share), 1),
            AllGather => {
                program.send(input(share), team.rank(team.ahead(1)), 1);
                program.copy(input(share), output(block_of(team.me)), 1);
                circulate(program, team, |index| output(block_of(index)));
            }
            ReduceScatter => {
                let terms = accumulate(program, team, |index| input(block_of(index)));
                let previous = team.rank(team.behind(1));
                program.combine((previous, terms), input(block_of(team.me)), output(share), 1);
            }
            Broadcast => broadcast(program, team, share),
            _ => reduce(program, team, share),
        }
    }
}

/// Reduces one chunk per member.
pub fn all_reduce(program: &mut Program, team: Team, source: Place, target: Place) {
    if team.size() == 1 {
        return program.copy(source, target, 1);
    }
    let terms = accumulate(program, team, |index| source.plus(index));
    let (previous, next) = (team.rank(team.behind(1)), team.rank(team.ahead(1)));
    program.relay(previous, Some((source.plus(team.me), terms)), Some(target.plus(team.me)), next);
    circulate(program, team, |index| target.plus(index));
}

/// Adds to every other member's chunk on its way round. This rank's own then arrives next,
/// with the terms that this returns.
fn accumulate(program: &mut Program, team: Team, source: impl Fn(u32) -> Place) -> u32 {
    let (previous, next) = (team.rank(team.behind(1)), team.rank(team.ahead(1)));
    program.send(source(team.behind(1)), next, 1);
    let mut terms = team.terms_of([team.behind(1)]);
    for index in team.others_behind().skip(1) {
        program.relay(previous, Some((source(index), terms)), None, next);
        terms += team.terms_of([index]);
    }
    terms
}

/// Stores every other member's chunk, once each has sent its own.
fn circulate(program: &mut Program, team: Team, target: impl Fn(u32) -> Place) {
    let (previous, next) = (team.rank(team.behind(1)), team.rank(team.ahead(1)));
    for index in team.others_behind().take(team.size() as usize - 2) {
        program.relay(previous, None, Some(target(index)), next);
    }
    program.receive(previous, target(team.ahead(1)), 1);
}

fn broadcast(program: &mut Program, team: Team, chunk: u32) {
    let (previous, next) = (team.rank(team.behind(1)), team.rank(team.ahead(1)));
    if team.me == 0 {
        program.send(input(chunk), next, 1);
        program.copy(input(chunk), output(chunk), 1);
    } else if team.ahead(1) == 0 {
        program.receive(previous, output(chunk), 1);
    } else {
        program.relay(previous, None, Some(output(chunk)), next);
    }
}

/// Runs against the ring's direction, so that the root's host is entered last and only once.
fn reduce(program: &mut Program, team: Team, chunk: u32) {
    let (nearer, farther) = (team.rank(team.behind(1)), team.rank(team.ahead(1)));
    let terms = team.terms_of(team.me + 1..team.size());
    if team.me == 0 {
        program.combine((farther, terms), input(chunk), output(chunk), 1);
    } else if team.ahead(1) == 0 {
        program.send(input(chunk), nearer, 1);
    } else {
        program.relay(farther, Some((input(chunk), terms)), None, nearer);
    }
}
