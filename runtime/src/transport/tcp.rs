//! A link through a TCP connection. Each message is its signature and then its bytes.
//!
//! The kernel promises no amount of buffering, so what it does not take waits in a backlog as large
//! as a shared-memory ring. Plans then cannot tell the two kinds of link apart.

use std::os::fd::AsRawFd;
use std::ptr;

use nix::errno::Errno;

use super::Errand;
use super::shm::ring::DATA_BYTES;
use crate::base::os::Descriptor;
use crate::base::wait;
use crate::{Error, Result, Signature};

const HEADER: usize = size_of::<Signature>();
/// The data of a full ring, and its headers.
const MOST_BACKLOG: usize = DATA_BYTES + 4096;
/// Reading this much at a time gets a header and a small message in one system call.
const READ_AHEAD: usize = 4096;

pub(crate) struct TcpLink {
    socket: Descriptor,
    peer: u32,
    backlog: Queue,
    arrived: Queue,
    /// How much of a message is in its target, while `receive` is part of the way through it.
    received: Option<usize>,
}

/// Bytes that are added at the end and taken from the start.
#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Queue {
    fn len(&self) -> usize {
        self.end - self.start
    }

    fn contents(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// Space for `count` bytes after the end.
    fn room(&mut self, count: usize) -> &mut [u8] {
        if self.end + count > self.bytes.len() {
            // Moving only as much as was taken keeps the cost linear.
            if self.start >= self.len() {
                self.bytes.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.len());
            }
            self.bytes.resize(self.bytes.len().max(self.end + count), 0);
        }
        &mut self.bytes[self.end..][..count]
    }

    fn push(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.end += bytes.len();
    }

    fn take(&mut self, count: usize) {
        self.start += count;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }
}

impl TcpLink {
    pub(super) fn new(socket: Descriptor, peer: u32) -> Self {
        Self { socket, peer, backlog: Queue::default(), arrived: Queue::default(), received: None }
    }

    pub(super) fn peek(&mut self, errand: Errand<'_>, bytes: usize) -> Result<Option<*const u8>> {
        // The header first: a peer in another call may never send this much.
        let is_here =
            self.check_header(errand, HEADER + bytes)? && self.fill(errand, HEADER + bytes, 0)?;
        Ok(is_here.then(|| self.arrived.contents()[HEADER..].as_ptr()))
    }

    pub(super) fn release(&mut self, _: Errand<'_>, bytes: usize) {
        self.arrived.take(HEADER + bytes);
        wait::advanced();
    }

    pub(super) unsafe fn receive(
        &mut self,
        errand: Errand<'_>,
        target: *mut u8,
        bytes: usize,
    ) -> Result<bool> {
        let received = self.received;
        let mut done = match received {
            Some(done) => done,
            None if !self.check_header(errand, 0)? => return Ok(false),
            None => {
                let early = bytes.min(self.arrived.len() - HEADER);
                // SAFETY: the caller vouches for the target, which is not the link's memory.
                unsafe {
                    ptr::copy_nonoverlapping(
                        self.arrived.contents()[HEADER..].as_ptr(),
                        target,
                        early,
                    )
                };
                self.release(errand, early);
                early
            }
        };
        while done < bytes {
            // SAFETY: the caller vouches for the target.
            match unsafe { self.read(errand, target.add(done), bytes - done) }? {
                0 => break,
                count => done += count,
            }
        }
        self.received = (done < bytes).then_some(done);
        Ok(done == bytes)
    }

    pub(super) fn reserve(&mut self, errand: Errand<'_>, bytes: usize) -> Result<Option<*mut u8>> {
        let has_room = self.has_room(errand, bytes)?;
        Ok(has_room.then(|| self.backlog.room(HEADER + bytes)[HEADER..].as_mut_ptr()))
    }

    pub(super) fn commit(&mut self, errand: Errand<'_>, bytes: usize) -> Result<()> {
        self.backlog.push(&header(errand.signature));
        self.backlog.end += bytes;
        wait::advanced();
        self.flush(errand).map(drop)
    }

    pub(super) unsafe fn send(
        &mut self,
        errand: Errand<'_>,
        source: *const u8,
        bytes: usize,
    ) -> Result<bool> {
        if !self.has_room(errand, bytes)? {
            return Ok(false);
        }
        // SAFETY: the caller vouches for the source, and nothing writes to it during this call.
        let parts =
            [&header(errand.signature)[..], unsafe { std::slice::from_raw_parts(source, bytes) }];
        let mut written = if self.flush(errand)? { self.write(errand, parts)? } else { 0 };
        for part in parts {
            let skipped = written.min(part.len());
            self.backlog.push(&part[skipped..]);
            written -= skipped;
        }
        wait::advanced();
        Ok(true)
    }

