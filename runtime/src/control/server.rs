//! The service thread's answer to each of a peer's requests.

use std::io;
use std::os::fd::AsFd;

use rcx_algorithms::PeerChannel;

use super::CommShared;
use super::connector::ConnectHandle;
use super::request::{PeerStatus, Request};
use crate::base::os::buffers;
use crate::base::wait;
use crate::bootstrap::ControlSocket;
use crate::transport::MESSAGE_CHANNEL;
use crate::{Error, ErrorKind};

pub(super) async fn serve(socket: ControlSocket, shared: &CommShared) -> io::Result<()> {
    let request = socket.receive().await?;
    // The caller may have got the peer info sooner than this rank.
    if !matches!(request, Request::Connect { .. }) {
        wait::until(|| shared.peers.get()).await;
    }
    match request {
        Request::Connect { from, channel } => on_connect(socket, shared, from, channel).await,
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
        Request::PeerInfos => socket.send(&shared.peers().infos).await,
        Request::MapBuffer(number) => {
            let Some(buffer) = buffers::export(number) else { return Ok(()) };
            socket.send(&(buffer.bytes, buffer.live)).await?;
            socket.send_file(buffer.file.as_fd()).await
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
    from: u32,
    channel: u16,
) -> io::Result<()> {
    let file = match socket.peer_address() {
        Some(_) => None,
        None => match socket.receive_file().await {
            Ok(file) => Some(file),
            Err(cause) => {
                return socket.send(&Some(Error::system("accept a connection", cause))).await;
            }
        },
    };
    if channel == MESSAGE_CHANNEL && !shared.finalize.accepts_messages_from(from) {
        return socket.send(&Some(Error::usage("it has ended the communicator"))).await;
    }
    socket.send(&None::<Error>).await?;
    let handle =
        file.map_or_else(|| ConnectHandle::Socket(socket.into_socket()), ConnectHandle::File);
    shared.accepts.insert(PeerChannel { peer: from, channel }, handle);
    shared.doorbell.notify();
    Ok(())
}

/// `mismatch` is what the caller's request has shown.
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
