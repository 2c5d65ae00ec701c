//! One end of a plug-in's connection. Its owner and the monitor thread both poll it.
//!
//! A plug-in can neither cancel a request nor tell that a peer has gone, and closing a connection
//! with open requests may break the process's others. So an end that is done tells the other on a
//! socket how many requests it has made, and the sender ends the open receives with empty messages.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};

use super::library::{Object, Plugin};
use crate::base::os::Descriptor;
use crate::transport::gpu_memory::{GpuMemory, is_registered, on_gpu};
use crate::transport::monitor::MonitoredEnd;
use crate::transport::net::{Completion, NetComm, NetMemory};

/// The interface allows 32 open requests. NCCL makes 8 on a connection, so plug-ins are tested with
/// that many.
const MOST_OPEN: usize = 8;
/// A peer's socket may close before its last messages have arrived.
const TIME_TO_ARRIVE: Duration = Duration::from_secs(1);

pub(super) struct End {
    plugin: Plugin,
    comm: Object,
    is_send: bool,
    socket: Descriptor,
    memory: Option<(Arc<NetMemory>, Object)>,
    gpu: Option<(Arc<GpuMemory>, Object)>,
    /// Requests that wait for the plug-in, those that it has taken, and the sizes of those that
    /// have ended. An open request has no range if it is an empty message that only ends a receive.
    waiting: VecDeque<Range<usize>>,
    open: VecDeque<(Object, Option<Range<usize>>)>,
    sizes: VecDeque<usize>,
    /// Between those two, the messages that wait for a flush: their own unless that is null, and
    /// those of earlier messages.
    flushing: VecDeque<(Object, usize)>,
    /// How many requests the plug-in has taken at this end, and at the other once that is closing.
    made: u64,
    made_by_peer: Option<u64>,
    peer_left_at: Option<Instant>,
    is_closing: bool,
    has_failed_flush: bool,
    failure: Option<String>,
    failed_at: Instant,
}

// SAFETY: a plug-in's connection is not tied to a thread, and only this `End` uses it.
unsafe impl Send for End {}

impl End {
    pub fn new(plugin: Plugin, comm: Object, is_send: bool, socket: Descriptor) -> Self {
        Self {
            plugin,
            comm,
            is_send,
            socket,
            memory: None,
            gpu: None,
            waiting: VecDeque::new(),
            open: VecDeque::new(),
            sizes: VecDeque::new(),
            flushing: VecDeque::new(),
            made: 0,
            made_by_peer: None,
            peer_left_at: None,
            is_closing: false,
            has_failed_flush: false,
            failure: None,
            failed_at: Instant::now(),
        }
    }

    fn advance(&mut self) {
        if self.failure.is_none()
            && let Err(failure) = self.try_advance()
        {
            (self.failure, self.failed_at) = (Some(failure), Instant::now());
        }
        // The receives that a peer left open may fail while its last messages are being flushed.
        if self.failure.is_some() && !self.has_failed_flush {
            let _ = self.end_flushes();
        }
    }

    fn try_advance(&mut self) -> Result<(), String> {
        loop {
            while self.open.len() < MOST_OPEN && self.start_next()? {}
            self.end_flushes()?;
            let oldest = self.open.front().filter(|_| self.flushing.len() < MOST_OPEN);
            let Some((request, range)) = oldest.cloned() else { return Ok(()) };
            // SAFETY: the request has not ended before, since it leaves `open` as soon as it does.
            let Some(received) = unsafe { self.plugin.test(request) }? else { return Ok(()) };
            self.open.pop_front();
            match range {
                Some(range) if self.is_send => self.sizes.push_back(range.len()),
                Some(range) => {
                    let flush = self.start_flush(range.start..range.start + received)?;
                    self.flushing.push_back((flush, received));
                }
                None => {}
            }
        }
    }

    /// Returns null if the message needs no flush.
    fn start_flush(&self, message: Range<usize>) -> Result<Object, String> {
        match on_gpu(&message).zip(self.gpu.as_ref()) {
            Some((range, (memory, region))) if memory.route.needs_flush && !range.is_empty() => {
                let start = (memory.address() as usize + range.start) as *mut u8;
                // SAFETY: the message has arrived in this region.
                unsafe { self.plugin.flush(self.comm, *region, start, range.len()) }
            }
            _ => Ok(std::ptr::null_mut()),
        }
    }

    fn end_flushes(&mut self) -> Result<(), String> {
        while let Some(&(request, bytes)) = self.flushing.front() {
            // SAFETY: the request has not ended before, since it leaves `flushing` when it does.
            match (!request.is_null()).then(|| unsafe { self.plugin.test(request) }) {
                Some(Ok(None)) => break,
                Some(Err(cause)) => {
                    self.has_failed_flush = true;
                    return Err(cause);
                }
                _ => {}
            }
            self.flushing.pop_front();
            self.sizes.push_back(bytes);
        }
        Ok(())
    }

    fn has_requests(&self) -> bool {
        !self.open.is_empty() || !self.flushing.is_empty()
    }

