//! Shortens a plan's lanes. On a GPU each step costs about a microsecond however little it moves,
//! and published files have long rows of waits, and of reductions into one place.

use std::collections::HashSet;

use rcx_algorithms::{Action, Buffer, Dependency, Plan, Step};
use rcx_kernels::gpu::layout::CELLS;

/// Consecutive steps of a lane that run as one.
#[derive(Debug, PartialEq)]
pub(super) struct Fused {
    pub action: Action,
    pub chunks: u32,
    /// They count fused steps.
    pub after: Vec<Dependency>,
    /// The reductions that it stands for, and the chunks from one's source to the next's.
    pub operands: u32,
    pub stride: u32,
}

/// No step can be held up by more than it was: waits join the step after them, unless another lane
/// waits for them, and reductions join the one before only if they wait for nothing.
pub(super) fn fuse(plan: &Plan) -> Vec<Vec<Fused>> {
    let dependencies = plan.sequences.iter().flat_map(|lane| &lane.steps).filter_map(|it| it.after);
    let awaited: HashSet<(u32, u32)> = dependencies.map(|it| (it.sequence, it.step)).collect();
    let (mut lanes, mut places) = (Vec::new(), Vec::new());
    for (number, lane) in (0..).zip(&plan.sequences) {
        let (mut fused, mut place): (Vec<Fused>, _) = (Vec::new(), Vec::new());
        let mut is_awaited = false;
        for (index, step) in (0..).zip(&lane.steps) {
            let &Step { action, chunks, after } = step;
            let after = Vec::from_iter(after);
            match fused.last_mut() {
                Some(last) if last.action == Action::Wait && !is_awaited => {
                    (last.action, last.chunks) = (action, chunks);
                    last.after.extend(after);
                }
                Some(last) if let Some(stride) = last.stride_to(step) => {
                    (last.operands, last.stride) = (last.operands + 1, stride);
                }
                _ => fused.push(Fused { action, chunks, after, operands: 1, stride: 0 }),
            }
            is_awaited = awaited.contains(&(number, index));
            place.push(fused.len() as u32 - 1);
        }
        lanes.push(fused);
        places.push(place);
    }
    for after in lanes.iter_mut().flatten().flat_map(|it| &mut it.after) {
        after.step = places[after.sequence as usize][after.step as usize];
    }
    lanes
}

impl Fused {
    /// `None` unless `next` folds one more operand of the same row into the same place.
    fn stride_to(&self, next: &Step) -> Option<u32> {
        let Action::Reduce { source: first, target } = self.action else { return None };
        let Action::Reduce { source, .. } = next.action else { return None };
        let distance = source.chunk.checked_sub(first.chunk)?;
        let stride = if self.operands == 1 { distance } else { self.stride };
        // So the target, which is stored only at the end, is no operand.
        let is_apart =
            [first.buffer, source.buffer] == [Buffer::Scratch; 2] && target.buffer != source.buffer;
        let is_alike = *next
            == Step { action: Action::Reduce { source, target }, chunks: self.chunks, after: None };
        let fits = self.operands < CELLS && stride.checked_mul(self.operands) == Some(distance);
        (is_apart && is_alike && fits).then_some(stride)
    }
}

#[cfg(test)]
mod tests {
    use rcx_algorithms::{Place, Protocol, Sequence, Shape};

    use super::*;

    fn step(action: Action, after: Option<(u32, u32)>) -> Step {
        Step {
            action,
            chunks: 1,
            after: after.map(|(lane, step)| Dependency { sequence: lane, step }),
        }
    }

    fn add(chunk: u32, into: Buffer) -> Step {
        let (source, target) =
            (Place { buffer: Buffer::Scratch, chunk }, Place { buffer: into, chunk: 0 });
        step(Action::Reduce { source, target }, None)
    }

    fn fused(lanes: &[&[Step]]) -> Vec<Vec<Fused>> {
        let shape = Shape {
            chunks_per_block: 1,
            scratch_chunks: 99,
            widest_message: 0,
            depth: 1,
            most_sequences: 2,
            most_incoming: 0,
            most_channels: 1,
            most_messages: 1,
            in_place: true,
            out_of_place: true,
            protocol: Protocol::Simple,
        };
        fuse(&Plan {
            shape,
            sequences: lanes.iter().map(|it| Sequence { steps: it.to_vec() }).collect(),
        })
    }

    #[test]
    fn only_evenly_spaced_reductions_that_wait_for_nothing_join() {
        let row = |steps: &[Step]| -> Vec<(u32, u32)> {
            fused(&[steps])[0].iter().map(|it| (it.operands, it.stride)).collect()
        };
        let into_output = |chunk| add(chunk, Buffer::Output);
        assert_eq!(row(&[1, 5, 9, 10, 3].map(into_output)), [(3, 4), (1, 0), (1, 0)]);
        assert_eq!(row(&Vec::from_iter((0..10).map(into_output))), [(8, 1), (2, 1)]);
        assert_eq!(row(&[1, 2].map(|chunk| add(chunk, Buffer::Scratch))), [(1, 0); 2]);
        let waiting = step(into_output(2).action, Some((0, 0)));
        assert_eq!(row(&[into_output(1), waiting]), [(1, 0); 2]);
    }

    #[test]
    fn a_wait_that_another_lane_awaits_takes_on_no_later_dependency() {
        let wait = |lane, index| step(Action::Wait, Some((lane, index)));
        let work = add(0, Buffer::Output);
        let lanes = fused(&[&[wait(1, 0), wait(1, 2), work], &[work, wait(0, 0), work]]);
        let after = |lane: &[Fused]| -> Vec<Vec<(u32, u32)>> {
            lane.iter()
                .map(|it| it.after.iter().map(|it| (it.sequence, it.step)).collect())
                .collect()
        };
        assert_eq!(after(&lanes[0]), [[(1, 0)], [(1, 1)]]);
        assert_eq!(after(&lanes[1]), [vec![], vec![(0, 0)]]);
    }
}
