//! Fits a plan into the arena, and cuts a call into its passes.

use rcx_algorithms::{Buffer, Collective, Plan, Protocol, Schedule, Shape};
use rcx_kernels::gpu::layout::{self, MAX_LANES, Path, Scaling, VECTOR, Work};

use super::geometry::Geometry;
use super::tables::{Tables, places};
use crate::types::call::in_place_blocks;

/// A message shorter than this is not worth a warp of its own, in vectors for each thread.
const SHORTEST_PACKETS: u32 = 1;
const SHORTEST_BULK: u32 = 4;
/// Longer slices only lengthen a pipeline's start, in vectors for each thread.
const LONGEST_SLICE: u32 = 32;

/// What a plan is for, on this rank.
#[derive(Clone, Copy)]
pub(super) struct Role<'a> {
    pub collective: Collective,
    pub rank: u32,
    pub is_root: bool,
    /// Where nothing is known of what the plan computes, and its steps say how long the buffers are.
    pub custom: Option<&'a Schedule>,
    /// Whether a custom plan's buffers are one. Any other plan is staged in a placement it allows.
    pub custom_in_place: bool,
}

/// One rank's plan, ready for the kernel.
pub(super) struct Program {
    /// A [`layout::Program`] and its tables.
    pub image: Vec<u8>,
    is_custom: bool,
    /// Whether a buffer is longer than one block of data.
    has_many_blocks: bool,
    shape: Shape,
    fit: Fit,
    /// It uses a buffer that the caller need not give, or spoils input that must survive.
    always_staged: bool,
}

#[derive(Clone, Copy)]
struct Fit {
    packets: bool,
    /// One block has the areas of all, and so must have a launch to itself.
    alone: bool,
    crews: u32,
    longest_slice: u32,
}

impl Program {
    /// `plans` are those of all ranks. The error says what is too large.
    pub fn new(plans: &[Plan], role: Role, geometry: &Geometry) -> Result<Self, String> {
        let Role { collective, rank, is_root, custom, custom_in_place } = role;
        let (plan, ranks) = (&plans[rank as usize], geometry.ranks);
        let shape = plan.shape;
        // Data that flows one way can run ahead, given room.
        let depth = shape.depth.max(1) + u32::from(collective.has_root());
        let tables = Tables::new(plans, rank, depth);

        let chunks = |blocks: u32| blocks * shape.chunks_per_block;
        let chunks_in = |rank: u32, buffer: Buffer| match custom {
            Some(schedule) => schedule.chunks_in(rank, buffer),
            None if buffer == Buffer::Input => chunks(collective.input_blocks(ranks)),
            None => chunks(collective.output_blocks(ranks)),
        };
        let [inputs, outputs] = [Buffer::Input, Buffer::Output]
            .map(|buffer| (0..ranks).map(|rank| chunks_in(rank, buffer)).max().unwrap_or(0));
        let (staged_input, staged_output, staged_chunks) = if custom_in_place {
            (0, 0, inputs + outputs)
        } else if shape.in_place && custom.is_none() {
            let (in_input, in_output) = in_place_blocks(collective, rank, ranks);
            (chunks(in_output as u32), chunks(in_input as u32), inputs.max(outputs))
        } else {
            (0, inputs, inputs + outputs)
        };
        let scratch_chunks = shape.scratch_chunks + staged_chunks;
        let fit = Fit::best(&shape, &tables, scratch_chunks, geometry).ok_or_else(|| {
            format!(
                "it has {} lanes, {} FIFOs with room for {} chunks, and {scratch_chunks} chunks of \
                 buffers",
                shape.most_sequences, tables.most_fifos, tables.most_slot_chunks
            )
        })?;

        let (has_input, has_output) =
            (collective.has_input(is_root), collective.has_output(is_root));
        let own_inputs = if has_input { chunks_in(rank, Buffer::Input) } else { 0 };
        let own_outputs = if has_output { chunks_in(rank, Buffer::Output) } else { 0 };
        let always_staged = plan.sequences.iter().flat_map(|lane| &lane.steps).any(|step| {
            let used = places(step.action).map(|place| place.map(|it| it.buffer));
            (!has_input && used.contains(&Some(Buffer::Input)))
                || (!has_output && used.contains(&Some(Buffer::Output)))
                || (custom.is_none() && inputs > outputs && used[2] == Some(Buffer::Input))
        });

        let body = [
            bytes_of(&tables.lane_starts),
            bytes_of(&tables.fifos),
            bytes_of(&tables.steps),
            bytes_of(&tables.dependencies),
        ]
        .concat();
        let header = layout::Program {
            words: ((size_of::<layout::Program>() + body.len()) / 4) as u32,
            lanes: plan.sequences.len() as u32,
            fifos: tables.fifos.len() as u32,
            depth,
            most_messages: tables.most_messages,
            chunks_per_block: shape.chunks_per_block,
            input_chunks: own_inputs,
            output_chunks: if custom_in_place { own_outputs.max(own_inputs) } else { own_outputs },
            staged_input: shape.scratch_chunks + staged_input,
            staged_output: shape.scratch_chunks + staged_output,
            preloads_output: custom.is_some().into(),
            scratch_chunks,
            slot_chunks: tables.most_slot_chunks,
            flags: tables.most_fifos,
            packets: fit.packets.into(),
        };
        Ok(Self {
            image: [bytes_of(&[header]), &body].concat(),
            is_custom: custom.is_some(),
            has_many_blocks: inputs.max(outputs) > shape.chunks_per_block,
            shape,
            fit,
            always_staged,
        })
    }

