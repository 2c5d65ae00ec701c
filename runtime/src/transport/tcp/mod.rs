//! TCP: the CPU executor's connections, and the proxy's [`NetTransport`].
//!
//! For the proxy, a message is a 4-byte header with its size, and then its bytes. A small message
//! is copied into the socket. A large one goes by `sendfile`, so the kernel reads the sender's own
//! pages, which saves one of TCP's two copies. Those pages must then stay unchanged until the
//! receiver has acknowledged the message with one byte.

mod connection;
mod receiver;
mod sender;
mod socket;
#[cfg(test)]
mod tests;

pub(super) use connection::TcpConnection;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::net::{NetComm, NetHandle, NetTransport, SocketBroker};
use crate::Result;
use crate::base::os::random_number;
use crate::base::wait::BoxFuture;
use receiver::TcpReceiver;
use sender::TcpSender;
use socket::{Poller, Socket};

const HEADER_BYTES: usize = 4;
/// Below this, a copy costs less than an acknowledgement.
const LARGEST_COPIED: usize = 72 << 10;

pub(crate) struct TcpTransport(Arc<Poller>);

impl TcpTransport {
    pub(crate) fn new() -> Result<Self> {
        Poller::new().map(|it| Self(Arc::new(it)))
    }

    /// Takes in the events of all connections. Requests end only if some thread keeps calling it.
    pub(crate) fn progress(&self) {
        self.0.poll();
    }

    /// It is readable while [`Self::progress`] has events to take in.
    pub(crate) fn events(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl NetTransport for TcpTransport {
    fn name(&self) -> String {
        "TCP".into()
    }

    fn stripes(&self) -> usize {
        1
    }

    /// A handle is the number under which the receiver's service thread takes the socket, so a
    /// process needs no further port.
    fn listen(&self) -> Result<NetHandle> {
        random_number().map(|it| NetHandle::new(&it))
    }

    fn connect<'a>(
        &'a self,
        sockets: &'a dyn SocketBroker,
        peer: u32,
        handle: &'a NetHandle,
    ) -> BoxFuture<'a, Result<Box<dyn NetComm>>> {
        Box::pin(async move {
            let socket = Socket::new(sockets.connect(peer, handle.read()?).await?, &self.0)?;
            Ok(Box::new(TcpSender::new(socket)) as _)
        })
    }

    fn accept<'a>(
        &'a self,
        sockets: &'a dyn SocketBroker,
        peer: u32,
        handle: &'a NetHandle,
    ) -> BoxFuture<'a, Result<Box<dyn NetComm>>> {
        Box::pin(async move {
            let socket = Socket::new(sockets.accept(peer, handle.read()?).await?, &self.0)?;
            Ok(Box::new(TcpReceiver::new(socket)) as _)
        })
    }
}
