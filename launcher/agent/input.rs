//! Writes the standard input that the head forwards to rank 0, and asks for one chunk at a time.

use std::os::fd::{AsFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};

use super::conn::HeadConn;
use crate::protocol::IoReport;

const END_OF_FILE: u8 = 0x04;

#[derive(Default)]
pub struct Input {
    /// `None` before rank 0 has started, and once its input is closed.
    destination: Option<OwnedFd>,
    is_terminal: bool,
    pending: Vec<u8>,
}

impl Input {
    pub fn connect(&mut self, destination: OwnedFd, is_terminal: bool, head: &mut HeadConn) {
        self.destination = Some(destination);
        self.is_terminal = is_terminal;
        head.send(IoReport::WantInput);
    }

    /// Empty `bytes` are the end of the input.
    pub fn push(&mut self, bytes: Vec<u8>) {
        match (bytes.is_empty(), self.is_terminal) {
            (false, _) => self.pending = bytes,
            // Closing a pty would be a hang-up, so send Ctrl-D. The first may only flush a partial
            // line.
            (true, true) => self.pending = vec![END_OF_FILE; 2],
            (true, false) => self.destination = None,
        }
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        let destination = self.destination.as_ref().filter(|_| !self.pending.is_empty())?;
        Some(PollFd::new(destination.as_fd(), PollFlags::POLLOUT))
    }

    pub fn pump(&mut self, head: &mut HeadConn) {
        let Some(destination) = self.destination.as_ref().filter(|_| !self.pending.is_empty())
        else {
            return;
        };
        match nix::unistd::write(destination, &self.pending) {
            Ok(written) => {
                self.pending.drain(..written);
                if self.pending.is_empty() {
                    head.send(IoReport::WantInput);
                }
            }
            Err(Errno::EAGAIN) => {}
            Err(_) => self.disconnect(),
        }
    }

    pub fn disconnect(&mut self) {
        *self = Self::default();
    }
}
