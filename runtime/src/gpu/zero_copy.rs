//! Decides whether a rank offers a call's buffers to its peers. `kernels/device/zero_copy.h` has
//! the rest, and needs no agreement between the ranks.

use std::ops::Range;

use rcx_algorithms::Collective;
use rcx_kernels::gpu::layout::{Listed, Path, VECTOR, Work};

use super::batches::Footprint;
use super::memory::{self, Registration};
use super::open::Opened;
use crate::base::os::lock;
use crate::{CollectiveCall, Reduction};

/// Smaller calls would lose more to the offers than they gain, in rows of all ranks' blocks.
const FEWEST_ROWS: u64 = 1024;

/// Completes a work that has its shape. Only the bulk direct paths offer.
pub(super) fn offer(
    opened: &Opened,
    work: &mut Work,
    details: &CollectiveCall,
    footprint: &Footprint,
) {
    let geometry = &opened.geometry;
    // Peers apply no factor, divisor or bias of this rank's, and would overwrite what others read.
    let is_shareable = match (work.path, details.collective) {
        (Path::OneShot, Collective::AllReduce) => false,
        (Path::OneShot, Collective::AllToAll) => !footprint.overwrites_input(),
        (path, _) => matches!(path, Path::OneShot | Path::TwoShot),
    } && !matches!(details.reduction, Reduction::PreMulSum(_))
        && (u64::from(work.divisor) | work.bias) == 0;
    if geometry.has_zero_copy()
        && is_shareable
        && work.bytes * u64::from(geometry.ranks) >= FEWEST_ROWS * u64::from(geometry.row_bytes())
        && (work.input | work.output | work.bytes).is_multiple_of(VECTOR.into())
        && memory::has_exports()
        && let Some(input) = listed(opened, &footprint.reads[0])
        && let Some(output) =
            listed(opened, if work.path == Path::TwoShot { &footprint.writes } else { &(0..0) })
    {
        (work.listed, work.offers) = ([input, output], true);
    }
}

/// Lists the memory now, so that peers have mapped it by the time of its first call.
pub(super) fn announce(opened: &Opened, registration: &Registration) {
    if let (Some(listings), Some(commons)) =
        (opened.resources.listings.get(), &opened.resources.commons)
    {
        lock(listings).list(commons.contents(), registration.export());
        opened.resources.follow_listings();
    }
}

fn listed(opened: &Opened, buffer: &Range<u64>) -> Option<Listed> {
    if buffer.is_empty() {
        return Some(Listed::default());
    }
    let (listings, commons) =
        (opened.resources.listings.get()?, opened.resources.commons.as_ref()?);
    let export = memory::export_of(
        opened.gpu(),
        buffer.start as *const u8,
        (buffer.end - buffer.start) as usize,
    )?;
    let listed = lock(listings).list(commons.contents(), &export)?;
    Some(Listed { offset: buffer.start - export.allocation.start as u64, ..listed })
}
