//! NCCL- and RCCL-compatible collectives on host and device memory.

mod base;
mod bootstrap;
mod comm;
mod control;
mod cpu;
mod gpu;
mod proxy;
pub mod raw;
pub mod recorder;
pub mod topology;
mod transport;
mod types;

pub use base::error::{Error, ErrorKind, Result};
pub use base::settings::{SocketConfig, nccl_setting, range};
pub use base::timeout::Timeout;
#[cfg(any(test, feature = "simulation"))]
pub use bootstrap::simulation;
pub use bootstrap::{ProbeListener, Rendezvous, UniqueId, own_addresses, pm};
pub use comm::{
    CommConfig, Communicator, DeviceBuffer, Direction, Element, F8E4M3, F8E5M2, HostBuffer,
    InFlight, Message, Pending, PendingInit, Received, estimate_group, group, start,
};
pub use control::JoinAggregator;
pub use gpu::Registration;
pub use half::{bf16, f16};
pub use rcx_algorithms::{Algorithm, Collective, FileAlgorithm, Memory, Request};
pub use rcx_kernels::DataType;
pub use transport::verbs_ports;
pub use types::call::{Call, CollectiveCall, Factor, Operation, Pieces, Reduction, Stream};
pub use types::signature::Signature;
