//! NCCL- and RCCL-compatible collectives on host and device memory.

mod abi;
mod bootstrap;
mod call;
mod comm;
mod device;
mod error;
mod host;
pub mod launch;
mod limit;
mod lock_free;
mod log;
mod os;
mod profiler;
pub mod progress;
mod service;
mod settings;
mod signature;
pub mod topology;
mod transport;
mod wait;
mod watch;

pub use bootstrap::{Door, Network, Rendezvous, UniqueId};
pub use call::{Call, CollectiveCall, Factor, Operation, Pieces, Reduction, Stream};
pub use comm::{Communicator, Element, F8E4M3, F8E5M2, Pending, group};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use rcx_algorithms::{Algorithm, Collective, Memory, Request};
pub use rcx_kernels::DataType;
pub use signature::Signature;
