//! The control plane: the peer table, connection set-up, the watchdog, the error broadcast and the
//! check at finalize.
//!
//! One service thread serves all communicators of the process. It accepts peers' connections,
//! answers their requests, and probes the peers of long waits. [`CommShared`] is what it shares
//! with the threads that make calls.

mod abort;
mod aggregator;
mod call_checker;
mod call_ctx;
mod connector;
mod finalize;
mod gpu_connector;
mod id_exchange;
mod peer_infos;
mod peer_table;
mod request;
mod server;
mod service;
mod shared;
mod wait_tracker;
mod watchdog;

pub use aggregator::JoinAggregator;
pub(crate) use aggregator::join;
pub(crate) use call_ctx::CallCtx;
pub(crate) use peer_infos::{NetOffer, PeerInfo};
pub(crate) use peer_table::PeerTable;
pub(crate) use service::ServiceRegistration;
pub(crate) use shared::CommShared;
pub(crate) use wait_tracker::{FailedCalls, KernelReport, KernelStatus, PendingPeer, WaitState};
