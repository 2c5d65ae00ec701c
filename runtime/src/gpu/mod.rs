//! The GPU executor: it sets up a rank's GPU, and enqueues calls on device memory. The kernel is in
//! `kernels/device`.

mod abort;
mod arena;
mod config;
mod conns;
mod executor;
mod fork;
mod freeing;
mod gpudirect;
mod gpudirect_proof;
mod launch_order;
mod launches;
mod locate;
mod memory;
mod node_page;
mod p2p;
mod peer_access;
mod peer_mappings;
mod pinned;
mod pinned_arenas;
mod plan_store;
mod plan_tables;
mod plans;
mod reg_offer;
mod reg_table;
mod region;
mod resources;
mod routes;
mod scratch;
mod setup;
mod slicing;
mod slot_pool;
mod status;
mod stream_order;
mod time_sliced;
mod timing;
mod user_buffers;
mod work;
mod zero_copy;

pub(crate) use executor::GpuExecutor;
pub(crate) use locate::locate;
pub use memory::Registration;
pub(crate) use memory::{allocate, free};
pub(crate) use setup::Allgather;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rcx_kernels::gpu;

use crate::{Error, ErrorKind, Result};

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
    /// If set, NCCL's numbers for 8-bit floats name the fnuz formats, as they do in RCCL.
    pub has_fnuz_floats: bool,
    /// Whether the last call with buffers ran on the CPU. A call without any runs in the same
    /// place.
    last_ran_on_host: Arc<AtomicBool>,
}

impl Gpu {
    /// Returns the calling thread's GPU, if the program uses one.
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
    pub(crate) fn register(&self, start: *const u8, bytes: usize) -> Option<Registration> {
        Registration::new(self.device, start, bytes, false)
    }

    pub fn ordinal(&self) -> i32 {
        self.device.ordinal() as i32
    }

    pub(crate) fn device(&self) -> gpu::Gpu {
        self.device
    }

    pub(crate) fn bus_id(&self) -> String {
        self.bus_id.clone()
    }
}
