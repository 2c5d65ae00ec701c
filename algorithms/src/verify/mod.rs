//! The verifier, which proves a schedule under the rules that the executors really follow.
//!
//! One simulated pass shows that it finishes, and with what depth: a FIFO has one writer and one
//! reader, so no other interleaving could get stuck. If no two steps race, every interleaving also
//! computes the same, so following that one pass symbolically proves the result.

mod graph;
mod order;
mod pass;
mod races;
mod values;

use crate::error::{Defect, Fault};
use crate::{Buffer, Schedule, Step};
use graph::Graph;
pub(crate) use graph::Node;
pub(crate) use pass::{Pass, Symbols, UNDEFINED, Value};

/// The results of a schedule's proof.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proof {
    /// The least FIFO depth with which the schedule finishes.
    pub depth: u32,
    /// False if the two placements send different things, so that ranks must all use the same.
    pub placements_mix: bool,
    /// A chunk of an allreduce, and a rank that reduces it in another order than rank 0.
    pub differing_order: Option<(u32, u32)>,
}

/// Proves bounds, pairing, freedom from deadlock and races, the collective's result, and that the
/// input is left alone out of place, for each placement that the shape claims.
pub fn verify(schedule: &Schedule) -> Result<Proof, Fault> {
    let graph = Graph::new(schedule)?;
    let (order, depth) = order::simulate(&graph)?;
    let shape = schedule.shape();
    let claimed = [(true, shape.in_place), (false, shape.out_of_place)];
    let placements: Vec<bool> = claimed.iter().filter(|it| it.1).map(|it| it.0).collect();
    for &in_place in &placements {
        check_writes(schedule, &graph, in_place).map_err(|it| it.at(placement(in_place)))?;
    }
    races::check(schedule, &graph, &order, &placements)?;
    let mut proof = Proof { depth, placements_mix: true, differing_order: None };
    if let Some(collective) = schedule.collective {
        values::check(schedule, collective, &graph, &order, &placements, &mut proof)?;
    }
    Ok(proof)
}

/// Proves only bounds and pairing, on which the executors' memory safety rests.
pub(crate) fn check_structure(schedule: &Schedule) -> Result<(), Fault> {
    Graph::new(schedule).map(drop)
}

/// Runs a pass of a proven schedule on symbols.
pub(crate) fn run_pass(schedule: &Schedule, in_place: bool, symbols: &mut impl Symbols) -> Pass {
    let graph = Graph::new(schedule).expect("the schedule is proven");
    let (order, _) = order::simulate(&graph).expect("the schedule is proven");
    Pass::run(schedule, (&graph, &order), in_place, symbols)
}

/// A step, and the earliest time at which it can run.
pub(crate) struct TimedStep {
    pub rank: u32,
    pub sequence: u32,
    pub index: u32,
    pub step: Step,
    /// The length of the longest chain of steps that must run before this one.
    pub time: u32,
    /// The messages on the longest such chain, including this step's own.
    pub hops: u32,
    /// The index of the step that sends what this one receives.
    pub sender: Option<usize>,
}

/// Returns every step of a schedule that finishes, ordered by rank and then by sequence.
pub(crate) fn timeline(schedule: &Schedule) -> Result<Vec<TimedStep>, Fault> {
    let graph = Graph::new(schedule)?;
    let timed = |node: &Node| {
        let Node { rank, sequence, index, step, sender, .. } = *node;
        TimedStep { rank, sequence, index, step, time: 0, hops: 0, sender }
    };
    let mut timed_steps: Vec<TimedStep> = graph.nodes.iter().map(timed).collect();
    for id in order::simulate(&graph)?.0 {
        let node = &graph.nodes[id];
        for earlier in [graph.previous(id), node.after, node.sender].into_iter().flatten() {
            let hops = timed_steps[earlier].hops + u32::from(node.sender == Some(earlier));
            timed_steps[id].time = timed_steps[id].time.max(timed_steps[earlier].time + 1);
            timed_steps[id].hops = timed_steps[id].hops.max(hops);
        }
    }
    Ok(timed_steps)
}

fn placement(in_place: bool) -> &'static str {
    if in_place { "in place" } else { "out of place" }
}

fn check_writes(schedule: &Schedule, graph: &Graph, in_place: bool) -> Result<(), Fault> {
    for rank in 0..schedule.ranks() {
        let addresses = schedule.addresses(rank, in_place);
        for node in &graph.nodes[graph.nodes_of(rank)] {
            let action = &node.step.action;
            let Some(target) = action.target().filter(|_| !addresses.is_idle(action)) else {
                continue;
            };
            if target.buffer == Buffer::Input && !addresses.overlap {
                let reason = format!("{node} overwrites {target}, which belongs to the caller");
                return Err(Defect::WrongResult.because(reason));
            }
            let shift = action.source().map(|it| addresses.of(it).abs_diff(addresses.of(target)));
            if shift.is_some_and(|shift| (1..node.step.chunks as usize).contains(&shift)) {
                let reason = format!("{node} writes over chunks that it has yet to read");
                return Err(Defect::Race.because(reason));
            }
        }
    }
    Ok(())
}
