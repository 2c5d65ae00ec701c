//! A non-blocking socket that carries length-prefixed messages, for the rendezvous and the control
//! plane.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::task::Poll;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, SockFlag, SockType, SockaddrLike, SockaddrStorage, sockopt,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::os::{Descriptor, passing};
use crate::base::wait;

/// This fits the peer table of a million ranks. Only authenticated callers can send a length.
const LARGEST_MESSAGE: usize = 1 << 30;
/// A buffer grows beyond this only as bytes arrive, so a false length allocates little.
const FIRST_ALLOCATION: usize = 1 << 16;

#[derive(Debug)]
pub(crate) struct ControlSocket(Descriptor);

pub(super) fn open_socket(family: AddressFamily) -> nix::Result<Descriptor> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    Descriptor::open(|| socket::socket(family, SockType::Stream, flags, None))
}

/// Repeats `attempt` until it would no longer block. `wake` registers the descriptor to sleep on.
pub(super) async fn when_ready<T>(
    wake: impl Fn(),
    mut attempt: impl FnMut() -> nix::Result<T>,
) -> io::Result<T> {
    poll_fn(|_| match attempt() {
        Err(Errno::EAGAIN | Errno::EINTR) => {
            wake();
            Poll::Pending
        }
        result => Poll::Ready(result.map_err(io::Error::from)),
    })
    .await
}

impl ControlSocket {
    pub(crate) fn new(socket: Descriptor) -> Self {
        // A Unix socket refuses this option, and does not need it.
        let _ = socket::setsockopt(&socket, sockopt::TcpNoDelay, &true);
        Self(socket)
    }

    pub(super) async fn connect(address: &impl SockaddrLike) -> io::Result<Self> {
        let stream = Self::new(open_socket(address.family().ok_or(Errno::EAFNOSUPPORT)?)?);
        let attempt = || match socket::connect(stream.0.as_raw_fd(), address) {
            Ok(()) | Err(Errno::EISCONN) => Ok(true),
            Err(Errno::EINPROGRESS | Errno::EALREADY) => Err(Errno::EAGAIN),
            // A Unix listener's queue is full, and no event says when it has room.
            Err(Errno::EAGAIN) => Ok(false),
            Err(cause) => Err(cause),
        };
        while !when_ready(|| wait::wake_when_writable(&stream.0), attempt).await? {
            wait::sleep(Duration::from_millis(5)).await;
        }
        Ok(stream)
    }

    /// Returns `None` for a Unix socket.
    pub(crate) fn peer_address(&self) -> Option<IpAddr> {
        let address: SockaddrStorage = socket::getpeername(self.0.as_raw_fd()).ok()?;
        let v6 = || address.as_sockaddr_in6().map(|it| it.ip().to_canonical());
        address.as_sockaddr_in().map(|it| it.ip().into()).or_else(v6)
    }

    pub(super) fn number(&self) -> u64 {
        self.0.as_raw_fd() as u64
    }

    pub(crate) fn into_socket(self) -> Descriptor {
        self.0
    }

    pub(crate) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let attempt = || socket::send(self.0.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL);
            bytes = &bytes[when_ready(|| wait::wake_when_writable(&self.0), attempt).await?..];
        }
        Ok(())
    }

    pub(crate) async fn read_exact(&self, bytes: &mut [u8]) -> io::Result<()> {
        let mut filled = 0;
        while filled < bytes.len() {
            let attempt =
                || socket::recv(self.0.as_raw_fd(), &mut bytes[filled..], MsgFlags::empty());
            match when_ready(|| wait::wake_when_readable(&self.0), attempt).await? {
                0 => return Err(Errno::ECONNRESET.into()),
                count => filled += count,
            }
        }
        Ok(())
    }

    pub(crate) async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    pub(crate) async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.write_all(&frame(message)).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        postcard::from_bytes(&self.receive_bytes().await?).map_err(|_| Errno::EPROTO.into())
    }

    /// Sends a message that is not encoded, and does not copy it.
    pub(super) async fn send_bytes(&self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(&(bytes.len() as u32).to_le_bytes()).await?;
        self.write_all(bytes).await
    }

    pub(super) async fn receive_bytes(&self) -> io::Result<Vec<u8>> {
        let length = u32::from_le_bytes(self.read_array().await?) as usize;
        if length > LARGEST_MESSAGE {
            return Err(Errno::EMSGSIZE.into());
        }
        let mut bytes = Vec::new();
        while bytes.len() < length {
            let filled = bytes.len();
            bytes.resize(length.min(2 * filled + FIRST_ALLOCATION), 0);
            self.read_exact(&mut bytes[filled..]).await?;
        }
        Ok(bytes)
    }

    pub(crate) async fn send_file(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        when_ready(|| wait::wake_when_writable(&self.0), || passing::send(self.0.as_fd(), file))
            .await
    }

    pub(crate) async fn receive_file(&self) -> io::Result<OwnedFd> {
        when_ready(|| wait::wake_when_readable(&self.0), || passing::receive(self.0.as_fd())).await
    }
}

/// Encodes a message as [`ControlSocket::send`] does, so that it can be sent to many ranks.
pub(super) fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).expect("messages are plain data");
    let length = (bytes.len() - 4) as u32;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}
