//! The service thread's answer to each of a peer's requests.

use std::io;
use std::os::fd::AsFd;

use super::CommShared;
use super::connector::{ConnectHandle, on_connect_net};
use super::gpu_connector::on_listen;
use super::request::{PeerStatus, Request};
use crate::base::os::buffers;
use crate::base::wait;
use crate::bootstrap::ControlSocket;
use crate::types::channel::ChannelId;
use crate::{Error, ErrorKind};

pub(super) async fn serve(socket: ControlSocket, shared: &CommShared) -> io::Result<()> {
    let request = socket.receive().await?;
    // The peer may have received the peer table before this rank has.
    if !matches!(request, Request::Connect { .. }) {
        wait::until(|| shared.peers.get()).await;
    }
    match request {
        Request::Connect { from, channel, has_file } => {
            on_connect(socket, shared, (from, channel), has_file).await
        }
        Request::ConnectNet { from, channel } => {
            on_connect_net(socket, shared, from, channel).await
        }
        Request::Listen { from, id } => on_listen(socket, shared, from, id).await,
        Request::SharedFifos { from, traffic, bytes } => {
            let file = shared.fifos.take_or_create(from, traffic, bytes);
            socket.send(&file.as_ref().map(drop)).await?;
            socket.send_file(file.map_err(io::Error::other)?.as_fd()).await
        }
        Request::Compare { from, calls } => {
            send_status(&socket, shared, shared.checker().first_difference(from, &calls)).await
        }
        Request::Finalize { from, summary } => {
            let mismatch = shared.finalize.on_peer(shared.checker(), from, summary);
            send_status(&socket, shared, mismatch).await
        }
        Request::ErrorBroadcast(error) => {
            let answer = socket.send(&()).await;
            shared.broadcast_error(error).await;
            answer
        }
        Request::PeerInfos => shared.peers().infos.table.send(&socket).await,
        Request::MapBuffer(number) => {
            let Some(buffer) = buffers::export(number) else { return Ok(()) };
            socket.send(&(buffer.bytes, buffer.live)).await?;
            socket.send_file(buffer.file.as_fd()).await
        }
        Request::OfferGpuMemory => {
            wait::until(|| shared.kernels.get()).await.accept_memory(socket);
            Ok(())
        }
        Request::FetchId(number) => {
            let id = wait::until(|| shared.ids.take(number)).await;
            socket.send(&id.as_bytes().as_slice()).await
        }
    }
}

async fn on_connect(
    socket: ControlSocket,
    shared: &CommShared,
    (from, channel): (u32, ChannelId),
    has_file: bool,
) -> io::Result<()> {
    let file = match has_file {
        false => None,
        true => match socket.receive_file().await {
            Ok(file) => Some(file),
            Err(cause) => {
                return socket.send(&Some(Error::system("accept a connection", cause))).await;
            }
        },
    };
    if channel == ChannelId::P2p && !shared.finalize.accepts_messages_from(from) {
        return socket.send(&Some(Error::usage("it has ended the communicator"))).await;
    }
    socket.send(&None::<Error>).await?;
    let handle =
        file.map_or_else(|| ConnectHandle::Socket(socket.into_socket()), ConnectHandle::File);
    shared.accepts.insert(from, channel, handle);
    shared.doorbell.notify();
    Ok(())
}

/// Sends this rank's status. `mismatch` is the error that the peer's request revealed, if any.
async fn send_status(
    socket: &ControlSocket,
    shared: &CommShared,
    mismatch: Option<Error>,
) -> io::Result<()> {
    let status = match shared.error.cause().or(mismatch.as_ref()) {
        None => PeerStatus::Fine,
        Some(error) if error.kind() == ErrorKind::Aborted => PeerStatus::Gone,
        Some(error) => PeerStatus::Failed(shared.peers().error_for_peers(error)),
    };
    let answer = socket.send(&status).await;
    if let Some(error) = mismatch {
        shared.broadcast_error(error).await;
    }
    answer
}
