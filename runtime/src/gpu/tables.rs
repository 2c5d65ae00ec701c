//! Turns a plan into the tables that the kernel reads.
//!
//! A sender writes straight into its receiver's FIFO, so a rank's tables depend on its peers' plans.

use std::collections::BTreeMap;

use rcx_algorithms::{Action, Buffer, PeerChannel, Place, Plan};
use rcx_kernels::gpu::layout::{self, Dependency, Fifo, NONE, PLACE_BITS};

use super::fusion::fuse;

/// One rank's steps and FIFOs, and what the most demanding rank needs.
pub(super) struct Tables {
    pub lane_starts: Vec<u32>,
    pub fifos: Vec<Fifo>,
    pub steps: Vec<layout::Step>,
    pub dependencies: Vec<Dependency>,
    pub most_slot_chunks: u32,
    pub most_fifos: u32,
    pub most_messages: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    From(PeerChannel),
    To(PeerChannel),
}

#[derive(Clone, Copy, Default)]
struct Traffic {
    index: u32,
    first_chunk: u32,
    width: u32,
    messages: u32,
}

/// The ends of FIFOs that one rank has.
struct Ends {
    traffic: BTreeMap<End, Traffic>,
    slot_chunks: u32,
}

impl Ends {
    fn of(plan: &Plan, depth: u32) -> Self {
        let mut traffic: BTreeMap<End, Traffic> = BTreeMap::new();
        for step in plan.sequences.iter().flat_map(|lane| &lane.steps) {
            let ends =
                [step.action.receives_from().map(End::From), step.action.sends_to().map(End::To)];
            for end in ends.into_iter().flatten() {
                let fifo = traffic.entry(end).or_default();
                fifo.width = fifo.width.max(step.chunks);
                fifo.messages += 1;
            }
        }
        let mut slot_chunks = 0;
        for (index, (end, fifo)) in (0..).zip(&mut traffic) {
            fifo.index = index;
            if matches!(end, End::From(_)) {
                fifo.first_chunk = slot_chunks;
                slot_chunks += fifo.width * depth;
            }
        }
        Self { traffic, slot_chunks }
    }
}

impl Tables {
    /// `plans` are those of all ranks, whose messages pair up.
    pub fn new(plans: &[Plan], rank: u32, depth: u32) -> Self {
        let ends: Vec<Ends> = plans.iter().map(|plan| Ends::of(plan, depth)).collect();
        let own = &ends[rank as usize].traffic;
        let fifos = own.iter().map(|(&end, near)| {
            let (End::From(port) | End::To(port)) = end;
            let back = PeerChannel { peer: rank, ..port };
            let receives = matches!(end, End::From(_));
            let far = &ends[port.peer as usize].traffic;
            let far = &far[&if receives { End::To(back) } else { End::From(back) }];
            Fifo {
                peer: port.peer,
                far_index: far.index,
                first_chunk: if receives { near.first_chunk } else { far.first_chunk },
                width: near.width,
                messages_per_pass: near.messages,
            }
        });

        let mut ordinals = vec![0; own.len()];
        let mut next_message = |end: Option<End>| {
            end.map_or((NONE, 0), |end| {
                let index = own[&end].index;
                ordinals[index as usize] += 1;
                (index, ordinals[index as usize] - 1)
            })
        };
        let (mut lane_starts, mut steps, mut dependencies) = (vec![0], Vec::new(), Vec::new());
        for lane in fuse(&plans[rank as usize]) {
            steps.extend(lane.iter().map(|step| {
                let first_dependency = dependencies.len() as u32;
                let after = step.after.iter();
                dependencies
                    .extend(after.map(|it| Dependency { lane: it.sequence, steps: it.step + 1 }));
                let [source, operand, target] = places(step.action).map(encoded);
                let (from, from_ordinal) = next_message(step.action.receives_from().map(End::From));
                let (to, to_ordinal) = next_message(step.action.sends_to().map(End::To));
                layout::Step {
                    chunks: step.chunks,
                    source,
                    operand,
                    target,
                    from,
                    from_ordinal,
                    to,
                    to_ordinal,
                    first_dependency,
                    dependencies: step.after.len() as u32,
                    operands: step.operands,
                    operand_stride: step.stride,
                }
            }));
            lane_starts.push(steps.len() as u32);
        }

        let all_fifos = ends.iter().flat_map(|it| it.traffic.values());
        Self {
            lane_starts,
            fifos: fifos.collect(),
            steps,
            dependencies,
            most_slot_chunks: ends.iter().map(|it| it.slot_chunks).max().unwrap_or(0),
            most_fifos: ends.iter().map(|it| it.traffic.len() as u32).max().unwrap_or(0),
            most_messages: all_fifos.map(|it| it.messages).max().unwrap_or(0),
        }
    }
}

/// What a step reads, what it combines that with, and what it writes.
pub(super) fn places(action: Action) -> [Option<Place>; 3] {
    match action {
        Action::Wait => [None; 3],
        Action::Copy { source, target } => [Some(source), None, Some(target)],
        Action::Reduce { source, target } => [Some(target), Some(source), Some(target)],
        Action::Send { source, .. } => [Some(source), None, None],
        Action::Receive { operand, target, .. } => [None, operand, target],
    }
}

fn encoded(place: Option<Place>) -> u32 {
    place.map_or(NONE, |place| {
        let buffer: u32 = match place.buffer {
            Buffer::Input => 0,
            Buffer::Output => 1,
            Buffer::Scratch => 2,
        };
        buffer << PLACE_BITS | place.chunk
    })
}