    /// Returns whether the plug-in has taken a request.
    fn start_next(&mut self) -> Result<bool, String> {
        let is_filler = self.is_send && self.made_by_peer.is_some();
        let next = match self.made_by_peer {
            Some(count) if self.made >= count => None,
            _ if is_filler => Some(0..0),
            _ => self.waiting.front().filter(|_| !self.is_closing).cloned(),
        };
        let (Some(range), Some((memory, region))) = (next, &self.memory) else { return Ok(false) };
        let (start, region) = match on_gpu(&range).zip(self.gpu.as_ref()) {
            Some((range, (gpu, region))) => ((gpu.address() as usize + range.start) as _, region),
            None => (memory.mapping.at::<u8>(0).wrapping_add(range.start), region),
        };
        // SAFETY: `post` checked the range, which nothing else uses until the request ends.
        let request = unsafe {
            match self.is_send {
                true => self.plugin.send(self.comm, *region, start, range.len()),
                false => self.plugin.receive(self.comm, *region, start, range.len()),
            }
        }?;
        if !request.is_null() {
            let range = (!is_filler).then(|| self.waiting.pop_front()).flatten();
            self.open.push_back((request, range));
            self.made += 1;
        }
        Ok(!request.is_null())
    }

    /// Whether no more of the owner's requests can end.
    fn is_cut_off(&self) -> bool {
        let oldest = self.made - self.open.len() as u64;
        self.made_by_peer.is_some_and(|count| oldest >= count)
            || self.peer_left_at.is_some_and(|it| it.elapsed() >= TIME_TO_ARRIVE)
    }
}

impl NetComm for End {
    fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()> {
        // SAFETY: the connection is open, and `self.memory` keeps the mapping while it is
        // registered.
        let region = unsafe {
            self.plugin.register(self.comm, memory.mapping.at(0), memory.mapping.bytes())
        };
        self.memory = Some((Arc::clone(memory), region.map_err(io::Error::other)?));
        Ok(())
    }

    fn register_gpu(&mut self, memory: &Arc<GpuMemory>) -> io::Result<()> {
        // SAFETY: the connection is open, and `self.gpu` keeps the memory while it is registered.
        let region = unsafe { self.plugin.register_gpu(self.comm, memory) };
        self.gpu = Some((Arc::clone(memory), region.map_err(io::Error::other)?));
        Ok(())
    }

    unsafe fn post(&mut self, range: Range<usize>) {
        let (host, gpu) = (self.memory.as_ref(), self.gpu.as_ref());
        assert!(is_registered(&range, host.map(|it| &*it.0), gpu.map(|it| &*it.0)));
        self.waiting.push_back(range);
        self.advance();
    }

    fn test(&mut self) -> io::Result<Completion> {
        self.advance();
        match (self.sizes.pop_front(), &self.failure) {
            (Some(bytes), _) => Ok(Completion::Done(bytes)),
            (None, _) if !self.flushing.is_empty() && !self.has_failed_flush => {
                Ok(Completion::Pending(0))
            }
            // A plug-in may fail the open receives of a peer that has merely finished and exited.
            (None, Some(_)) if !self.is_send && self.is_cut_off() => Ok(Completion::Closed),
            (None, Some(_)) if !self.is_send && self.failed_at.elapsed() < 2 * TIME_TO_ARRIVE => {
                Ok(Completion::Pending(0))
            }
            (None, Some(failure)) => Err(io::Error::other(failure.clone())),
            (None, None) if !self.is_cut_off() => Ok(Completion::Pending(0)),
            (None, None) if self.is_send => Err(io::Error::other("it closed the connection")),
            (None, None) => Ok(Completion::Closed),
        }
    }

    fn has_unsent(&self) -> bool {
        false
    }
}

impl MonitoredEnd for End {
    fn socket(&self) -> &Descriptor {
        &self.socket
    }

    fn serve(&mut self, has_event: bool) {
        let mut count = [0; 8];
        while has_event && self.peer_left_at.is_none() {
            match recv(self.socket.as_raw_fd(), &mut count, MsgFlags::empty()) {
                Ok(8) => self.made_by_peer = Some(u64::from_le_bytes(count)),
                Err(Errno::EAGAIN) => break,
                _ => self.peer_left_at = Some(Instant::now()),
            }
        }
        self.advance();
    }

    fn try_close(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_closing, true) {
            let _ = send(self.socket.as_raw_fd(), &self.made.to_le_bytes(), MsgFlags::MSG_NOSIGNAL);
        }
        self.advance();
        let has_filled = !self.is_send
            || self.memory.is_none()
            || self.made_by_peer.is_some_and(|it| self.made >= it);
        (has_filled && !self.has_requests())
            || self.failure.is_some()
            || self.peer_left_at.is_some_and(|it| it.elapsed() >= TIME_TO_ARRIVE)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        if !self.has_requests() {
            let regions = [self.memory.as_ref().map(|it| it.1), self.gpu.as_ref().map(|it| it.1)];
            // SAFETY: no request is open, and this is the only code that closes it.
            unsafe { self.plugin.close(self.comm, regions, self.is_send) };
        } else {
            // The peer has gone with requests open, so the plug-in may still use the memory: leak
            // it.
            std::mem::forget((self.memory.take(), self.gpu.take()));
        }
    }
}
