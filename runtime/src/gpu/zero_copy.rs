//! Decides whether a rank lets its peers use a call's buffers. `kernels/device/coll/zero_copy.h`
//! has the rest, and needs no agreement between the ranks.

use std::ops::Range;

use rcx_algorithms::Collective;
use rcx_kernels::gpu::abi::{DevWork, Path, RegRef, VECTOR};

use super::launches::Footprint;
use super::memory::{self, Registration};
use super::setup::DeviceComm;
use crate::base::os::lock;
use crate::{CollectiveCall, Reduction};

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
) {
    let layout = &comm.layout;
    // Peers apply no factor, divisor or bias of this rank's, and would overwrite what others read.
    let is_shareable = match (work.path, details.collective) {
        (Path::OneShot, Collective::AllReduce) => false,
        (Path::OneShot, Collective::AllToAll) => !footprint.overwrites_input(),
        (path, _) => matches!(path, Path::OneShot | Path::TwoShot),
    } && !matches!(details.reduction, Reduction::PreMulSum(_))
        && (u64::from(work.divisor) | work.bias) == 0;
    if comm.has_zero_copy()
        && is_shareable
        && work.bytes * u64::from(layout.ranks) >= FEWEST_ROWS * u64::from(layout.row_bytes)
        && (work.input | work.output | work.bytes).is_multiple_of(VECTOR.into())
        && memory::has_exports()
        && let Some(input) = find(comm, &footprint.reads[0])
        && let Some(output) =
            find(comm, if work.path == Path::TwoShot { &footprint.writes } else { &(0..0) })
    {
        (work.registered, work.is_registered) = ([input, output], true);
    }
}

/// Publishes the memory now, so that peers have mapped it by the time of its first call.
pub(super) fn publish(comm: &DeviceComm, registration: &Registration) {
    if let (Some(reg_table), Some(node_page)) =
        (comm.resources.reg_table.get(), &comm.resources.node_page)
    {
        lock(reg_table).publish(node_page.contents(), registration.export());
        comm.resources.follow_registrations();
    }
}

fn find(comm: &DeviceComm, buffer: &Range<u64>) -> Option<RegRef> {
    if buffer.is_empty() {
        return Some(RegRef::default());
    }
    let (reg_table, node_page) =
        (comm.resources.reg_table.get()?, comm.resources.node_page.as_ref()?);
    let export = memory::export_of(
        comm.gpu(),
        buffer.start as *const u8,
        (buffer.end - buffer.start) as usize,
    )?;
    let found = lock(reg_table).publish(node_page.contents(), &export)?;
    Some(RegRef { offset: buffer.start - export.allocation.start as u64, ..found })
}
