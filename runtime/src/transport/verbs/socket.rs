//! The socket beside each verbs connection. The two ends agree on a rail through it, its closing
//! tells that the peer has gone, and it carries the messages when no rail works.

use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::os::Descriptor;

/// A frame has the lengths of a note and of a payload, and then both.
const HEADER: usize = 8;
const LEAST_READ: usize = 1024;

pub(super) struct NoteSocket {
    socket: Descriptor,
    outgoing: Vec<u8>,
    written: usize,
    incoming: Vec<u8>,
    filled: usize,
}

impl NoteSocket {
    pub fn new(socket: Descriptor) -> Self {
        Self { socket, outgoing: Vec::new(), written: 0, incoming: Vec::new(), filled: 0 }
    }

    pub fn descriptor(&self) -> &Descriptor {
        &self.socket
    }

    pub fn send(&mut self, note: &impl Serialize, payload: &[u8]) {
        let note = postcard::to_stdvec(note).expect("notes are plain data");
        let lengths = [note.len(), payload.len()].map(|it| (it as u32).to_le_bytes());
        for part in [lengths.as_flattened(), &note, payload] {
            self.outgoing.extend_from_slice(part);
        }
        self.flush();
    }

    /// Returns whether all has been written. An error shows when the socket is read.
    pub fn flush(&mut self) -> bool {
        while self.written < self.outgoing.len() {
            match send(
                self.socket.as_raw_fd(),
                &self.outgoing[self.written..],
                MsgFlags::MSG_NOSIGNAL,
            ) {
                Ok(count) => self.written += count,
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => return false,
                Err(_) => break,
            }
        }
        self.outgoing.clear();
        self.written = 0;
        true
    }

    /// Returns the next note, whose payload goes to `take_payload`. An error means that the socket
    /// has closed.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        take_payload: impl FnOnce(&[u8]),
    ) -> io::Result<Option<T>> {
        loop {
            let length = |at: usize| {
                let bytes = self.incoming[..self.filled].get(at..).and_then(<[u8]>::first_chunk);
                bytes.map_or(0, |it| u32::from_le_bytes(*it) as usize)
            };
            let payload = HEADER + length(0);
            let end = payload + length(4);
            if self.filled >= end {
                let note = postcard::from_bytes(&self.incoming[HEADER..payload])
                    .map_err(io::Error::other)?;
                take_payload(&self.incoming[payload..end]);
                self.incoming.copy_within(end..self.filled, 0);
                self.filled -= end;
                return Ok(Some(note));
            }
            let wanted = end.max(LEAST_READ);
            self.incoming.resize(self.incoming.len().max(wanted), 0);
            match recv(
                self.socket.as_raw_fd(),
                &mut self.incoming[self.filled..wanted],
                MsgFlags::empty(),
            ) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.filled += count,
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => return Ok(None),
                Err(cause) => return Err(cause.into()),
            }
        }
    }
}
