//! The agent's end of its connection to the head: frames on stdin and stdout. No call blocks.

use std::io::{self, Stdin, Stdout};
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::unistd::{read, write};

use crate::protocol::frame::{self, Decoder};
use crate::protocol::{ToAgent, ToHead};

pub struct HeadConn {
    stdin: Stdin,
    stdout: Stdout,
    incoming: Decoder,
    outgoing: Vec<u8>,
    /// How much of `outgoing` has been written.
    written: usize,
    closed: bool,
    has_received: bool,
}

pub fn make_nonblocking(file: impl AsFd) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

impl HeadConn {
    pub fn new() -> io::Result<Self> {
        let (stdin, stdout) = (io::stdin(), io::stdout());
        make_nonblocking(&stdin)?;
        make_nonblocking(&stdout)?;
        // A larger pipe is only faster, and stdout may be a socket, so failure is ignored.
        let _ = fcntl(&stdout, FcntlArg::F_SETPIPE_SZ(1 << 20));
        let (incoming, outgoing) = Default::default();
        Ok(Self {
            stdin,
            stdout,
            incoming,
            outgoing,
            written: 0,
            closed: false,
            has_received: false,
        })
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let reading = (!self.closed).then(|| PollFd::new(self.stdin.as_fd(), PollFlags::POLLIN));
        let writing = self.is_busy().then(|| PollFd::new(self.stdout.as_fd(), PollFlags::POLLOUT));
        reading.into_iter().chain(writing)
    }

    /// Reads what has arrived, for [`Self::message`] to decode.
    pub fn read(&mut self) {
        match read(&self.stdin, self.incoming.space()) {
            Ok(length @ 1..) => {
                self.incoming.filled(length);
                self.has_received = true;
            }
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            Ok(0) | Err(_) => self.close(),
        }
    }

    pub fn message(&mut self) -> Option<ToAgent> {
        if self.closed {
            return None;
        }
        self.incoming.message().unwrap_or_else(|_| {
            self.close();
            None
        })
    }

    pub fn send(&mut self, message: impl Into<ToHead>) {
        if !self.closed {
            frame::encode(&message.into(), &mut self.outgoing);
        }
    }

    pub fn flush(&mut self) {
        while self.is_busy() {
            match write(&self.stdout, &self.outgoing[self.written..]) {
                Ok(length) => self.written += length,
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Err(_) => self.close(),
            }
        }
        if self.written >= self.outgoing.len() / 2 {
            self.outgoing.drain(..self.written);
            self.written = 0;
        }
    }

    /// Whether something is still waiting to go out.
    pub fn is_busy(&self) -> bool {
        self.written < self.outgoing.len()
    }

    /// Whether anything has arrived since this was last asked.
    pub fn take_has_received(&mut self) -> bool {
        std::mem::take(&mut self.has_received)
    }

    pub fn close(&mut self) {
        self.closed = true;
        self.outgoing.clear();
        self.written = 0;
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }
}
