//! An alltoall that uses only the links of a ring, for GPUs that are not fully connected.
//!
//! Each block goes the shorter way round, relayed by the ranks between. A link carries about n²/8
//! blocks each way, and a rank has about n²/4 steps.

use super::program::{Program, Team, input, output};
use super::{CostSummary, Recipe, Task};
use crate::Collective;
use crate::cost::Traffic;

const MOST_RANKS: u32 = 64;

pub const RECIPE: Recipe = Recipe {
    name: "pivot",
    serves: |collective, nodes| collective == Collective::AllToAll && nodes.ranks() <= MOST_RANKS,
    summary,
    write,
};

fn summary(task: &Task) -> CostSummary {
    let (ranks, rings) = (task.nodes.ranks(), task.rings.len() as u32);
    let traffic = Traffic::whole_blocks(ranks * ranks / 4);
    CostSummary {
        chunks_per_block: rings,
        depth: 2,
        most_incoming: 2 * rings,
        most_channels: rings,
        most_messages: ranks * ranks * rings,
        local: traffic,
        remote: if task.nodes.host_count() > 1 { traffic } else { Traffic::NONE },
        ..CostSummary::PLAIN
    }
}

fn write(task: &Task, program: &mut Program) {
    let rings = task.rings.len() as u32;
    for (share, ring) in (0..).zip(&task.rings) {
        program.channel = share as u16;
        let reversed: Vec<u32> = ring.iter().rev().copied().collect();
        let both_ways = [ring, &reversed].map(|members| Team::new(members, program.rank));
        let chunk_of = |rank: u32| rank * rings + share;
        let ranks = ring.len() as u32;

        program.copy(input(chunk_of(program.rank)), output(chunk_of(program.rank)), 1);
        for distance in 1..=ranks / 2 {
            // The rank opposite is as far either way.
            let ways = if 2 * distance == ranks { &both_ways[..1] } else { &both_ways[..] };
            // In place, what arrives one way lands on what leaves the other way, so both leave first.
            for way in ways {
                let destination = way.rank(way.ahead(distance));
                program.send(input(chunk_of(destination)), way.rank(way.ahead(1)), 1);
            }
            for _ in 1..distance {
                for way in ways {
                    program.relay(way.rank(way.behind(1)), None, None, way.rank(way.ahead(1)));
                }
            }
            for way in ways {
                let origin = way.rank(way.behind(distance));
                program.receive(way.rank(way.behind(1)), output(chunk_of(origin)), 1);
            }
        }
    }
}
