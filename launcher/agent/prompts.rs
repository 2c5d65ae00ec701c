//! Passes lines between the head and the debuggers that have stopped in this host's ranks.
//!
//! `install/share/pdb.py` is the other end. It sends a byte for each line that it wants, and is
//! sent lines that start with `B` (begin), `L` (a line of input) or `E` (the end of the input).

use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::poll::{PollFd, PollFlags};

use super::conn::HeadConn;
use crate::protocol::{IoReport, PromptId, PromptReport, PromptRequest};

#[derive(Default)]
pub struct Prompts {
    open: Vec<(PromptId, UnixStream)>,
    count: u64,
}

impl Prompts {
    /// `socket` must be non-blocking.
    pub fn add(&mut self, rank: u32, socket: UnixStream, head: &mut HeadConn) {
        self.count += 1;
        let id = PromptId { rank, number: self.count };
        self.open.push((id, socket));
        head.send(IoReport::Prompt(id, PromptReport::Stopped));
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.open.iter().map(|(_, socket)| PollFd::new(socket.as_fd(), PollFlags::POLLIN))
    }

    pub fn pump(&mut self, head: &mut HeadConn) {
        self.open.retain_mut(|(id, socket)| {
            let report = match socket.read(&mut [0]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Ok(1) => PromptReport::WantLine,
                _ => PromptReport::Left,
            };
            head.send(IoReport::Prompt(*id, report));
            report != PromptReport::Left
        });
    }

    pub fn answer(&mut self, id: PromptId, request: PromptRequest) {
        let Some(index) = self.open.iter().position(|it| it.0 == id) else { return };
        let line = match request {
            PromptRequest::Begin => b"B\n".into(),
            PromptRequest::Line(line) if line.is_empty() => b"E\n".into(),
            PromptRequest::Line(line) => {
                [b"L", line.strip_suffix(b"\n").unwrap_or(&line), b"\n"].concat()
            }
            PromptRequest::Decline => return drop(self.open.remove(index)),
        };
        // A line fits in the socket's buffer. If the debugger has gone, `pump` reports it.
        let _ = self.open[index].1.write_all(&line);
    }
}