    /// A custom plan may reach past the buffers that its count describes.
    pub fn runs_alone(&self) -> bool {
        self.fit.alone || self.is_custom
    }

    /// Completes a work whose buffers and arithmetic are set. What peers must agree on depends on
    /// its size alone.
    pub fn shape_work(&self, work: &mut Work, in_place: bool, geometry: &Geometry) {
        let chunks = u64::from(self.shape.chunks_per_block);
        let vector = u64::from(VECTOR);
        // Chunks of whole vectors let all passes but the last run unstaged. Only a block's last
        // chunks are then short, which no proven plan can notice.
        let whole = if self.is_custom { work.data_type.size() as u64 } else { vector };
        let chunk_bytes = work.bytes.div_ceil(chunks).next_multiple_of(whole);
        let evenly_spaced = !self.has_many_blocks || chunk_bytes * chunks == work.bytes;
        let unstaged = !self.always_staged
            && if in_place { self.shape.in_place } else { self.shape.out_of_place }
            && evenly_spaced
            && (work.input | work.output | chunk_bytes).is_multiple_of(vector)
            && work.scaling == Scaling::None
            && work.divisor == 0
            && work.bias == 0;
        let last_chunk = work.bytes.saturating_sub((chunks - 1) * chunk_bytes);

        let Fit { packets, alone, crews, longest_slice } = self.fit;
        let most_blocks = if alone { 1 } else { geometry.plan_blocks };
        let warp_bytes = geometry.threads / geometry.warps * VECTOR;
        let shortest = warp_bytes * if packets { SHORTEST_PACKETS } else { SHORTEST_BULK };
        let slice = chunk_bytes
            .div_ceil((most_blocks * crews).into())
            .max((shortest / self.shape.widest_message.max(1)).into())
            .next_power_of_two()
            .clamp(vector, longest_slice.min(warp_bytes * LONGEST_SLICE).into())
            as u32;

        work.path = Path::Plan;
        work.chunk_bytes = chunk_bytes;
        work.unstaged_bytes = if unstaged { last_chunk } else { 0 };
        work.crews = crews as u16;
        work.slice_shift = slice.ilog2() as u8;
        work.blocks = Geometry::blocks_for(chunk_bytes, slice * crews, most_blocks);
    }
}

impl Fit {
    /// As the plan asks if there is room, and else with less and less speed.
    fn best(
        shape: &Shape,
        tables: &Tables,
        scratch_chunks: u32,
        geometry: &Geometry,
    ) -> Option<Self> {
        let areas = &geometry.areas;
        let lanes = shape.most_sequences.max(1);
        let attempt = |packets: bool, alone: bool, crews: u32| {
            let parts = if alone { geometry.plan_blocks } else { 1 };
            let slots = match packets {
                true => areas.plan_packets.bytes_per_block / 2,
                false => areas.plan_slots.bytes_per_block * parts,
            };
            let scratch = areas.scratch.bytes_per_block * parts;
            let slice = (slots / tables.most_slot_chunks.max(1))
                .min(scratch / scratch_chunks.max(1))
                / crews;
            let has_flags = 8 * crews * tables.most_fifos <= areas.plan_flags.bytes_per_block;
            (slice >= VECTOR && has_flags && crews * lanes <= MAX_LANES).then(|| Self {
                packets,
                alone,
                crews,
                longest_slice: 1 << slice.ilog2(),
            })
        };
        let most_crews = (geometry.warps / lanes.next_power_of_two()).max(1);
        let modes = [(shape.protocol == Protocol::LL, false), (false, false), (false, true)];
        modes.into_iter().find_map(|(packets, alone)| {
            (0..=most_crews.ilog2()).rev().find_map(|shift| attempt(packets, alone, 1 << shift))
        })
    }
}

/// A type without padding.
pub(super) trait Plain: Copy {}
impl Plain for u32 {}
impl Plain for layout::Dependency {}
impl Plain for layout::Fifo {}
impl Plain for layout::Step {}
impl Plain for layout::Program {}
impl Plain for layout::Team {}

pub(super) fn bytes_of<T: Plain>(items: &[T]) -> &[u8] {
    // SAFETY: every byte of a plain type is initialised.
    unsafe { std::slice::from_raw_parts(items.as_ptr().cast(), size_of_val(items)) }
}
