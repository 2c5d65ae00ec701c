//! The CPU executor's connection over TCP. Each message is its signature and then its bytes.
//!
//! Linux guarantees no amount of socket buffering, so what the socket does not take waits in a
//! backlog as large as a shared-memory ring. Plans then cannot tell the two kinds of connection
//! apart.

use std::os::fd::AsRawFd;
use std::ptr;

use nix::errno::Errno;

use super::socket::{has_unsent, send_parts};
use crate::base::os::Descriptor;
use crate::base::wait;
use crate::transport::CallControl;
use crate::transport::shm::ring::DATA_BYTES;
use crate::{Error, Result, Signature};

const HEADER: usize = size_of::<Signature>();
/// The data of a full ring, and its headers.
const MOST_BACKLOG: usize = DATA_BYTES + 4096;
/// Reading this much at a time gets a header and a small message in one system call.
const READ_AHEAD: usize = 4096;

pub(crate) struct TcpConnection {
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

impl TcpConnection {
    pub(crate) fn new(socket: Descriptor, peer: u32) -> Self {
        Self { socket, peer, backlog: Queue::default(), arrived: Queue::default(), received: None }
    }

    pub(crate) fn peek(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*const u8>> {
        // The header first: a peer in another call may never send this much.
        let is_here =
            self.check_header(ctx, HEADER + bytes)? && self.fill(ctx, HEADER + bytes, 0)?;
        Ok(is_here.then(|| self.arrived.contents()[HEADER..].as_ptr()))
    }

    pub(crate) fn release(&mut self, _: impl CallControl, bytes: usize) {
        self.arrived.take(HEADER + bytes);
        wait::note_progress();
    }

    pub(crate) unsafe fn receive(
        &mut self,
        ctx: impl CallControl,
        target: *mut u8,
        bytes: usize,
    ) -> Result<bool> {
        let received = self.received;
        let mut done = match received {
            Some(done) => done,
            None if !self.check_header(ctx, 0)? => return Ok(false),
            None => {
                let early = bytes.min(self.arrived.len() - HEADER);
                // SAFETY: `early` is at most what has arrived, and at most the `bytes` for which
                // `target` is writable. The target lies outside the connection's queue.
                unsafe {
                    ptr::copy_nonoverlapping(
                        self.arrived.contents()[HEADER..].as_ptr(),
                        target,
                        early,
                    )
                };
                self.release(ctx, early);
                early
            }
        };
        while done < bytes {
            // SAFETY: `target` is writable for `bytes`, and `done` is less than that.
            match unsafe { self.read(ctx, target.add(done), bytes - done) }? {
                0 => break,
                count => done += count,
            }
        }
        self.received = (done < bytes).then_some(done);
        Ok(done == bytes)
    }

    pub(crate) fn reserve(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*mut u8>> {
        let has_room = self.has_room(ctx, bytes)?;
        Ok(has_room.then(|| self.backlog.room(HEADER + bytes)[HEADER..].as_mut_ptr()))
    }

    pub(crate) fn commit(&mut self, ctx: impl CallControl, bytes: usize) -> Result<()> {
        self.backlog.push(&header(ctx.signature()));
        self.backlog.end += bytes;
        wait::note_progress();
        self.flush(ctx).map(drop)
    }

    pub(crate) unsafe fn send(
        &mut self,
        ctx: impl CallControl,
        source: *const u8,
        bytes: usize,
    ) -> Result<bool> {
        if !self.has_room(ctx, bytes)? {
            return Ok(false);
        }
        // SAFETY: `source` is readable for `bytes`, and nothing writes to it during this call.
        let parts =
            [&header(ctx.signature())[..], unsafe { std::slice::from_raw_parts(source, bytes) }];
        let mut written = if self.flush(ctx)? { self.write(ctx, parts)? } else { 0 };
        for part in parts {
            let skipped = written.min(part.len());
            self.backlog.push(&part[skipped..]);
            written -= skipped;
        }
        wait::note_progress();
        Ok(true)
    }

    pub(crate) fn flush(&mut self, ctx: impl CallControl) -> Result<bool> {
        while self.backlog.len() > 0 {
            match self.write(ctx, [self.backlog.contents(), &[]])? {
                0 => return Ok(false),
                count => self.backlog.take(count),
            }
        }
        Ok(true)
    }

    pub(crate) fn unsent_to(&self) -> Option<u32> {
        has_unsent(&self.socket).then_some(self.peer)
    }

    fn has_room(&mut self, ctx: impl CallControl, bytes: usize) -> Result<bool> {
        if self.backlog.len() + HEADER + bytes > MOST_BACKLOG {
            self.flush(ctx)?;
        }
        Ok(self.backlog.len() + HEADER + bytes <= MOST_BACKLOG)
    }

    /// Checks the next message's signature, and returns false until it has arrived. It reads ahead
    /// up to `wanted` bytes.
    fn check_header(&mut self, ctx: impl CallControl, wanted: usize) -> Result<bool> {
        if !self.fill(ctx, HEADER, wanted)? {
            return Ok(false);
        }
        let (words, _) = self.arrived.contents().as_chunks();
        let theirs = Signature([0, 1, 2].map(|index| u64::from_le_bytes(words[index])));
        ctx.check_signature(self.peer, &theirs).map(|()| true)
    }

    /// Whether `needed` bytes have arrived. On the way it reads up to `wanted`.
    fn fill(&mut self, ctx: impl CallControl, needed: usize, wanted: usize) -> Result<bool> {
        while self.arrived.len() < needed {
            let count = (needed.max(wanted) - self.arrived.len()).max(READ_AHEAD);
            let room = self.arrived.room(count).as_mut_ptr();
            // SAFETY: the queue has just made this room.
            match unsafe { self.read(ctx, room, count) }? {
                0 => return Ok(false),
                count => self.arrived.end += count,
            }
        }
        Ok(true)
    }

    /// Reads from the socket, and returns the count of bytes: 0 if nothing has arrived.
    ///
    /// # Safety
    /// `target` is valid for writing `count` bytes.
    unsafe fn read(&self, ctx: impl CallControl, target: *mut u8, count: usize) -> Result<usize> {
        // SAFETY: `target` is writable for `count` bytes, and `recv` writes no more.
        match unsafe { libc::recv(self.socket.as_raw_fd(), target.cast(), count, 0) } {
            0 => Err(self.lost(ctx, "it closed the connection")),
            result => self.outcome(ctx, result, wait::wake_when_readable),
        }
    }

    /// Writes to the socket, and returns the count of bytes: 0 if its buffer is full.
    fn write(&self, ctx: impl CallControl, parts: [&[u8]; 2]) -> Result<usize> {
        let result = send_parts(self.socket.as_raw_fd(), parts, 0);
        self.outcome(ctx, result, wait::wake_when_writable)
    }

    fn outcome(
        &self,
        ctx: impl CallControl,
        result: isize,
        wake: fn(&Descriptor),
    ) -> Result<usize> {
        match Errno::result(result) {
            Ok(count) => {
                wait::note_progress();
                Ok(count as usize)
            }
            Err(Errno::EAGAIN | Errno::EINTR) => {
                wake(&self.socket);
                ctx.waiting_for(self.peer, true);
                Ok(0)
            }
            Err(Errno::EFAULT) => Err(Error::argument("a buffer is not in this process's memory")),
            Err(cause) => Err(self.lost(ctx, cause.desc())),
        }
    }

    fn lost(&self, ctx: impl CallControl, how: &str) -> Error {
        ctx.peer_lost(self.peer, how)
    }
}

fn header(signature: &Signature) -> [u8; HEADER] {
    let words = signature.0.map(u64::to_le_bytes);
    words.as_flattened().try_into().expect("a signature is three words")
}
