//! Wakes a sleeping thread of any process on this host.
//!
//! A doorbell is a datagram socket. A futex could not share one sleep with TCP sockets and other
//! communicators, and an eventfd would have to be passed to each peer.

use std::os::fd::AsRawFd;

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr};

use crate::base::os::{Descriptor, random_number};
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Doorbell {
    socket: Descriptor,
    number: u64,
}

impl Doorbell {
    pub(crate) fn new() -> Result<Self> {
        let failed = |cause| Error::system("open a local socket", cause);
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let open = || socket::socket(AddressFamily::Unix, SockType::Datagram, flags, None);
        let doorbell =
            Self { socket: Descriptor::open(open).map_err(failed)?, number: random_number()? };
        socket::bind(doorbell.socket.as_raw_fd(), &address(doorbell.number)).map_err(failed)?;
        Ok(doorbell)
    }

    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    pub(crate) fn notify(&self) {
        self.notify_other(self.number);
    }

    #[cold]
    pub(crate) fn notify_other(&self, number: u64) {
        // Errors are harmless: a full queue already wakes the sleeper, and a closed socket has
        // none.
        let flags = MsgFlags::MSG_NOSIGNAL;
        let _ = socket::sendto(self.socket.as_raw_fd(), &[0], &address(number), flags);
    }

    /// Discards earlier notifications, and makes the next one end the coming sleep. The caller must
    /// check its condition after this, or it could miss a notification.
    pub(crate) fn listen(&self) {
        self.drain();
        super::wake_when_readable(&self.socket);
    }

    /// Discards earlier notifications.
    pub(crate) fn drain(&self) {
        // The loop is bounded, because any local process can keep sending.
        for _ in 0..64 {
            if socket::recv(self.socket.as_raw_fd(), &mut [0], MsgFlags::empty()).is_err() {
                break;
            }
        }
    }
}

impl AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        self.socket.as_raw_fd()
    }
}

fn address(number: u64) -> UnixAddr {
    UnixAddr::new_abstract(format!("rcx-doorbell-{number:016x}").as_bytes())
        .expect("the name is short")
}
