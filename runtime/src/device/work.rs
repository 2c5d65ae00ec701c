//! Describes a collective to the kernel, and shapes it for the direct paths.

use rcx_algorithms::Collective;
use rcx_kernels::gpu::layout::{Path, Scaling, Sends, Takes, VECTOR, Work};
use rcx_kernels::{Operator, cpu};

use super::geometry::Geometry;
use crate::{Call, CollectiveCall, Factor, Reduction, Signature};

/// A block with less than this of a call is not worth its meetings, in vectors for each thread.
const SHORTEST_ROUND: u32 = 2;

/// A call that only compares signatures.
pub(super) fn greeting(call: &Call, signature: Signature) -> Work {
    Work {
        input: 0,
        output: 0,
        bias: 0,
        factor: 0,
        bytes: 0,
        signature: signature.0,
        program: 0,
        chunk_bytes: 0,
        unstaged_bytes: 0,
        blocks: 1,
        divisor: 0,
        root: u16::MAX,
        crews: 0,
        slice_shift: 0,
        path: Path::Packets,
        sends: Sends::Nothing,
        takes: Takes::Nothing,
        data_type: call.data_type,
        operator: Operator::Sum,
        scaling: Scaling::None,
        slot_each: false,
        unused: [0; 4],
    }
}

/// The buffers and the arithmetic, which do not depend on the algorithm.
pub(super) fn describe(
    call: &Call,
    details: &CollectiveCall,
    signature: Signature,
    ranks: u32,
) -> Work {
    let data_type = call.data_type;
    let immediate = |element| (Scaling::Immediate, u64::from_le_bytes(element), 0);
    let (scaling, factor, divisor) = match details.reduction {
        Reduction::Avg if data_type.is_integer() => (Scaling::None, 0, ranks),
        Reduction::Avg => immediate(cpu::reciprocal(data_type, ranks)),
        Reduction::PreMulSum(Factor::Value(element)) => immediate(element),
        Reduction::PreMulSum(Factor::At(address)) => (Scaling::Indirect, address as u64, 0),
        _ => (Scaling::None, 0, 0),
    };
    Work {
        input: call.input as u64,
        output: call.output as u64,
        bias: details.bias as u64,
        factor,
        bytes: call.block_bytes() as u64,
        divisor,
        root: if details.collective.has_root() { details.root as u16 } else { u16::MAX },
        operator: details.reduction.operator(),
        scaling,
        ..greeting(call, signature)
    }
}

pub(super) fn shape_one_shot(
    work: &mut Work,
    collective: Collective,
    is_root: bool,
    geometry: &Geometry,
) {
    let ranks = geometry.ranks;
    let slots = collective.input_blocks(ranks);
    work.slot_each = matches!(
        collective,
        Collective::ReduceScatter | Collective::AllToAll | Collective::Scatter
    );
    work.sends = match collective.has_input(is_root) {
        false => Sends::Nothing,
        true if work.slot_each => Sends::Each,
        true => Sends::Same,
    };
    work.takes = match collective {
        _ if !collective.has_output(is_root) => Takes::Nothing,
        _ if collective.reduces() => Takes::Fold,
        Collective::Broadcast | Collective::Scatter => Takes::Root,
        _ => Takes::Each,
    };
    let block_bytes = geometry.threads * VECTOR;
    if work.bytes <= u64::from(geometry.packet_blocks * block_bytes) {
        work.blocks = Geometry::blocks_for(work.bytes, block_bytes, geometry.packet_blocks);
    } else {
        work.path = Path::OneShot;
        shape_rounds(work, slots, 1, geometry);
    }
}

pub(super) fn shape_two_shot(work: &mut Work, has_output: bool, geometry: &Geometry) {
    work.path = Path::TwoShot;
    work.sends = Sends::Each;
    work.takes = if has_output { Takes::Each } else { Takes::Nothing };
    shape_rounds(work, geometry.ranks, geometry.ranks, geometry);
}

/// An outbox has `slots`, and a round moves on by `shares` of them in a block of data.
fn shape_rounds(work: &mut Work, slots: u32, shares: u32, geometry: &Geometry) {
    let longest = 1 << (geometry.areas.outbox.bytes_per_block / 2 / slots).ilog2();
    let slot = work
        .bytes
        .div_ceil((geometry.blocks * shares).into())
        .max((SHORTEST_ROUND * geometry.threads * VECTOR / slots).into())
        .next_power_of_two()
        .clamp(VECTOR.into(), longest) as u32;
    work.slice_shift = slot.ilog2() as u8;
    work.blocks = Geometry::blocks_for(work.bytes, slot * shares, geometry.blocks);
}
