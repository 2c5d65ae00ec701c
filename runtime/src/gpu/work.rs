//! Builds the kernel's work item for a collective, and divides it among CTAs for the direct paths.

use rcx_algorithms::Collective;
use rcx_kernels::gpu::abi::{self, DevWork, NONE, Path, RecvPattern, Scaling, SendPattern, VECTOR};
use rcx_kernels::{DataType, average_divisor, average_weight};

use super::arena::{ArenaLayout, ctas_for};
use super::launches::Footprint;
use super::setup::DeviceComm;
use crate::{Call, CollectiveCall, Factor, Reduction, Signature};

/// A step that stages less than this takes no less time.
const LEAST_STEP_ROWS: u32 = 4;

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
        Reduction::PreMulSum(Factor::Value(element)) => immediate(element),
        Reduction::PreMulSum(Factor::At(address)) => (Scaling::Indirect, address as u64, 0),
        _ => (Scaling::None, 0, 0),
    };
    let averages = details.reduction == Reduction::Avg && !data_type.is_integer();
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
        step: NONE,
        rounds: 0,
        part_bytes: 0,
        input_weight: if averages { average_weight(1, ranks) } else { 1.0 },
        sum_divisor: if averages { average_divisor(ranks, ranks) } else { 1.0 },
        root: if collective.has_root() { details.root } else { NONE },
        averages,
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
    if !shape_packets(work, Path::OneShotLL, work.bytes, layout) {
        work.path = Path::OneShot;
        shape_rounds(work, if work.slot_each { layout.ranks } else { 1 }, 1, layout);
    }
}

pub(super) fn shape_two_shot(
    work: &mut DevWork,
    has_output: bool,
    allows_ll: bool,
    layout: &ArenaLayout,
) {
    work.sends = SendPattern::Each;
    let share = work.bytes.div_ceil(layout.ranks.into()).next_multiple_of(VECTOR.into());
    if allows_ll && work.root == NONE && shape_packets(work, Path::TwoShotLL, share, layout) {
        work.receives = RecvPattern::Reduce;
        return;
    }
    work.path = Path::TwoShot;
    work.receives = if has_output { RecvPattern::Each } else { RecvPattern::Nothing };
    shape_rounds(work, layout.ranks, layout.ranks, layout);
}

/// Returns false if this much for each peer does not fit the LL buffer.
fn shape_packets(work: &mut DevWork, path: Path, bytes: u64, layout: &ArenaLayout) -> bool {
    let fits = bytes <= u64::from(layout.ll_ctas * layout.ll_rows * layout.row_bytes);
    if fits {
        (work.path, work.part_bytes) = (path, bytes as u32);
        work.ctas = ctas_for(bytes, layout.row_bytes, layout.ll_ctas);
    }
    fits
}

/// A slot of the staging buffer holds `parts`, and a round moves on by `shares` parts in a block.
fn shape_rounds(work: &mut DevWork, parts: u32, shares: u32, layout: &ArenaLayout) {
    let most = 1 << (layout.staging_slot_bytes / parts).ilog2();
    let unit = (LEAST_STEP_ROWS * layout.row_bytes / parts.next_power_of_two()).max(VECTOR);
    // With a second round, a CTA has work while the flags of its first travel.
    let even = work.bytes.div_ceil((2 * layout.direct_ctas * shares).into());
    work.part_bytes = even.next_multiple_of(unit.into()).min(most) as u32;
    work.rounds = ctas_for(work.bytes, work.part_bytes * shares, u32::MAX);
    work.ctas = work.rounds.min(layout.direct_ctas);
}
