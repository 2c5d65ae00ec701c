//! The program's GPU allocations that adapters have registered, for large sends and receives.
//!
//! A registration may keep freed memory from other uses, and the driver tells of no free. So only
//! what the program has registered or has from `ncclMemAlloc` qualifies, and a thread looks for what
//! it frees without deregistering. Allocations are known by the driver's buffer ID, which each call
//! looks up, so an address that is freed and used again gets a new registration.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use rcx_kernels::gpu::{Allocation, Gpu};

use super::memory::{self, Export};
use crate::base::log;
use crate::base::os::{forks, lock, spawn_thread};
use crate::proxy::UserBuffer;
use crate::transport::{DriverCopies, GpuMemory, GpuRoute, Rails};

const SWEEP_PERIOD: Duration = Duration::from_millis(50);
/// Each may hold a descriptor.
const MOST_ENTRIES: usize = 256;

/// It serves all communicators, since a plug-in's cache of registrations does too: that goes by
/// address, and must lose a freed allocation before it gets the next one there.
static TABLE: Mutex<Table> = Mutex::new(Table { entries: Vec::new(), sweeper: Sweeper::None });

struct Table {
    entries: Vec<Entry>,
    sweeper: Sweeper,
}

#[derive(PartialEq, Eq)]
enum Sweeper {
    None,
    Running,
    /// The process is exiting, so the driver and a plug-in may be gone.
    Stopped,
}

struct Entry {
    /// Stands for the communicator.
    owner: Arc<DriverCopies>,
    gpu: Gpu,
    allocation: Allocation,
    /// `None` if the driver does not export it.
    buffer: Option<Arc<UserBuffer>>,
    /// The program's registration.
    export: Weak<Export>,
}

impl Entry {
    fn is_wanted(&self) -> bool {
        let is_in_use = self.export.upgrade().is_some_and(|it| !it.has_ended());
        let Allocation { start, id, .. } = self.allocation;
        is_in_use && self.gpu.allocation_of(start as *const u8).is_some_and(|it| it.id == id)
    }
}

/// Ends the registrations of what has been freed or deregistered. Call it between allocating GPU
/// memory and registering that, since a plug-in would return an old registration of its addresses.
pub(super) fn sweep() {
    lock(&TABLE).entries.retain(Entry::is_wanted);
}

impl Table {
    /// Returns whether the thread runs. It ends with the last entry.
    fn start_sweeper(&mut self) -> bool {
        static AT_EXIT: Once = Once::new();
        static FORKS: AtomicU32 = AtomicU32::new(0);
        extern "C" fn stop() {
            // In a forked child, the lock may have been taken by a thread that is gone.
            if FORKS.load(Relaxed) == forks() {
                lock(&TABLE).sweeper = Sweeper::Stopped;
            }
        }
        AT_EXIT.call_once(|| {
            FORKS.store(forks(), Relaxed);
            // SAFETY: the handler is a plain function of a library that is never unloaded.
            unsafe { libc::atexit(stop) };
        });
        let run = || {
            loop {
                std::thread::sleep(SWEEP_PERIOD);
                let mut table = lock(&TABLE);
                if table.sweeper == Sweeper::Stopped {
                    return;
                }
                table.entries.retain(Entry::is_wanted);
                if table.entries.is_empty() {
                    return table.sweeper = Sweeper::None;
                }
            }
        };
        if self.sweeper == Sweeper::None && spawn_thread("rcx/buffers", run).is_ok() {
            self.sweeper = Sweeper::Running;
        }
        self.sweeper == Sweeper::Running
    }
}

/// One communicator's part of the table.
pub(super) struct UserBuffers {
    pub gpu: Gpu,
    pub route: GpuRoute,
    pub driver: Arc<DriverCopies>,
}

impl UserBuffers {
    /// Registers the allocation that holds a message with these adapters, if it can.
    pub async fn register(
        &self,
        rails: &dyn Rails,
        addresses: Range<usize>,
        adapters: &[usize],
        is_send: bool,
    ) {
        let Some(buffer) = self.find_or_add(addresses) else { return };
        for &adapter in adapters {
            if lock(&buffer.registrations).iter().any(|it| it.0 == (adapter, is_send)) {
                continue;
            }
            let registered = rails.register_gpu(adapter, &buffer.memory, is_send).await;
            let registered = registered.inspect_err(|cause| {
                let (bytes, adapter) = (buffer.memory.bytes(), rails.adapter_name(adapter));
                log::info(format_args!(
                    "a GPU buffer of {bytes} bytes is copied for {adapter}: {cause}"
                ));
            });
            lock(&buffer.registrations).push(((adapter, is_send), registered.ok()));
        }
    }

    /// Returns the buffer that holds a message, if all of these adapters have registered it.
    pub fn registered(
        &self,
        addresses: Range<usize>,
        adapters: &[usize],
        is_send: bool,
    ) -> Option<Arc<UserBuffer>> {
        let allocation = memory::allocation_for_rdma(self.gpu, addresses)?;
        let buffer = self.entry(&mut lock(&TABLE), allocation)?.buffer.clone()?;
        let has = |&adapter: &usize| {
            lock(&buffer.registrations)
                .iter()
                .any(|it| it.0 == (adapter, is_send) && it.1.is_some())
        };
        adapters.iter().all(has).then_some(buffer)
    }

    fn entry<'a>(&self, table: &'a mut Table, allocation: Allocation) -> Option<&'a mut Entry> {
        let mut own = table.entries.iter_mut().filter(|it| Arc::ptr_eq(&it.owner, &self.driver));
        own.find(|it| it.allocation == allocation)
    }

    fn find_or_add(&self, addresses: Range<usize>) -> Option<Arc<UserBuffer>> {
        let (gpu, allocation) =
            (self.gpu, memory::allocation_for_rdma(self.gpu, addresses.clone())?);
        let export = memory::export_of(&addresses)?;
        let (export, mut table) = (Arc::downgrade(&export), lock(&TABLE));
        if let Some(entry) = self.entry(&mut table, allocation) {
            entry.export = export;
            return entry.buffer.clone();
        }
        let end = |it: &Allocation| it.start + it.bytes;
        table.entries.retain(|Entry { allocation: it, .. }| {
            *it == allocation || end(it) <= allocation.start || end(&allocation) <= it.start
        });
        if table.entries.len() >= MOST_ENTRIES {
            return None;
        }
        let owner = table.start_sweeper().then(|| Arc::clone(&self.driver))?;
        let memory = GpuMemory::of_program(gpu, allocation, self.route.clone(), Arc::clone(&owner));
        let buffer = memory
            .inspect_err(|cause| log::info(format_args!("a GPU buffer is copied: {cause}")))
            .ok()
            .map(|memory| Arc::new(UserBuffer { registrations: Mutex::default(), memory }));
        table.entries.push(Entry { owner, gpu, allocation, buffer: buffer.clone(), export });
        buffer
    }
}

impl Drop for UserBuffers {
    fn drop(&mut self) {
        lock(&TABLE).entries.retain(|it| !Arc::ptr_eq(&it.owner, &self.driver));
    }
}
