//! Describes a collective to the kernel, and shapes it for the direct paths.

use rcx_algorithms::Collective;
use rcx_kernels::gpu::layout::{CELLS, NONE, Path, Scaling, Sends, Takes, Work};
use rcx_kernels::{Operator, cpu};

use super::batches::Footprint;
use super::geometry::Geometry;
use crate::{Call, CollectiveCall, Factor, Reduction, Signature};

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
        listed: Default::default(),
        blocks: 1,
        divisor: 0,
        round: NONE,
        root: u16::MAX,
        crews: 0,
        slice_shift: 0,
        path: Path::Greeting,
        sends: Sends::Nothing,
        takes: Takes::Nothing,
        data_type: call.data_type,
        operator: Operator::Sum,
        scaling: Scaling::None,
        slot_each: false,
        offers: false,
        ends_call: true,
        unused: [0; 6],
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

pub(super) fn footprint(work: &Work, collective: Collective, ranks: u32) -> Footprint {
    let range = |start: u64, bytes: u64| if start == 0 { 0..0 } else { start..start + bytes };
    let factor = if work.scaling == Scaling::Indirect { work.factor } else { 0 };
    Footprint {
        reads: [
            range(work.input, work.bytes * u64::from(collective.input_blocks(ranks))),
            range(work.bias, work.bytes),
            range(factor, work.data_type.size() as u64),
        ],
        writes: range(work.output, work.bytes * u64::from(collective.output_blocks(ranks))),
    }
}

pub(super) fn shape_one_shot(
    work: &mut Work,
    collective: Collective,
    is_root: bool,
    geometry: &Geometry,
) {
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
    if work.bytes <= u64::from(geometry.packet_blocks * geometry.row_bytes()) {
        work.path = Path::Packets;
        work.blocks =
            Geometry::blocks_for(work.bytes, geometry.row_bytes(), geometry.packet_blocks);
    } else {
        work.path = Path::OneShot;
        let slots = if collective == Collective::Broadcast { 1 } else { geometry.ranks.max(2) };
        shape_rounds(work, slots, 1, geometry);
    }
}

pub(super) fn shape_two_shot(work: &mut Work, has_output: bool, geometry: &Geometry) {
    work.path = Path::TwoShot;
    work.sends = Sends::Each;
    work.takes = if has_output { Takes::Each } else { Takes::Nothing };
    shape_rounds(work, geometry.ranks.max(2), geometry.ranks, geometry);
}

/// The cells are dealt to `slots`, and a round moves on by `shares` of those in a block of data.
fn shape_rounds(work: &mut Work, slots: u32, shares: u32, geometry: &Geometry) {
    let most_rows = 1 << (CELLS / slots).ilog2();
    let rows = Geometry::blocks_for(
        work.bytes,
        geometry.blocks * shares * geometry.row_bytes(),
        most_rows,
    );
    let slot_bytes = rows.next_power_of_two() * geometry.row_bytes();
    work.slice_shift = slot_bytes.ilog2() as u8;
    work.blocks = Geometry::blocks_for(work.bytes, slot_bytes * shares, geometry.blocks);
}
