//! NCCL- and RCCL-compatible collectives on host and device memory.

mod bootstrap;
mod call;
mod error;
pub mod launch;
mod log;
mod os;
pub mod progress;
mod settings;
mod signature;
pub mod topology;
mod wait;

pub use bootstrap::{Network, Rendezvous, UniqueId};
pub use call::{Call, CollectiveCall, Factor, Operation, Pieces, Reduction, Stream};
pub use error::{Error, ErrorKind, Result};
pub use rcx_algorithms::Collective;
pub use rcx_kernels::DataType;
pub use signature::Signature;
