//! A blocking socket with a deadline, on which the clients talk to launchers and ID stores.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};

use crate::base::wait;
use crate::{Error, ErrorKind};

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    pub(super) limit: Option<Duration>,
}

impl Deadline {
    pub(super) fn after(limit: Option<Duration>) -> Self {
        Self { start: Instant::now(), limit }
    }

    pub(super) fn left(self) -> Duration {
        self.limit.map_or(Duration::MAX, |limit| limit.saturating_sub(self.start.elapsed()))
    }

    /// Returns the earlier of this deadline and `limit` from now.
    pub(super) fn within(self, limit: Duration) -> Self {
        Self::after(Some(self.left().min(limit)))
    }

    /// Returns the error for a missed deadline. `awaited` completes "it waited 10m for …".
    pub(super) fn missed(self, awaited: &str) -> Error {
        let limit = self.limit.unwrap_or_default();
        let message = format!(
            "it waited {limit:?} for {awaited}; call rcxCommInitWorld on every rank, or raise \
             RCX_STALL_TIMEOUT"
        );
        Error::new(ErrorKind::Stalled, message)
    }
}

/// A connected socket. Its blocking mode is never changed, because the program may share it.
pub(super) struct TimedSocket {
    pub(super) socket: OwnedFd,
    pub(super) deadline: Deadline,
}

impl TimedSocket {
    /// Tries each of the host's addresses, for at most `timeout` each.
    pub(super) fn connect(
        host: &str,
        port: u16,
        timeout: Duration,
        deadline: Deadline,
    ) -> io::Result<Self> {
        let mut failure = io::ErrorKind::TimedOut.into();
        for address in (host, port).to_socket_addrs()? {
            let limit = deadline.left().min(timeout).max(Duration::from_millis(1));
            match TcpStream::connect_timeout(&address, limit) {
                Ok(stream) => return Ok(Self { socket: stream.into(), deadline }),
                Err(cause) => failure = cause,
            }
        }
        Err(failure)
    }

    pub(super) fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        while !bytes.is_empty() {
            let attempt = || socket::send(self.socket.as_raw_fd(), bytes, flags);
            bytes = &bytes[self.when_ready(wait::wake_when_writable, attempt)?..];
        }
        Ok(())
    }

    /// Fills `bytes`, and reads nothing beyond them.
    pub(super) fn fill(&self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let attempt = || socket::recv(self.socket.as_raw_fd(), bytes, MsgFlags::MSG_DONTWAIT);
            match self.when_ready(wait::wake_when_readable, attempt)? {
                0 => return Err(Errno::ECONNRESET.into()),
                count => bytes = &mut bytes[count..],
            }
        }
        Ok(())
    }

    pub(super) fn receive<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn when_ready(
        &self,
        wake: fn(&OwnedFd),
        mut attempt: impl FnMut() -> nix::Result<usize>,
    ) -> io::Result<usize> {
        let ready = std::future::poll_fn(|_| match attempt() {
            Err(Errno::EAGAIN | Errno::EINTR) => {
                wake(&self.socket);
                Poll::Pending
            }
            result => Poll::Ready(result),
        });
        let result = wait::block_on(wait::timeout(self.deadline.left(), ready));
        Ok(result.unwrap_or(Err(Errno::ETIMEDOUT))?)
    }
}

#[cfg(test)]
impl TimedSocket {
    /// Returns a socket that yields `bytes` and then ends, and its other end.
    pub(super) fn answering(bytes: &[u8]) -> (Self, OwnedFd) {
        let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        io::Write::write_all(&mut theirs, bytes).unwrap();
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        (Self { socket: ours.into(), deadline: Deadline::after(None) }, theirs.into())
    }
}
