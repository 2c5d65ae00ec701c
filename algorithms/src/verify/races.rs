//! Finds races: two steps of a rank that touch a chunk, one of them writing, in no fixed order.
//!
//! Steps are ordered by their sequence, by dependencies and by messages. A full FIFO orders
//! nothing, since an executor may have more room than the schedule needs.

use super::graph::Graph;
use super::placement;
use crate::error::{Defect, Fault};
use crate::schedule::Addresses;
use crate::{Place, Schedule, limits};

/// Bounds the memory of one rank's clocks, to 64 MiB.
const CLOCK_ENTRIES: u64 = 1 << 25;
/// Bounds the time spent following messages, which takes a walk over all steps for each rank.
const MESSAGE_WORK: u64 = 1 << 32;
/// The cost of a step on that walk, besides one unit for each of the rank's sequences.
const WORK_PER_STEP: usize = 64;

/// Fails on a race.
pub fn check(
    schedule: &Schedule,
    graph: &Graph,
    order: &[usize],
    placements: &[bool],
) -> Result<(), Fault> {
    let mut own_orders = vec![Vec::new(); schedule.plans.len()];
    for &id in order {
        own_orders[graph.nodes[id].rank as usize].push(id);
    }
    let mut clocks = Clocks { graph, sequences: 0, rows: Vec::new(), row_of: vec![0; order.len()] };
    let sequences_of = |rank: u32| schedule.plans[rank as usize].sequences.len();
    let search = |clocks: &Clocks, rank: u32| {
        placements.iter().try_for_each(|&in_place| {
            find_race(clocks, &own_orders[rank as usize], schedule.addresses(rank, in_place))
                .map_err(|fault| fault.at(placement(in_place)))
        })
    };
    // A rank's own dependencies nearly always suffice, and are far cheaper to follow than messages.
    let mut suspects = Vec::new();
    for rank in (0..schedule.ranks()).filter(|&rank| sequences_of(rank) > 1) {
        clocks.compute(rank, sequences_of(rank), &own_orders[rank as usize], false)?;
        if search(&clocks, rank).is_err() {
            suspects.push(rank);
        }
    }
    let per_step: usize = suspects.iter().map(|&rank| sequences_of(rank) + WORK_PER_STEP).sum();
    for &rank in &suspects {
        clocks.compute(rank, sequences_of(rank), order, true)?;
        search(&clocks, rank)?;
        // The limit is checked after the first search, so that a race in a large file is still
        // reported.
        limits::check(
            per_step as u64 * order.len() as u64,
            MESSAGE_WORK,
            "checks are needed of steps that only messages order (give them dependencies)",
        )?;
    }
    Ok(())
}

/// Vector clocks: for each step, how many steps of each of one rank's sequences must have finished
/// before it.
struct Clocks<'a> {
    graph: &'a Graph,
    sequences: usize,
    /// A step shares the row of the step before it unless a dependency or a message changes the
    /// clock.
    rows: Vec<u16>,
    row_of: Vec<usize>,
}

impl Clocks<'_> {
    fn compute(
        &mut self,
        rank: u32,
        sequences: usize,
        order: &[usize],
        through_messages: bool,
    ) -> Result<(), Fault> {
        let graph = self.graph;
        self.sequences = sequences;
        self.rows = vec![0; sequences];
        let mut merged = vec![0; sequences];
        for &id in order {
            let node = &graph.nodes[id];
            let inherited = graph.previous(id).map_or(0, |previous| self.row_of[previous]);
            self.row_of[id] = inherited;
            let sender = node.sender.filter(|_| through_messages);
            if node.after.is_none() && sender.is_none() {
                continue;
            }
            merged.copy_from_slice(self.row(id));
            for earlier in [node.after, sender].into_iter().flatten() {
                for (known, &learnt) in merged.iter_mut().zip(self.row(earlier)) {
                    *known = learnt.max(*known);
                }
                let earlier = &graph.nodes[earlier];
                if earlier.rank == rank {
                    let known = &mut merged[earlier.sequence as usize];
                    *known = (earlier.index as u16 + 1).max(*known);
                }
            }
            if merged != self.row(id) {
                self.row_of[id] = self.rows.len();
                self.rows.extend(&merged);
                limits::check(self.rows.len() as u64, CLOCK_ENTRIES, "orderings or more to track")
                    .map_err(|fault| fault.at(format_args!("rank {rank}")))?;
            }
        }
        Ok(())
    }

    fn row(&self, id: usize) -> &[u16] {
        &self.rows[self.row_of[id]..][..self.sequences]
    }

    fn orders(&self, earlier: usize, later: usize) -> bool {
        let first = &self.graph.nodes[earlier];
        first.sequence == self.graph.nodes[later].sequence
            || u32::from(self.row(later)[first.sequence as usize]) > first.index
    }
}

#[derive(Clone, Default)]
struct History {
    write: Option<usize>,
    reads_since: Vec<usize>,
}

fn find_race(clocks: &Clocks, order: &[usize], addresses: Addresses) -> Result<(), Fault> {
    let nodes = &clocks.graph.nodes;
    let mut chunks = vec![History::default(); addresses.size];
    for &id in order {
        let step = nodes[id].step;
        if addresses.is_idle(&step.action) {
            continue;
        }
        let require = |earlier: usize, does: &str, place: Place, other_does: &str| {
            if clocks.orders(earlier, id) {
                return Ok(());
            }
            Err(Defect::Race.because(format!(
                "{} {does} {place} while thread block {}, step {} {other_does} it; one of them \
                 must wait for the other",
                nodes[id], nodes[earlier].sequence, nodes[earlier].index
            )))
        };
        for offset in 0..step.chunks {
            if let Some(place) = step.action.source().map(|it| it.plus(offset)) {
                let history = &mut chunks[addresses.of(place)];
                history.write.map_or(Ok(()), |write| require(write, "reads", place, "writes"))?;
                history.reads_since.push(id);
            }
            if let Some(place) = step.action.target().map(|it| it.plus(offset)) {
                let history = &mut chunks[addresses.of(place)];
                let overwritten = history.write.replace(id);
                overwritten.map_or(Ok(()), |write| require(write, "writes", place, "writes"))?;
                for read in history.reads_since.drain(..) {
                    require(read, "writes", place, "reads")?;
                }
            }
        }
    }
    Ok(())
}
