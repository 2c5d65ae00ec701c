//! Builds the kernel's work item for a collective, and divides it among CTAs for the direct paths.

use rcx_algorithms::Collective;
use rcx_kernels::gpu::abi::{
    self, DevWork, NONE, Path, RecvPattern, Scaling, SendPattern, TILE_ROWS,
};
use rcx_kernels::{DataType, cpu};

use super::arena::{ArenaLayout, ctas_for};
use super::launches::Footprint;
use super::setup::DeviceComm;
use crate::{Call, CollectiveCall, Factor, Reduction, Signature};

pub(super) fn for_kernel(Signature([number, count, fields]): Signature) -> abi::Signature {
    abi::Signature { number, count, fields }
}

/// Returns the byte that, repeated, makes a NaN of this type, or 0 if a failed call leaves its
/// output alone. A program that was built for NCCL never gets to read that output.
pub(super) fn poison_byte(comm: &DeviceComm, data_type: DataType) -> u8 {
    match data_type {
        _ if comm.stands_in_for_vendor || data_type.is_integer() => 0,
        DataType::F8E4M3Fnuz | DataType::F8E5M2Fnuz => 0x80,
        _ => 0xff,
    }
}

/// The buffers and the arithmetic, which do not depend on the algorithm.
pub(super) fn describe(
    comm: &DeviceComm,
    call: &Call,
    details: &CollectiveCall,
    signature: Signature,
) -> DevWork {
    let (data_type, collective, ranks) = (call.data_type, details.collective, comm.layout.ranks);
    let immediate = |element| (Scaling::Immediate, u64::from_le_bytes(element), 0);
    let (scaling, factor, divisor) = match details.reduction {
        Reduction::Avg if data_type.is_integer() => (Scaling::None, 0, ranks),
        Reduction::Avg => immediate(cpu::reciprocal(data_type, ranks)),
        Reduction::PreMulSum(Factor::Value(element)) => immediate(element),
        Reduction::PreMulSum(Factor::At(address)) => (Scaling::Indirect, address as u64, 0),
        _ => (Scaling::None, 0, 0),
    };
    let bytes = call.block_bytes() as u64;
    let output_blocks = if call.output.is_null() { 0 } else { collective.output_blocks(ranks) };
    let kept_block = match collective {
        _ if collective.reduces() || !call.is_in_place(comm.rank, ranks) => NONE,
        Collective::Broadcast | Collective::Scatter => 0,
        _ => comm.rank,
    };
    DevWork {
        input: call.input as u64,
        output: call.output as u64,
        bias: details.bias as u64,
        factor,
        bytes,
        signature: for_kernel(signature),
        plan: Default::default(),
        registered: Default::default(),
        output_bytes: bytes * u64::from(output_blocks),
        kept_block,
        ctas: 1,
        divisor,
        round: NONE,
        root: if collective.has_root() { details.root } else { NONE },
        slot_shift: 0,
        path: Path::Plan,
        sends: SendPattern::Nothing,
        receives: RecvPattern::Nothing,
        data_type,
        op: details.reduction.operator(),
        scaling,
        slot_each: false,
        is_registered: false,
        ends_call: true,
        poison: poison_byte(comm, data_type),
        padding: 0,
    }
}

pub(super) fn footprint(work: &DevWork, collective: Collective, ranks: u32) -> Footprint {
    let range = |start: u64, bytes: u64| if start == 0 { 0..0 } else { start..start + bytes };
    let factor = if work.scaling == Scaling::Indirect { work.factor } else { 0 };
    Footprint {
        reads: [
            range(work.input, work.bytes * u64::from(collective.input_blocks(ranks))),
            range(work.bias, work.bytes),
            range(factor, work.data_type.size() as u64),
        ],
        writes: range(work.output, work.output_bytes),
    }
}

pub(super) fn shape_one_shot(
    work: &mut DevWork,
    collective: Collective,
    is_root: bool,
    layout: &ArenaLayout,
) {
    work.slot_each = matches!(
        collective,
        Collective::ReduceScatter | Collective::AllToAll | Collective::Scatter
    );
    work.sends = match collective.has_input(is_root) {
        false => SendPattern::Nothing,
        true if work.slot_each => SendPattern::Each,
        true => SendPattern::Same,
    };
    work.receives = match collective {
        _ if !collective.has_output(is_root) => RecvPattern::Nothing,
        _ if collective.reduces() => RecvPattern::Reduce,
        Collective::Broadcast | Collective::Scatter => RecvPattern::Root,
        _ => RecvPattern::Each,
    };
    if work.bytes <= u64::from(layout.ll_ctas * layout.row_bytes) {
        work.path = Path::OneShotLL;
        work.ctas = ctas_for(work.bytes, layout.row_bytes, layout.ll_ctas);
    } else {
        work.path = Path::OneShot;
        let slots = if collective == Collective::Broadcast { 1 } else { layout.ranks.max(2) };
        shape_rounds(work, slots, 1, layout);
    }
}

pub(super) fn shape_two_shot(work: &mut DevWork, has_output: bool, layout: &ArenaLayout) {
    work.path = Path::TwoShot;
    work.sends = SendPattern::Each;
    work.receives = if has_output { RecvPattern::Each } else { RecvPattern::Nothing };
    shape_rounds(work, layout.ranks.max(2), layout.ranks, layout);
}

/// A tile's rows are dealt to `slots`, and a round moves on by `shares` of those in a block.
fn shape_rounds(work: &mut DevWork, slots: u32, shares: u32, layout: &ArenaLayout) {
    let most_rows = 1 << (TILE_ROWS / slots).ilog2();
    let rows = ctas_for(work.bytes, layout.direct_ctas * shares * layout.row_bytes, most_rows);
    let slot_bytes = rows.next_power_of_two() * layout.row_bytes;
    work.slot_shift = slot_bytes.ilog2() as u8;
    work.ctas = ctas_for(work.bytes, slot_bytes * shares, layout.direct_ctas);
}
