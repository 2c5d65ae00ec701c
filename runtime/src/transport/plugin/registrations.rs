//! A plug-in connection's registrations of the callers' buffers. Each is stored in its buffer, and
//! ends with that or with the connection, whichever ends first.

use std::any::Any;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use super::library::{Object, Plugin};
use crate::base::log;
use crate::base::os::registered::HostRegion;
use crate::base::os::{lock, whole_pages};
use crate::transport::gpu_memory::GpuMemory;
use crate::transport::locked_memory::{Locked, may_lock};

/// A plug-in cannot be asked, so this goes by the kernel's release.
static COPIES_ON_FORK: LazyLock<bool> = LazyLock::new(|| {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let numbers =
        release.split(|it: char| !it.is_ascii_digit()).map_while(|it| it.parse::<u32>().ok());
    numbers.ge([5, 12])
});

type Pins = Mutex<Vec<Box<dyn Any + Send>>>;

pub(super) struct Registrations {
    plugin: Plugin,
    comm: Object,
    live: Mutex<Vec<Object>>,
}

struct Pin {
    owner: Weak<Registrations>,
    /// A refusal is remembered, since a registration can take long to fail.
    region: Result<Object, String>,
    _locked: Option<Locked>,
}

// SAFETY: a plug-in's objects are not tied to a thread.
unsafe impl Send for Registrations {}
// SAFETY: NCCL too registers and deregisters on one thread while another uses the connection.
unsafe impl Sync for Registrations {}
// SAFETY: a plug-in's objects are not tied to a thread.
unsafe impl Send for Pin {}

impl Registrations {
    /// # Safety
    /// The connection stays open until [`Self::end_all`] has returned, and nothing is registered
    /// after that.
    pub unsafe fn new(plugin: Plugin, comm: Object) -> Arc<Self> {
        Arc::new(Self { plugin, comm, live: Mutex::default() })
    }

    pub fn of_host(self: &Arc<Self>, buffer: &HostRegion) -> Result<Object, String> {
        self.find_or_add(&buffer.pins, buffer.addresses.len(), || {
            let pages = whole_pages(buffer.addresses.clone());
            // SAFETY: the connection is open, and the registration ends before the buffer.
            let register =
                || unsafe { self.plugin.register(self.comm, pages.start as _, pages.len()) };
            may_lock(buffer, *COPIES_ON_FORK).and_then(|()| register()).inspect_err(|cause| {
                log::info(format_args!(
                    "a buffer of {} bytes is copied: {cause}",
                    buffer.addresses.len()
                ))
            })
        })
    }

    pub fn of_gpu(self: &Arc<Self>, memory: &GpuMemory) -> Result<Object, String> {
        // SAFETY: the connection is open, and the registration ends before the memory.
        self.find_or_add(&memory.pins, 0, || unsafe { self.plugin.register_gpu(self.comm, memory) })
    }

    fn find_or_add(
        self: &Arc<Self>,
        pins: &Pins,
        locked_bytes: usize,
        register: impl FnOnce() -> Result<Object, String>,
    ) -> Result<Object, String> {
        let (mut pins, owner) = (lock(pins), Arc::downgrade(self));
        let mut all = pins.iter().filter_map(|it| it.downcast_ref::<Pin>());
        if let Some(known) = all.find(|it| it.owner.ptr_eq(&owner)) {
            return known.region.clone();
        }
        pins.retain(|it| it.downcast_ref::<Pin>().is_none_or(|it| it.owner.strong_count() > 0));
        let region = register().inspect(|&it| lock(&self.live).push(it));
        let _locked = region.is_ok().then(|| Locked::new(locked_bytes));
        pins.push(Box::new(Pin { owner, region: region.clone(), _locked }));
        region
    }

    pub fn end_all(&self) {
        // SAFETY: the connection is open, and each region leaves the list as it ends.
        lock(&self.live).drain(..).for_each(|it| unsafe { self.plugin.deregister(self.comm, it) });
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let (Some(owner), &Ok(region)) = (self.owner.upgrade(), &self.region) else { return };
        let mut live = lock(&owner.live);
        // A plug-in that caches registrations may have returned the same one several times.
        if let Some(index) = live.iter().position(|&it| it == region) {
            // SAFETY: the connection is open while the list has entries. A request would have kept
            // the buffer.
            unsafe { owner.plugin.deregister(owner.comm, live.swap_remove(index)) };
        }
    }
}
