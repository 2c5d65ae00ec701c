//! Allocates the device memory in which GPUDirect keeps a communicator's slots, and registers it
//! with the adapters before any connection depends on it.

use std::collections::HashMap;
use std::sync::Arc;

use rcx_kernels::gpu::{self, Gpu};

use super::user_buffers;
use crate::base::log;
use crate::proxy::Slots;
use crate::transport::{DriverCopies, GpuMemory, GpuRoute, Rails, Registered};

/// An allocation takes whole pages of 2 MiB, so the slots of peers that need less than this share
/// one. Such slots belong to ranks with many peers, and come in multiples of 512 KiB.
const SMALL_BYTES: usize = 4 << 20;
const SMALL_PER_ALLOCATION: usize = 4;
/// For each direction. It is enough for 256 of the smallest sets, and the others use pinned memory.
const MOST_IN_SMALL_SLOTS: usize = 128 << 20;

/// Slots can share an allocation if all of this is equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct SlotKind {
    pub bytes: usize,
    pub is_send: bool,
    pub adapters: Vec<usize>,
}

pub(super) struct SlotPool {
    gpu: Gpu,
    pub route: GpuRoute,
    pub driver: Arc<DriverCopies>,
    unused: HashMap<SlotKind, Vec<Slots>>,
    registrations: Vec<Registered>,
    budget: Budget,
    /// What failed to be registered cannot be freed while kernels run, so there is no second try.
    has_failed: bool,
    pub bytes: usize,
}

/// The bytes allocated for small slots: of receives, and of sends.
#[derive(Default)]
struct Budget([usize; 2]);

impl Budget {
    /// Returns the size of the next allocation for such slots, unless they have had their share.
    fn take(&mut self, bytes: usize, is_send: bool) -> Option<usize> {
        if bytes >= SMALL_BYTES {
            return Some(bytes);
        }
        let (taken, bytes) = (&mut self.0[usize::from(is_send)], SMALL_PER_ALLOCATION * bytes);
        (*taken + bytes <= MOST_IN_SMALL_SLOTS).then(|| *taken += bytes).map(|()| bytes)
    }
}

impl SlotPool {
    pub fn new(gpu: Gpu, route: GpuRoute) -> gpu::Result<Self> {
        let driver = DriverCopies::new(gpu)?;
        let (unused, registrations, budget) = Default::default();
        Ok(Self { gpu, route, driver, unused, registrations, budget, has_failed: false, bytes: 0 })
    }

    /// Returns `None` if the slots must be in pinned memory.
    pub async fn take(&mut self, rails: &dyn Rails, kind: SlotKind) -> Option<Slots> {
        let unused = self.unused.get_mut(&kind).and_then(Vec::pop);
        if unused.is_some() || self.has_failed {
            return unused;
        }
        let bytes = self.budget.take(kind.bytes, kind.is_send)?;
        let memory = self.allocate(rails, &kind, bytes).await.inspect_err(|cause| {
            self.has_failed = true;
            log::warn_once(format_args!(
                "{cause}. Some of its network data passes through pinned memory instead"
            ));
        });
        let memory = memory.ok()?;
        let slots = |index| Slots::OnGpu(Arc::clone(&memory), index * kind.bytes);
        let all = Vec::from_iter((0..memory.bytes() / kind.bytes).map(slots));
        self.unused.entry(kind).insert_entry(all).into_mut().pop()
    }

    async fn allocate(
        &mut self,
        rails: &dyn Rails,
        kind: &SlotKind,
        bytes: usize,
    ) -> Result<Arc<GpuMemory>, String> {
        let driver = Some(Arc::clone(&self.driver));
        let memory = GpuMemory::allocate(self.gpu, bytes, self.route.clone(), driver)
            .map_err(|it| it.to_string())?;
        user_buffers::sweep();
        let mut registrations = Vec::new();
        for &adapter in &kind.adapters {
            let registered = rails.register_gpu(adapter, &memory, kind.is_send).await;
            registrations.push(registered.map_err(|cause| {
                let (adapter, gpu) = (rails.adapter_name(adapter), self.gpu.ordinal());
                format!(
                    "{adapter} takes no more of GPU {gpu}'s memory, as when BAR1 is full: {cause}"
                )
            })?);
        }
        self.registrations.extend(registrations);
        self.bytes += memory.bytes();
        Ok(memory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::channel::{Lane, NetFifoShape};

    fn bytes(ctas: u32, slot_kib: u32) -> usize {
        let (slot_bytes, lane) = (slot_kib << 10, Lane::Direct);
        NetFifoShape { ctas, depth: 4, slot_bytes, stripes: 1, is_ll: false, lane }.gpu_bytes()
    }

    #[test]
    fn slots_fill_whole_pages_and_many_peers_get_a_bounded_share() {
        assert_eq!([bytes(16, 256), bytes(8, 128), bytes(1, 128)], [16 << 20, 4 << 20, 512 << 10]);
        let mut budget = Budget::default();
        let taken = Vec::from_iter((0..1024).filter_map(|_| budget.take(bytes(1, 128), true)));
        assert_eq!(taken, [2 << 20; 64]);
        assert_eq!(budget.take(bytes(1, 128), false), Some(2 << 20));
        assert_eq!(budget.take(bytes(16, 256), true), Some(16 << 20));
    }
}
