//! NCCL- and RCCL-compatible collectives on host and device memory.

mod error;
pub mod topology;

pub use error::{Error, ErrorKind, Result};
pub use rcx_algorithms::Collective;
pub use rcx_kernels::DataType;
