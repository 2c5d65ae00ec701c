//! The requests that one rank sends to another's service thread. `server.rs` answers them.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::PeerTable;
use super::finalize::FinalizeSummary;
use crate::bootstrap::{ControlSocket, Table};
use crate::types::channel::{ChannelId, NetFifoId, Traffic};
use crate::{Error, Signature};

/// How long to wait for an answer that is not essential. A stopped peer never gives one.
pub(super) const TIME_TO_ANSWER: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Opens a channel, on the shared memory whose descriptor follows or else on this socket.
    Connect { from: u32, channel: ChannelId, has_file: bool },
    /// Both ends then open the CPU executor's connection over the communicator's RDMA transport.
    ConnectNet { from: u32, channel: ChannelId },
    /// The answer is a handle for each of the FIFOs' connections, which the caller then connects.
    Listen { from: u32, id: NetFifoId },
    /// Asks for the shared memory of the FIFOs from the caller. The answer says whether its
    /// descriptor follows.
    SharedFifos { from: u32, traffic: Traffic, bytes: usize },
    /// The caller's latest collectives. The answer is a [`PeerStatus`].
    Compare { from: u32, calls: Vec<Signature> },
    /// The caller has made its last call. The answer is a [`PeerStatus`].
    Finalize { from: u32, summary: FinalizeSummary },
    /// The communicator has failed.
    ErrorBroadcast(Error),
    /// Asks for the unique ID of a split or a shrink, and waits until it is published.
    FetchId(u64),
    /// Asks for the peer table, for a child of this rank in the bootstrap tree.
    PeerInfos,
    /// Asks for a buffer from `ncclMemAlloc`. The answer is its size and the numbers of all live
    /// buffers, and then its descriptor.
    MapBuffer(u64),
    /// The caller then offers registered GPU memory, which the GPU executor maps.
    OfferGpuMemory,
}

#[derive(Serialize, Deserialize)]
pub(super) enum PeerStatus {
    /// Nothing is known to be wrong. That includes a peer that cannot be reached just now.
    Fine,
    /// The peer will do nothing more in this communicator.
    Gone,
    Failed(Error),
}

/// Sends a request whose answer is the peer's status.
pub(super) async fn query_status(peers: &PeerTable, peer: u32, request: Request) -> PeerStatus {
    match peers.dial(peer).await {
        Ok(socket) => ask(&socket, &request).await.unwrap_or(PeerStatus::Fine),
        Err(cause) if cause.refused => PeerStatus::Gone,
        Err(_) => PeerStatus::Fine,
    }
}

pub(super) async fn send_error(peers: &PeerTable, peer: u32, error: Error) {
    // The broadcast has other paths around a rank that cannot be reached.
    if let Ok(socket) = peers.dial(peer).await {
        let _ = ask::<()>(&socket, &Request::ErrorBroadcast(error)).await;
    }
}

pub(super) async fn fetch_table(socket: ControlSocket) -> io::Result<Table> {
    socket.send(&Request::PeerInfos).await?;
    Table::receive(&socket).await
}

pub(super) async fn ask<T: DeserializeOwned>(
    socket: &ControlSocket,
    request: &Request,
) -> io::Result<T> {
    socket.send(request).await?;
    socket.receive().await
}
