//! Maps a plan's chunks to the memory of one call, for the pipeline.
//!
//! Most plans run on the caller's buffers, and scale the input as they read it. A file that was
//! written for the other placement, that overwrites its input, or whose chunks do not divide the
//! count, runs on a copy in scratch.

use std::collections::HashSet;
use std::ops::Range;

use super::{Move, Operand, Variant};
use crate::{Algorithm, Buffer, Collective, Place, Plan};

pub(super) struct Operands {
    variant: Variant,
    /// The chunks in the input and in the output.
    sizes: [u32; 2],
    /// Where the input and the output start in one range of addresses that holds both.
    starts: [u32; 2],
    /// Where that range starts in scratch, if the plan runs on a copy.
    copy_at: Option<u32>,
    pub scratch_chunks: u32,
}

impl Operands {
    pub fn new(
        algorithm: &Algorithm,
        plan: &Plan,
        (collective, root): (Collective, u32),
        ranks: u32,
        rank: u32,
        variant: Variant,
    ) -> Self {
        let shape = plan.shape;
        let is_custom = matches!(algorithm, Algorithm::File(file) if file.is_custom());
        let chunks =
            |is_used: bool, blocks: u32| u32::from(is_used) * blocks * shape.chunks_per_block;
        let sizes @ [input, output] = match algorithm {
            Algorithm::File(file) => {
                [Buffer::Input, Buffer::Output].map(|it| file.schedule().chunks_in(rank, it))
            }
            _ => [
                chunks(collective.has_input(rank == root), collective.input_blocks(ranks)),
                chunks(collective.has_output(rank == root), collective.output_blocks(ranks)),
            ],
        };
        let own_block = if is_custom { 0 } else { rank * shape.chunks_per_block };
        let starts = |in_place: bool| match in_place && input > 0 && output > 0 {
            false => [0, input],
            true if input < output => [own_block, 0],
            true if input > output => [0, own_block],
            true => [0, 0],
        };
        let scratch_chunks = shape.scratch_chunks;
        let direct = Self {
            variant,
            sizes,
            starts: starts(variant.in_place),
            copy_at: None,
            scratch_chunks,
        };

        let mut targets =
            plan.sequences.iter().flat_map(|it| &it.steps).flat_map(|it| it.action.target());
        // In place, only the rank's own block of a larger input may change.
        let spoils_input = input > output && targets.any(|it| it.buffer == Buffer::Input);
        let suits_placement = if variant.in_place { shape.in_place } else { shape.out_of_place };
        if is_custom
            || (suits_placement
                && !spoils_input
                && !variant.has_short_chunks
                && (!variant.scales || direct.can_scale_reads(plan)))
        {
            return direct;
        }
        let starts = starts(shape.in_place);
        let copied = (starts[0] + input).max(starts[1] + output);
        Self {
            starts,
            copy_at: Some(scratch_chunks),
            scratch_chunks: scratch_chunks + copied,
            ..direct
        }
    }

    /// Whether the plan reads the caller's values under the input's name, and nothing else under
    /// it.
    fn can_scale_reads(&self, plan: &Plan) -> bool {
        if !self.variant.in_place {
            return true;
        }
        let ([sequence], true) = (&plan.sequences[..], plan.shape.out_of_place) else {
            return false;
        };
        let mut written = HashSet::new();
        sequence.steps.iter().all(|step| {
            let addresses = |place| self.addresses(place, step.chunks);
            let source = step.action.source().filter(|it| it.buffer == Buffer::Input);
            let is_original =
                source.into_iter().flat_map(addresses).all(|it| !written.contains(&it));
            written.extend(step.action.target().into_iter().flat_map(addresses));
            is_original
        })
    }

    pub fn source(&self, place: Place) -> Operand {
        match self.target(place) {
            Operand::Place(it) if it.buffer == Buffer::Input && self.variant.scales => {
                Operand::Scaled(it)
            }
            unscaled => unscaled,
        }
    }

    pub fn target(&self, place: Place) -> Operand {
        Operand::Place(match self.copy_at.filter(|_| place.buffer != Buffer::Scratch) {
            None => place,
            Some(at) => Place {
                buffer: Buffer::Scratch,
                chunk: at + self.starts[place.buffer as usize] + place.chunk,
            },
        })
    }

    /// Two ranges overlap exactly if the memory does.
    pub fn addresses(&self, place: Place, chunks: u32) -> Range<u64> {
        let start = match place.buffer {
            Buffer::Scratch => 1 << 32,
            buffer => self.starts[buffer as usize].into(),
        } + u64::from(place.chunk);
        start..start + u64::from(chunks)
    }

    /// The move that comes before all of the plan's in a pass.
    pub fn first_move(&self) -> Option<Move> {
        let input = Place { buffer: Buffer::Input, chunk: 0 };
        let source =
            if self.variant.scales { Operand::Scaled(input) } else { Operand::Place(input) };
        (self.copy_at.is_some() && self.sizes[0] > 0).then(|| Move {
            chunks: self.sizes[0],
            sources: vec![source],
            targets: vec![self.target(input)],
            finishes: false,
        })
    }

    /// The move that comes after all of the plan's in a pass.
    pub fn last_move(&self) -> Option<Move> {
        let output = Place { buffer: Buffer::Output, chunk: 0 };
        ((self.copy_at.is_some() || self.variant.finishes) && self.sizes[1] > 0).then(|| Move {
            chunks: self.sizes[1],
            sources: vec![self.target(output)],
            targets: vec![Operand::Place(output)],
            finishes: self.variant.finishes,
        })
    }
}

/// The generators' plans never need a copy.
pub(super) fn most_staged_chunks(algorithm: &Algorithm) -> u32 {
    let Algorithm::File(file) = algorithm else { return 0 };
    let schedule = file.schedule();
    let of_rank =
        |rank| schedule.chunks_in(rank, Buffer::Input) + schedule.chunks_in(rank, Buffer::Output);
    if file.is_custom() { 0 } else { of_rank(schedule.root) }
}
