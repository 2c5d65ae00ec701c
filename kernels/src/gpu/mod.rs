//! GPUs: the driver, which is loaded at run time, and the kernel that runs on them.
//!
//! ```no_run
//! # fn main() -> rcx_kernels::gpu::Result<()> {
//! let gpu = rcx_kernels::gpu::Gpu::select(0)?;
//! let (buffer, stream) = (gpu.allocate(4)?, gpu.stream()?);
//! buffer.upload(0, &[1, 2, 3, 4], &stream)?;
//! # Ok(())
//! # }
//! ```

pub mod abi;
mod device;
mod driver;
mod hip;
mod image;
mod kernel;
mod loading;
mod memory;
mod rdma;
mod sharing;
mod stream;
mod vmm;

pub use device::{Entered, Gpu, wrap_releases};
pub use driver::{Error, Result, Vendor};
pub use kernel::Kernel;
pub use loading::{is_driver_known, look_for_driver};
pub use memory::{Buffer, MemoryKind, Pinned};
pub use sharing::{Allocation, Export, Imported, IpcHandle};
pub use stream::{Event, Stream, StreamRef};
pub use vmm::Segment;
