//! Enqueues calls on device memory. `kernels/device` holds the other side.

mod batches;
mod commons;
mod ferry;
mod fusion;
mod geometry;
mod launch;
mod listings;
mod locate;
mod memory;
mod messages;
mod open;
mod order;
mod page;
mod parking;
mod program;
mod programs;
mod resources;
mod spare;
mod store;
mod tables;
mod terms;
mod watch;
mod work;
mod zero_copy;

pub(crate) use locate::locate;
pub use memory::Registration;
pub(crate) use memory::{allocate, free};

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rcx_algorithms::Memory;
use rcx_kernels::gpu;

use crate::base::{log, wait};
use crate::comm::{BootstrapColl, Scheduled};
use crate::control::{CommShared, KernelStatus};
use crate::{Error, ErrorKind, Result};
use ferry::Ferry;
use launch::Launcher;
use open::Failure;
use watch::Watch;

const POLL: Duration = Duration::from_micros(200);
/// For kernels to leave after an abort. Those that have not even started are not waited for.
const TIME_TO_LEAVE: Duration = Duration::from_millis(500);

impl From<gpu::Error> for Error {
    fn from(error: gpu::Error) -> Self {
        Self::new(ErrorKind::Device, error.to_string())
    }
}

/// The GPU of a communicator's rank.
#[derive(Clone)]
pub struct Gpu {
    device: gpu::Gpu,
    bus_id: String,
    /// Then NCCL's numbers for 8-bit floats name the fnuz formats, as they do in RCCL.
    pub has_fnuz_floats: bool,
    /// Where the last call with buffers ran. One without any follows it.
    last_ran_on_host: Arc<AtomicBool>,
}

impl Gpu {
    /// The calling thread's, if the program uses one.
    pub fn current() -> Result<Option<Self>> {
        let device = gpu::Gpu::current();
        if device.is_none() {
            locate::note_no_gpu();
        }
        device.map(Self::new).transpose()
    }

    /// For `ncclCommInitAll`. `None` on a machine without GPUs.
    pub fn with_ordinal(ordinal: i32) -> Result<Option<Self>> {
        let count = gpu::Gpu::count().unwrap_or(0);
        match u32::try_from(ordinal) {
            _ if count == 0 => Ok(None),
            Ok(ordinal) if ordinal < count => Self::new(gpu::Gpu::open(ordinal)?).map(Some),
            _ => Err(Error::argument(format!("there is no GPU {ordinal}; use 0 to {}", count - 1))),
        }
    }

    fn new(device: gpu::Gpu) -> Result<Self> {
        let (bus_id, has_fnuz_floats) = (device.bus_id()?, device.has_fnuz_floats()?);
        Ok(Self { device, bus_id, has_fnuz_floats, last_ran_on_host: Arc::default() })
    }

    /// `None` for memory that cannot be shared, which calls then stage like any other.
    pub(crate) fn register(&self, address: *const u8) -> Option<Registration> {
        Registration::new(self.device, address)
    }

    pub fn ordinal(&self) -> i32 {
        self.device.ordinal() as i32
    }

    pub(crate) fn bus_id(&self) -> String {
        self.bus_id.clone()
    }
}

pub(crate) struct GpuExecutor {
    launcher: Launcher,
    watch: Arc<Watch>,
}

impl GpuExecutor {
    /// All ranks call it together, at init. The inner error is the same on all of them, and leaves
    /// the communicator usable for host memory.
    pub(crate) async fn open(
        gpu: &Gpu,
        shared: &Arc<CommShared>,
        exchange: &mut BootstrapColl<'_>,
        most_blocks: Option<u32>,
    ) -> Result<Result<Self>> {
        let opened = match open::open(gpu.device, shared, exchange, most_blocks).await {
            Ok(opened) => opened,
            Err(Failure::Unavailable(reason)) => {
                return Ok(Err(Error::new(ErrorKind::Device, reason)));
            }
            Err(Failure::Broken(error)) => return Err(error),
        };
        let peers = shared.peers();
        if peers.rank == 0 {
            log::info(format_args!("{}", opened.geometry));
        }
        let ferry = if opened.ferries() { Some(Ferry::open(&opened, shared).await?) } else { None };
        let watch = Arc::new(Watch::new(&opened));
        let launcher = Launcher::new(opened, ferry, peers.nodes.clone())?;
        shared.attach_kernels(Arc::clone(&watch) as Arc<dyn KernelStatus>);
        Ok(Ok(Self { launcher, watch }))
    }

    /// The memory in which algorithms run, and whether it has direct paths.
    pub(crate) fn medium(&self) -> (Memory, bool) {
        match &self.launcher.ferry {
            Some(ferry) => (Memory::Host, ferry.has_direct_paths),
            None => (Memory::Device, self.launcher.opened.geometry.has_direct_paths()),
        }
    }

    pub(crate) fn arena_bytes(&self) -> usize {
        self.launcher.opened.resources.arena.bytes()
    }

    pub(crate) fn announce(&self, registration: &Registration) {
        zero_copy::announce(&self.launcher.opened, registration);
    }

    /// A peer that has had no room for all that was sent to it, after [`Self::drain`].
    pub(crate) fn unsent_to(&self) -> Option<u32> {
        self.launcher.ferry.as_ref()?.unsent_to()
    }

    /// Enqueues one communicator's part of a group, in order.
    ///
    /// # Safety
    /// The calls are validated, and their buffers stay valid until their streams have run them.
    pub(crate) unsafe fn launch(
        &mut self,
        calls: &[Scheduled<'_>],
        shared: &CommShared,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.launcher.launch(calls, &shared.recorder) }
    }

    /// Waits until all that was enqueued has finished.
    pub(crate) async fn drain(&mut self) -> Result<()> {
        let resources = &self.launcher.opened.resources;
        while !resources.progress.is_finished(resources.status())? {
            wait::sleep(POLL).await;
        }
        resources.was_drained.store(true, Ordering::Relaxed);
        let call = resources.status().last_zero_copy.swap(0, Ordering::Relaxed);
        if call > 0 && self.launcher.opened.rank == 0 {
            log::info(format_args!("call {call} was the last to take the zero-copy path"));
        }
        Ok(())
    }
}

impl Drop for GpuExecutor {
    fn drop(&mut self) {
        let opened = &self.launcher.opened;
        self.watch.abort();
        let deadline = Instant::now() + TIME_TO_LEAVE;
        while !opened.resources.is_idle() && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        self.watch.detach();
    }
}
