//! Non-blocking sockets for the proxy's TCP ends. One that would block is tried again only after an
//! epoll event, so polling many idle sockets costs one system call in all.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::base::os::Descriptor;
use crate::{Error, Result};

/// Sockets share this many event counters. A collision only causes a needless system call.
const COUNTERS: usize = 1024;

pub(super) struct Poller {
    epoll: Epoll,
    /// The events so far, by descriptor.
    counts: [AtomicU32; COUNTERS],
}

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC);
        let epoll = epoll.map_err(|cause| Error::system("watch sockets", cause))?;
        Ok(Self { epoll, counts: [const { AtomicU32::new(0) }; COUNTERS] })
    }

    pub fn poll(&self) {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for event in &events[..count] {
            self.counts[event.data() as usize].fetch_add(1, Ordering::Release);
        }
    }

    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read,
    Write,
}

pub(super) struct Socket {
    descriptor: Descriptor,
    poller: Arc<Poller>,
    counter: usize,
    /// By direction: the count of events before the last try, if that would have blocked.
    blocked_at: [Option<u32>; 2],
}

impl Socket {
    pub fn new(descriptor: Descriptor, poller: &Arc<Poller>) -> Result<Self> {
        let counter = descriptor.as_raw_fd() as usize % COUNTERS;
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        let added = poller.epoll.add(&descriptor, EpollEvent::new(flags, counter as u64));
        added.map_err(|cause| Error::system("watch a socket", cause))?;
        Ok(Self { descriptor, poller: Arc::clone(poller), counter, blocked_at: [None; 2] })
    }

    /// Makes a system call that returns a count of bytes. Returns `None` if it would block.
    pub fn attempt(
        &mut self,
        direction: Direction,
        call: impl FnOnce(RawFd) -> isize,
    ) -> io::Result<Option<usize>> {
        let events = self.poller.counts[self.counter].load(Ordering::Acquire);
        let blocked_at = &mut self.blocked_at[direction as usize];
        if *blocked_at == Some(events) {
            return Ok(None);
        }
        match Errno::result(call(self.descriptor.as_raw_fd())) {
            Ok(count) => return Ok(Some(count as usize)),
            Err(Errno::EAGAIN) => *blocked_at = Some(events),
            Err(Errno::EINTR) => {}
            Err(cause) => return Err(cause.into()),
        }
        Ok(None)
    }

    /// Returns `None` if nothing has arrived, and 0 at the end of the stream.
    pub fn read(&mut self, into: &mut [u8]) -> io::Result<Option<usize>> {
        // SAFETY: the call writes only to the slice.
        self.attempt(Direction::Read, |fd| unsafe {
            libc::recv(fd, into.as_mut_ptr().cast(), into.len(), 0)
        })
    }

    pub fn has_unsent(&self) -> bool {
        has_unsent(&self.descriptor)
    }
}

/// Whether the kernel holds data that a peer which is still there has had no room for.
pub(super) fn has_unsent(socket: &Descriptor) -> bool {
    let mut unsent: libc::c_int = 0;
    let mut hang_up = libc::pollfd { fd: socket.as_raw_fd(), events: 0, revents: 0 };
    // SAFETY: each call writes only to the variable that it is given.
    unsafe {
        libc::ioctl(hang_up.fd, libc::SIOCOUTQNSD as _, &mut unsent);
        libc::poll(&mut hang_up, 1, 0);
    }
    unsent > 0 && hang_up.revents == 0
}

/// Sends as much of both parts as the socket takes.
pub(super) fn send_parts(socket: RawFd, parts: [&[u8]; 2], flags: libc::c_int) -> isize {
    let mut parts =
        parts.map(|it| libc::iovec { iov_base: it.as_ptr().cast_mut().cast(), iov_len: it.len() });
    // SAFETY: an all-zero `msghdr` is valid, and has no address or control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
    // SAFETY: the message points at two live slices, which the call only reads.
    unsafe { libc::sendmsg(socket, &message, flags | libc::MSG_NOSIGNAL) }
}
