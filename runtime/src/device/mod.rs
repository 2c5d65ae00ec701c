//! Enqueues calls on device memory. `kernels/device` holds the other side.

mod batches;
mod geometry;
mod launch;
mod locate;
mod messages;
mod open;
mod order;
mod program;
mod relay;
mod resources;
mod store;
mod tables;
mod watch;
mod work;

pub(crate) use locate::locate;
pub(crate) use relay::{Relay, Relayed};

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rcx_kernels::gpu::{self, Buffer};

use crate::comm::{Exchange, Scheduled};
use crate::os::lock;
use crate::service::{KernelWatch, Station};
use crate::{Error, ErrorKind, Result, log, wait};
use launch::Launcher;
use open::Failure;
use watch::Watch;

const POLL: Duration = Duration::from_micros(200);
/// For kernels to leave after an abort. Those that have not even started are not waited for.
const TIME_TO_LEAVE: Duration = Duration::from_millis(500);

static ALLOCATIONS: Mutex<BTreeMap<usize, Buffer>> = Mutex::new(BTreeMap::new());

impl From<gpu::Error> for Error {
    fn from(error: gpu::Error) -> Self {
        Self::new(ErrorKind::Device, error.to_string())
    }
}

/// The GPU of a communicator's rank.
#[derive(Clone)]
pub(crate) struct Gpu {
    device: gpu::Gpu,
    bus_id: String,
    /// Then NCCL's numbers for 8-bit floats name the fnuz formats, as they do in RCCL.
    pub(crate) has_fnuz_floats: bool,
    /// Where the last call with buffers ran. One without any follows it.
    last_ran_on_host: Arc<AtomicBool>,
}

impl Gpu {
    /// The calling thread's, if the program uses one.
    pub(crate) fn current() -> Result<Option<Self>> {
        let device = gpu::Gpu::current();
        if device.is_none() {
            locate::note_no_gpu();
        }
        device.map(Self::new).transpose()
    }

    /// For `ncclCommInitAll`. `None` on a machine without GPUs.
    pub(crate) fn with_ordinal(ordinal: i32) -> Result<Option<Self>> {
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

    pub(crate) fn ordinal(&self) -> i32 {
        self.device.ordinal() as i32
    }

    pub(crate) fn bus_id(&self) -> String {
        self.bus_id.clone()
    }
}

/// Memory on the calling thread's GPU, if it has one.
pub(crate) fn allocate(bytes: usize) -> Result<Option<*mut u8>> {
    let Some(gpu) = gpu::Gpu::current() else { return Ok(None) };
    let buffer = gpu.allocate(bytes)?;
    let start = buffer.as_ptr();
    lock(&ALLOCATIONS).insert(start as usize, buffer);
    Ok(Some(start))
}

/// False if `allocate` did not return `start`.
pub(crate) fn free(start: *mut u8) -> Result<bool> {
    let buffer = lock(&ALLOCATIONS).remove(&(start as usize));
    Ok(buffer.is_some())
}

/// How a communicator serves device memory.
pub(crate) enum Access {
    Kernels(Box<DeviceExecutor>),
    Relay(Relay),
}

pub(crate) struct DeviceExecutor {
    launcher: Launcher,
    watch: Arc<Watch>,
}

impl DeviceExecutor {
    /// All ranks call it together, at init.
    pub(crate) async fn open(
        gpu: &Gpu,
        station: &Arc<Station>,
        exchange: &mut Exchange<'_>,
        most_blocks: Option<u32>,
    ) -> Result<Access> {
        let roster = station.roster();
        let opened = match open::open(gpu.device, roster, exchange, most_blocks).await {
            Ok(opened) => opened,
            Err(Failure::Unavailable(reason)) => {
                return Relay::new(gpu.device, reason, roster.rank).map(Access::Relay);
            }
            Err(Failure::Broken(error)) => return Err(error),
        };
        if roster.rank == 0 {
            let (blocks, bytes) = (opened.geometry.blocks, opened.geometry.arena_bytes);
            log::info(format_args!(
                "each rank uses up to {blocks} GPU blocks and {} MiB",
                bytes >> 20
            ));
        }
        let watch = Arc::new(Watch::new(opened.resources.clone(), roster.rank, roster.size()));
        let launcher = Launcher::new(opened, roster.rank, roster.layout.clone())?;
        station.watch_kernels(Arc::clone(&watch) as Arc<dyn KernelWatch>);
        Ok(Access::Kernels(Box::new(Self { launcher, watch })))
    }

    pub(crate) fn has_direct_paths(&self) -> bool {
        self.launcher.opened.geometry.has_direct_paths()
    }

    /// Enqueues one communicator's part of a group, in order.
    ///
    /// # Safety
    /// The calls are validated, and their buffers stay valid until their streams have run them.
    pub(crate) unsafe fn launch(
        &mut self,
        calls: &[Scheduled<'_>],
        station: &Station,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.launcher.launch(calls, &station.recorder) }
    }

    /// Waits until all that was enqueued has finished.
    pub(crate) async fn drain(&mut self) -> Result<()> {
        while !self.launcher.opened.resources.last_launch.is_reached()? {
            wait::sleep(POLL).await;
        }
        self.launcher.opened.resources.was_drained.store(true, Ordering::Relaxed);
        Ok(())
    }
}

impl Drop for DeviceExecutor {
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
