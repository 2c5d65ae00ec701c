//! The receiving end of one of the proxy's TCP connections.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::socket::{Direction, Socket, send_parts};
use super::{HEADER_BYTES, LARGEST_COPIED};
use crate::transport::net::{Completion, NetComm, NetMemory};

/// Reading this much at a time gets a header and a small message in one system call.
const READ_AHEAD: usize = 4608;

pub(super) struct TcpReceiver {
    socket: Socket,
    memory: Option<Arc<NetMemory>>,
    requests: VecDeque<Range<usize>>,
    /// What was read and is not yet in a request's range.
    ahead: VecDeque<u8>,
    /// The size of the oldest request's message and how much of it is in place, after its header.
    message: Option<(usize, usize)>,
    owed_acknowledgements: usize,
}

impl TcpReceiver {
    pub fn new(socket: Socket) -> Self {
        let (requests, ahead) = (VecDeque::new(), VecDeque::new());
        Self { socket, memory: None, requests, ahead, message: None, owed_acknowledgements: 0 }
    }

    /// Sends an acknowledgement that is owed. Errors are ignored: a sender that has gone needs
    /// none, and its last messages may still be readable.
    fn acknowledge(&mut self) {
        if self.owed_acknowledgements > 0 {
            let sent =
                self.socket.attempt(Direction::Write, |socket| send_parts(socket, [&[0], &[]], 0));
            self.owed_acknowledgements -= sent.map_or(1, |count| count.unwrap_or(0));
        }
    }
}

impl NetComm for TcpReceiver {
    fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()> {
        self.memory = Some(Arc::clone(memory));
        Ok(())
    }

    unsafe fn post(&mut self, range: Range<usize>) {
        assert!(self.memory.as_ref().is_some_and(|it| range.end <= it.mapping.bytes()));
        self.requests.push_back(range);
    }

    fn test(&mut self) -> io::Result<Completion> {
        use io::Read;

        let cut_short = || io::Error::other("it closed the connection within a message");
        self.acknowledge();
        let (Some(range), Some(memory)) = (self.requests.front(), &self.memory) else {
            return Ok(Completion::Pending(0));
        };
        while self.message.is_none() && self.ahead.len() < HEADER_BYTES {
            let mut bytes = [0; READ_AHEAD];
            match self.socket.read(&mut bytes)? {
                None => return Ok(Completion::Pending(0)),
                Some(0) if self.ahead.is_empty() => return Ok(Completion::Closed),
                Some(0) => return Err(cut_short()),
                Some(count) => self.ahead.extend(&bytes[..count]),
            }
        }
        let (bytes, done) = match &mut self.message {
            Some(message) => message,
            unknown => {
                let mut header = [0; HEADER_BYTES];
                self.ahead.read_exact(&mut header)?;
                unknown.insert((u32::from_le_bytes(header) as usize, 0))
            }
        };
        if *bytes > range.len() {
            return Err(io::Error::other("it sent a message that is too large"));
        }
        // SAFETY: `post` checked the range, which nothing else uses until the request ends.
        let target =
            unsafe { std::slice::from_raw_parts_mut(memory.mapping.at::<u8>(range.start), *bytes) };
        let before = *done;
        while *done < *bytes {
            *done += match self.ahead.is_empty() {
                false => self.ahead.read(&mut target[*done..])?,
                true => match self.socket.read(&mut target[*done..])? {
                    None => return Ok(Completion::Pending(*done - before)),
                    Some(0) => return Err(cut_short()),
                    Some(count) => count,
                },
            };
        }
        self.message = None;
        self.requests.pop_front();
        self.owed_acknowledgements += usize::from(target.len() > LARGEST_COPIED);
        self.acknowledge();
        Ok(Completion::Done(target.len()))
    }

    fn has_unsent(&self) -> bool {
        false
    }
}
