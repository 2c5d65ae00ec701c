//! Decides whether a rank lets its peers use a call's buffers. `kernels/device/coll/zero_copy.h`
//! has the rest, and needs no agreement between the ranks.

use std::ops::Range;

use rcx_algorithms::Collective;
use rcx_kernels::gpu::abi::{DevWork, Path, RegRef, VECTOR};

use super::launches::Footprint;
use super::setup::DeviceComm;
use super::{memory, reg_offer};
use crate::base::settings;
use crate::control::CommShared;
use crate::{Call, CollectiveCall, Reduction};

/// Smaller calls would lose more to the exchange of addresses than they gain. The size counts all
/// ranks' blocks.
const FEWEST_ROWS: u64 = 512;

/// Marks a shaped work item for zero-copy if its buffers are registered. Only the direct paths
/// without LL use registered buffers.
pub(super) fn use_if_registered(
    comm: &DeviceComm,
    work: &mut DevWork,
    details: &CollectiveCall,
    footprint: &Footprint,
    is_captured: bool,
) {
    let find = |buffer| find(comm, buffer, is_captured);
    // Peers apply no factor, divisor or bias of this rank's, and would overwrite what others read.
    let is_shareable = match (work.path, details.collective) {
        (Path::OneShot, Collective::AllReduce) => false,
        (Path::OneShot, Collective::AllToAll) => !footprint.overwrites_input(),
        (path, _) => matches!(path, Path::OneShot | Path::TwoShot),
    } && !matches!(details.reduction, Reduction::PreMulSum(_))
        && (u64::from(work.divisor) | work.bias) == 0;
    let read_by_peers = if is_allgather(details) { &(0..0) } else { &footprint.reads[0] };
    let written_by_peers = if is_allgather(details) || work.path == Path::TwoShot {
        &footprint.writes
    } else {
        &(0..0)
    };
    if is_shareable
        && is_worthwhile(comm, work.bytes)
        && (work.input | work.output | work.bytes).is_multiple_of(VECTOR.into())
        && let Some(input) = find(read_by_peers)
        && let Some(output) = find(written_by_peers)
    {
        (work.registered, work.is_registered) = ([input, output], true);
    }
}

/// Peers write its output, and never read its input.
fn is_allgather(details: &CollectiveCall) -> bool {
    details.collective == Collective::AllGather
}

fn is_worthwhile(comm: &DeviceComm, block_bytes: u64) -> bool {
    let layout = &comm.layout;
    comm.has_zero_copy()
        && block_bytes * u64::from(layout.ranks) >= FEWEST_ROWS * u64::from(layout.row_bytes)
}

/// Has the peers map the registered memory of a call on a direct path, unless they were asked before.
pub(super) async fn share_buffers(
    comm: &DeviceComm,
    call: &Call,
    details: &CollectiveCall,
    shared: &CommShared,
) {
    if !is_worthwhile(comm, call.block_bytes() as u64) {
        return;
    }
    let table = &comm.resources;
    let input = if is_allgather(details) { None } else { Some(call.input as u64) };
    for first_byte in
        input.into_iter().chain([call.output as u64]).map(|it| it..it.saturating_add(1))
    {
        for export in memory::exports_of(&first_byte) {
            if export.is_for_peers()
                && table.with_reg_table(|it, page| it.find(page, &export)).flatten().is_none()
                && export.verify(&export.range)
                && let Some(entry) =
                    table.with_reg_table(|it, page| it.add(page, &export)).flatten()
            {
                Box::pin(reg_offer::offer(shared, &export, entry)).await;
            }
        }
    }
}

fn find(comm: &DeviceComm, buffer: &Range<u64>, is_captured: bool) -> Option<RegRef> {
    if buffer.is_empty() {
        return Some(RegRef::default());
    }
    memory::exports_of(buffer).iter().find_map(|export| {
        // A replay makes no call in which rcx could find that the program has put other memory at
        // these addresses. With the setting, the user promises to deregister it first.
        let may_use = !is_captured || export.is_own || settings::is_one("NCCL_GRAPH_REGISTER");
        let start = comm.resources.with_reg_table(|table, page| table.find(page, export))??;
        (may_use && export.verify(buffer))
            .then_some(RegRef { offset: buffer.start - export.range.start, ..start })
    })
}
