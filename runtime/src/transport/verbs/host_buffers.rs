//! Registers the callers' host buffers with adapters, so that messages need no copy.
//!
//! A buffer is registered with an adapter at its first use there, and the registration is stored
//! in its [`HostRegion`], so that both end together.

use std::sync::Arc;

use super::abi::{self, Functions, Remote, Sge};
use super::device::{Device, Region};
use super::queue_pair::QueuePair;
use super::{Adapters, Route};
use crate::base::log;
use crate::base::os::lock;
use crate::base::os::registered::HostRegion;
use crate::transport::locked_memory::{Locked, may_lock};

/// An address in a caller's buffer.
pub(super) struct InBuffer {
    pub region: Arc<HostRegion>,
    pub address: usize,
}

/// One adapter's registration of a buffer, or `None` if the buffer is to be copied.
struct Pin {
    device: Arc<Device>,
    access: u32,
    region: Option<Arc<Region>>,
}

/// After a change of rails, these register the buffer with the new adapter.
impl InBuffer {
    pub fn source(
        &self,
        pair: &QueuePair,
        bytes: usize,
        adapters: &Adapters,
    ) -> Result<Sge, String> {
        let offset = self.address - self.region.addresses.start;
        Ok(pin(&self.region, &pair.rail.device, 0, adapters)?.local(&(offset..offset + bytes)))
    }

    pub fn target(
        &self,
        pair: &QueuePair,
        access: u32,
        adapters: &Adapters,
    ) -> Result<Remote, String> {
        let start = pin(&self.region, &pair.rail.device, access, adapters)?.remote();
        Ok(Remote { remote_addr: self.address as u64, ..start })
    }
}

/// Returns whether the route's adapter can use the buffer. A refusal is remembered, since a
/// registration can take long to fail.
pub(super) fn try_pin(
    buffer: &HostRegion,
    route: &Route,
    access: u32,
    adapters: &Adapters,
) -> bool {
    let Route::Rail(QueuePair { rail, .. }) = route else { return false };
    if let Some(known) = known(buffer, &rail.device, access) {
        return known.is_some();
    }
    let bytes = buffer.addresses.len();
    let outcome = may_lock(buffer, adapters.copies_on_fork)
        .and_then(|()| pin(buffer, &rail.device, access, adapters));
    if let Err(cause) = &outcome {
        if adapters.config.is_verbose {
            let port = rail.port.name();
            log::line(format_args!("a buffer of {bytes} bytes is copied for {port}: {cause}"));
        }
        let device = Arc::clone(&rail.device);
        lock(&buffer.pins).push(Box::new(Pin { device, access, region: None }));
    }
    outcome.is_ok()
}

/// Returns the last outcome for this adapter.
fn known(buffer: &HostRegion, device: &Arc<Device>, access: u32) -> Option<Option<Arc<Region>>> {
    let pins = lock(&buffer.pins);
    let mut own = pins.iter().filter_map(|it| it.downcast_ref::<Pin>());
    own.rfind(|it| Arc::ptr_eq(&it.device, device) && it.access == access)
        .map(|it| it.region.clone())
}

fn pin(
    buffer: &HostRegion,
    device: &Arc<Device>,
    access: u32,
    adapters: &Adapters,
) -> Result<Arc<Region>, String> {
    if let Some(Some(region)) = known(buffer, device, access) {
        return Ok(region);
    }
    let (start, bytes) = (buffer.addresses.start as u64, buffer.addresses.len());
    let is_relaxed = adapters.config.has_relaxed_ordering;
    let flags = access | if is_relaxed { abi::ACCESS_RELAXED_ORDERING } else { 0 };
    let region =
        device.register_range(Arc::new(Locked::new(bytes)), (start, bytes), None, flags)?;
    let pin = Pin { device: Arc::clone(device), access, region: Some(Arc::clone(&region)) };
    lock(&buffer.pins).push(Box::new(pin));
    Ok(region)
}

/// Returns whether the kernel gives a forked child a copy of registered pages. Where it does not, a
/// fork would make them copy-on-write under the adapter, so libibverbs must hide them from children.
pub(super) fn prepare_for_fork(verbs: &Functions) -> bool {
    // SAFETY: neither call has preconditions. The second fails only if another library has already
    // registered memory.
    unsafe {
        let copies = verbs.is_fork_initialized.is_some_and(|it| it() == abi::FORK_UNNEEDED);
        if !copies {
            (verbs.fork_init)();
        }
        copies
    }
}
