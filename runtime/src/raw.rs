//! The layer under [`Communicator`](crate::Communicator), on which `rcx-capi` builds the C ABI.
//!
//! C programs hold a communicator before its init has ended, and build a group one call at a time,
//! so they need these parts separately. Any release may change this module.
//!
//! A [`Comm`] is made with [`Comm::new`] and initialised by a [`GroupOp::Init`]. A call is checked
//! by [`Comm::prepare`], and run by [`Comm::run_alone`] or [`run_group`].

pub use crate::base::os::registered::HostRegistration;
pub use crate::base::os::{forks, lock};
pub use crate::bootstrap::{InitArgs, fingerprint};
pub use crate::comm::{Comm, Config, GroupOp, InitKind, Prepared, estimate, run_group};
pub use crate::gpu::{Gpu, Registration};

/// Returns this process's place in the next communicator of all the job's ranks.
pub fn world() -> crate::Result<InitArgs> {
    crate::bootstrap::pm::world()
}

/// The library's lines on stderr.
pub mod log {
    pub use crate::base::log::{failure, info, warn, warn_once};
}

/// Settings by name.
pub mod settings {
    pub use crate::base::settings::{
        max_ctas, parsed, path, preferences, stands_in_for_vendor, text,
    };
}

/// The allocator behind `ncclMemAlloc`.
pub mod memory {
    use crate::base::os::buffers;
    use crate::{Result, gpu};

    /// Allocates on the calling thread's GPU, or on the host if it has none. `bytes` is not 0.
    pub fn allocate(bytes: usize) -> Result<*mut u8> {
        gpu::allocate(bytes)?.map_or_else(|| buffers::allocate(bytes), Ok)
    }

    /// Returns false if `start` did not come from [`allocate`], or was freed before.
    ///
    /// # Safety
    /// Nothing uses the buffer afterwards.
    pub unsafe fn free(start: *mut u8) -> bool {
        buffers::free(start) || gpu::free(start)
    }
}

/// The rank's side of the recorder page, for recording another library's calls.
pub mod recording {
    use crate::Result;
    use crate::bootstrap::pm;
    pub use crate::recorder::call_history::{CallHistory, PEER_SLOTS};
    pub use crate::recorder::mapping::Mapping;
    pub use crate::recorder::writer::Recorder;

    /// Returns this rank's page, or `None` unless `rcx run` started the process.
    pub fn page() -> Result<Option<&'static Mapping>> {
        Ok(pm::attach()?.map(|reply| &reply.page))
    }
}