    pub(super) fn flush(&mut self, errand: Errand<'_>) -> Result<bool> {
        while self.backlog.len() > 0 {
            match self.write(errand, [self.backlog.contents(), &[]])? {
                0 => return Ok(false),
                count => self.backlog.take(count),
            }
        }
        Ok(true)
    }

    pub(super) fn unsent_to(&self) -> Option<u32> {
        let mut unsent: libc::c_int = 0;
        let mut hang_up = libc::pollfd { fd: self.socket.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: each call writes only to the variable that it is given.
        unsafe {
            libc::ioctl(hang_up.fd, libc::SIOCOUTQNSD as _, &mut unsent);
            libc::poll(&mut hang_up, 1, 0);
        }
        (unsent > 0 && hang_up.revents == 0).then_some(self.peer)
    }

    fn has_room(&mut self, errand: Errand<'_>, bytes: usize) -> Result<bool> {
        if self.backlog.len() + HEADER + bytes > MOST_BACKLOG {
            self.flush(errand)?;
        }
        Ok(self.backlog.len() + HEADER + bytes <= MOST_BACKLOG)
    }

    /// False until the header is here. On the way it reads up to `wanted` bytes.
    fn check_header(&mut self, errand: Errand<'_>, wanted: usize) -> Result<bool> {
        if !self.fill(errand, HEADER, wanted)? {
            return Ok(false);
        }
        let (words, _) = self.arrived.contents().as_chunks();
        let theirs = Signature([0, 1, 2].map(|index| u64::from_le_bytes(words[index])));
        errand.station.verify(self.peer, errand.signature, &theirs).map(|()| true)
    }

    /// Whether `needed` bytes have arrived. On the way it reads up to `wanted`.
    fn fill(&mut self, errand: Errand<'_>, needed: usize, wanted: usize) -> Result<bool> {
        while self.arrived.len() < needed {
            let count = (needed.max(wanted) - self.arrived.len()).max(READ_AHEAD);
            let room = self.arrived.room(count).as_mut_ptr();
            // SAFETY: the queue has just made this room.
            match unsafe { self.read(errand, room, count) }? {
                0 => return Ok(false),
                count => self.arrived.end += count,
            }
        }
        Ok(true)
    }

    /// 0 if nothing has arrived.
    ///
    /// # Safety
    /// `target` is valid for writing `count` bytes.
    unsafe fn read(&self, errand: Errand<'_>, target: *mut u8, count: usize) -> Result<usize> {
        // SAFETY: as the caller promises.
        match unsafe { libc::recv(self.socket.as_raw_fd(), target.cast(), count, 0) } {
            0 => Err(self.lost(errand, "it closed the connection")),
            result => self.outcome(errand, result, wait::wake_when_readable),
        }
    }

    /// 0 if the kernel has no room.
    fn write(&self, errand: Errand<'_>, parts: [&[u8]; 2]) -> Result<usize> {
        let mut parts = parts
            .map(|it| libc::iovec { iov_base: it.as_ptr().cast_mut().cast(), iov_len: it.len() });
        // SAFETY: zeros are a message without address or control data.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
        // SAFETY: the message points at two live slices, which the call only reads.
        let result =
            unsafe { libc::sendmsg(self.socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) };
        self.outcome(errand, result, wait::wake_when_writable)
    }

    fn outcome(&self, errand: Errand<'_>, result: isize, wake: fn(&Descriptor)) -> Result<usize> {
        match Errno::result(result) {
            Ok(count) => {
                wait::advanced();
                Ok(count as usize)
            }
            Err(Errno::EAGAIN | Errno::EINTR) => {
                wake(&self.socket);
                errand.needs(self.peer, true);
                Ok(0)
            }
            Err(Errno::EFAULT) => Err(Error::argument("a buffer is not in this process's memory")),
            Err(cause) => Err(self.lost(errand, cause.desc())),
        }
    }

    fn lost(&self, errand: Errand<'_>, how: &str) -> Error {
        errand.station.lost(self.peer, Some(errand.signature), how)
    }
}

fn header(signature: &Signature) -> [u8; HEADER] {
    let words = signature.0.map(u64::to_le_bytes);
    words.as_flattened().try_into().expect("a signature is three words")
}
