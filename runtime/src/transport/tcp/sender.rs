//! The sending end of one of the proxy's TCP connections.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::socket::{Direction, Socket, send_parts};
use super::{HEADER_BYTES, LARGEST_COPIED};
use crate::transport::net::{Completion, NetComm, NetMemory};

pub(super) struct TcpSender {
    socket: Socket,
    memory: Option<Arc<NetMemory>>,
    requests: VecDeque<Range<usize>>,
    /// How many requests are wholly in the socket, and how many bytes of the next, with its header.
    written: usize,
    written_bytes: usize,
    /// Acknowledgements that have been read, but not yet matched with their requests.
    acknowledgements: usize,
}

impl TcpSender {
    pub fn new(socket: Socket) -> Self {
        let requests = VecDeque::new();
        Self { socket, memory: None, requests, written: 0, written_bytes: 0, acknowledgements: 0 }
    }

    /// Writes one message at most, so that the proxy soon turns to its other connections. Returns
    /// the bytes written.
    fn write(&mut self) -> io::Result<usize> {
        let (Some(range), Some(memory)) = (self.requests.get(self.written), &self.memory) else {
            return Ok(0);
        };
        let (header, before) = ((range.len() as u32).to_le_bytes(), self.written_bytes);
        while self.written_bytes < HEADER_BYTES + range.len() {
            let header = header.get(self.written_bytes..).unwrap_or_default();
            let start = range.start + self.written_bytes.saturating_sub(HEADER_BYTES);
            let count = self.socket.attempt(Direction::Write, |socket| {
                if range.len() <= LARGEST_COPIED {
                    // SAFETY: `post` checked the range, which nothing writes until the request ends.
                    let rest = unsafe {
                        std::slice::from_raw_parts(memory.mapping.at(start), range.end - start)
                    };
                    send_parts(socket, [header, rest], 0)
                } else if !header.is_empty() {
                    send_parts(socket, [header, &[]], libc::MSG_MORE)
                } else {
                    let file = memory.file.as_ref().expect("the proxy keeps its files");
                    let (file, mut offset) = (file.as_raw_fd(), start as libc::off_t);
                    // SAFETY: the call writes only the offset. It can raise SIGPIPE, which the
                    // library's threads block.
                    unsafe { libc::sendfile(socket, file, &mut offset, range.end - start) }
                }
            })?;
            let Some(count) = count else { return Ok(self.written_bytes - before) };
            self.written_bytes += count;
        }
        self.written += 1;
        Ok(std::mem::take(&mut self.written_bytes) - before)
    }

    fn end_oldest(&mut self) -> io::Result<Option<usize>> {
        let Some(bytes) = self.requests.front().filter(|_| self.written > 0).map(Range::len) else {
            return Ok(None);
        };
        if bytes > LARGEST_COPIED {
            if self.acknowledgements == 0 {
                match self.socket.read(&mut [0; 64])? {
                    None => return Ok(None),
                    Some(0) => return Err(io::Error::other("it closed the connection")),
                    Some(count) => self.acknowledgements = count,
                }
            }
            self.acknowledgements -= 1;
        }
        self.requests.pop_front();
        self.written -= 1;
        Ok(Some(bytes))
    }
}

impl NetComm for TcpSender {
    fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()> {
        self.memory = Some(Arc::clone(memory));
        Ok(())
    }

    unsafe fn post(&mut self, range: Range<usize>) {
        assert!(self.memory.as_ref().is_some_and(|it| range.end <= it.mapping.bytes()));
        self.requests.push_back(range);
    }

    fn test(&mut self) -> io::Result<Completion> {
        if let Some(bytes) = self.end_oldest()? {
            return Ok(Completion::Done(bytes));
        }
        let moved = self.write()?;
        Ok(self.end_oldest()?.map_or(Completion::Pending(moved), Completion::Done))
    }

    fn has_unsent(&self) -> bool {
        self.socket.has_unsent()
    }
}
