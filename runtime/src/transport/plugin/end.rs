//! One end of a plug-in's connection. Its owner and the monitor thread both poll it.
//!
//! A plug-in can neither cancel a request nor tell that a peer has gone, and closing a connection
//! with open requests may break the process's others. So an end that is done tells the other on a
//! socket how many requests it has made. The sender ends the open receives with empty messages, and
//! the receiver discards those of a sender that wants a caller's buffer back. If the other end does
//! not help in time, that buffer is deregistered and the connection closed, as in NCCL's abort.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv, send};

use super::library::{Object, Plugin};
use super::registrations::Registrations;
use crate::base::os::registered::HostRegion;
use crate::base::os::{Descriptor, SharedMemory, lock, whole_pages};
use crate::transport::gpu_memory::{GpuMemory, is_registered, on_gpu};
use crate::transport::monitor::MonitoredEnd;
use crate::transport::net::{Completion, NetComm, NetMemory};

/// The interface allows 32 open requests. NCCL makes 8 on a connection, so plug-ins are tested with
/// that many.
const MOST_OPEN: usize = 8;
/// A peer's socket may close before its last messages have arrived.
const TIME_TO_ARRIVE: Duration = Duration::from_secs(1);
/// For the other end to end the requests on a caller's buffer, and how long it tries at a time.
const TIME_TO_HELP: Duration = Duration::from_secs(2);
const TIME_TO_POLL: Duration = Duration::from_millis(10);

/// When a connection was last closed with open requests. Others then do not wait for help, since
/// a host that is cut off has many.
static LAST_FORCED: Mutex<Option<Instant>> = Mutex::new(None);

struct Request {
    start: *mut u8,
    bytes: usize,
    /// Or why the plug-in has refused the memory.
    region: Result<Object, String>,
    needs_flush: bool,
    /// Keeps a caller's buffer registered.
    buffer: Option<Arc<dyn Send + Sync>>,
    /// False if it only ends a request of the other end.
    is_for_owner: bool,
}

/// What an end that is closing tells the other.
#[derive(Clone, Copy)]
struct Closing {
    made: u64,
    /// The largest open request, if it wants a caller's buffer back, and otherwise 0.
    withdrawn_bytes: u64,
}

pub(super) struct End {
    plugin: Plugin,
    comm: Object,
    is_send: bool,
    socket: Descriptor,
    memory: Option<(Arc<NetMemory>, Object)>,
    gpu: Option<(Arc<GpuMemory>, Object)>,
    buffers: Arc<Registrations>,
    /// For the requests that only end the other end's.
    scratch: Option<(SharedMemory, Object)>,
    /// Requests that wait for the plug-in, those that it has taken, and the sizes of those that
    /// have ended.
    waiting: VecDeque<Request>,
    open: VecDeque<(Object, Request)>,
    sizes: VecDeque<usize>,
    /// Between those two, the messages that wait for a flush: their own unless that is null, and
    /// those of earlier messages.
    flushing: VecDeque<(Object, Request)>,
    /// How many requests the plug-in has taken.
    made: u64,
    has_posted: bool,
    peer: Option<Closing>,
    peer_left_at: Option<Instant>,
    closing_since: Option<Instant>,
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
            // SAFETY: the drop ends them all before it closes the connection.
            buffers: unsafe { Registrations::new(plugin, comm) },
            scratch: None,
            waiting: VecDeque::new(),
            open: VecDeque::new(),
            sizes: VecDeque::new(),
            flushing: VecDeque::new(),
            made: 0,
            has_posted: false,
            peer: None,
            peer_left_at: None,
            closing_since: None,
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
            let Some(&(handle, _)) = oldest else { return Ok(()) };
            // SAFETY: the request has not ended before, since it leaves `open` as soon as it does.
            let Some(received) = unsafe { self.plugin.test(handle) }? else { return Ok(()) };
            match self.open.pop_front().map(|it| it.1).filter(|it| it.is_for_owner) {
                Some(request) if self.is_send => self.sizes.push_back(request.bytes),
                Some(request) => {
                    let message = Request { bytes: received, ..request };
                    self.flushing.push_back((self.start_flush(&message)?, message));
                }
                None => {}
            }
        }
    }

    /// Returns null if the message needs no flush.
    fn start_flush(&self, message: &Request) -> Result<Object, String> {
        if !message.needs_flush || message.bytes == 0 {
            return Ok(std::ptr::null_mut());
        }
        // SAFETY: the message has arrived in this region.
        unsafe {
            self.plugin.flush(self.comm, message.region.clone()?, message.start, message.bytes)
        }
    }

    fn end_flushes(&mut self) -> Result<(), String> {
        while let Some(&(request, Request { bytes, .. })) = self.flushing.front() {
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
        let filler = match self.peer {
            Some(peer) if self.made >= peer.made => return Ok(false),
            Some(_) if self.is_send => Some(self.filler(0)?),
            Some(Closing { withdrawn_bytes: bytes @ 1.., .. }) => {
                Some(self.filler(bytes as usize)?)
            }
            _ => None,
        };
        let Some(next) = filler.as_ref().or(self.waiting.front()) else { return Ok(false) };
        // SAFETY: the bytes lie in the region, and nothing else uses them until the request ends,
        // apart from other fillers, which nothing reads.
        let handle = unsafe {
            match self.is_send {
                true => self.plugin.send(self.comm, next.region.clone()?, next.start, next.bytes),
                false => {
                    self.plugin.receive(self.comm, next.region.clone()?, next.start, next.bytes)
                }
            }
        }?;
        if !handle.is_null() {
            self.open.extend(filler.or_else(|| self.waiting.pop_front()).map(|it| (handle, it)));
            self.made += 1;
        }
        Ok(!handle.is_null())
    }

    /// Returns a request that only ends one of the other end's. All have the same size.
    fn filler(&mut self, bytes: usize) -> Result<Request, String> {
        let (memory, region) = match &mut self.scratch {
            Some(scratch) => scratch,
            none => {
                let size = whole_pages(0..bytes.max(1)).end;
                let (memory, _) =
                    SharedMemory::create(c"rcx-net", size).map_err(|it| it.to_string())?;
                // SAFETY: the connection is open, and keeps the mapping while it is registered.
                let region = unsafe { self.plugin.register(self.comm, memory.at(0), size) }?;
                none.insert((memory, region))
            }
        };
        Ok(Request {
            is_for_owner: false,
            ..Request::new(memory.at::<u8>(0).addr(), 0..bytes, Ok(*region))
        })
    }

    fn push(&mut self, request: Request) {
        self.has_posted = true;
        self.waiting.push_back(request);
        self.advance();
    }

    /// Whether the other end is waiting to get a caller's buffer back.
    fn owes_help(&self) -> bool {
        let is_owed =
            |it: Closing| it.withdrawn_bytes > 0 && (self.made < it.made || !self.open.is_empty());
        self.peer.is_some_and(is_owed) && self.failure.is_none() && self.peer_left_at.is_none()
    }

    /// Whether no more of the owner's requests can end.
    fn is_cut_off(&self) -> bool {
        let oldest = self.made - self.open.len() as u64;
        self.peer.is_some_and(|it| oldest >= it.made)
            || self.peer_left_at.is_some_and(|it| it.elapsed() >= TIME_TO_ARRIVE)
    }
}

impl Request {
    fn new(base: usize, range: Range<usize>, region: Result<Object, String>) -> Self {
        let (start, bytes) = ((base + range.start) as *mut u8, range.len());
        Self { start, bytes, region, needs_flush: false, buffer: None, is_for_owner: true }
    }

    fn on_gpu(memory: &GpuMemory, range: Range<usize>, region: Result<Object, String>) -> Self {
        assert!(range.end <= memory.bytes());
        let needs_flush = memory.route.needs_flush;
        Self { needs_flush, ..Self::new(memory.address() as usize, range, region) }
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
        let request = match (on_gpu(&range).zip(gpu), host) {
            (Some((range, (memory, region))), _) => Request::on_gpu(memory, range, Ok(*region)),
            (None, Some((memory, region))) => {
                Request::new(memory.mapping.at::<u8>(0).addr(), range, Ok(*region))
            }
            (None, None) => unreachable!("the range is registered"),
        };
        self.push(request);
    }

    fn pin(&mut self, buffer: &HostRegion) -> bool {
        self.buffers.of_host(buffer).is_ok()
    }

    unsafe fn post_in(&mut self, buffer: &Arc<HostRegion>, addresses: Range<usize>) {
        assert!(buffer.addresses.start <= addresses.start && addresses.end <= buffer.addresses.end);
        let request = Request::new(0, addresses, self.buffers.of_host(buffer));
        self.push(Request { buffer: Some(Arc::clone(buffer) as _), ..request });
    }

    unsafe fn post_on_gpu(&mut self, memory: &Arc<GpuMemory>, range: Range<usize>) {
        let request = Request::on_gpu(memory, range, self.buffers.of_gpu(memory));
        self.push(Request { buffer: Some(Arc::clone(memory) as _), ..request });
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
        let mut note = [0u64; 2];
        while has_event && self.peer_left_at.is_none() {
            match recv(
                self.socket.as_raw_fd(),
                bytemuck::bytes_of_mut(&mut note),
                MsgFlags::empty(),
            ) {
                Ok(16) => self.peer = Some(Closing { made: note[0], withdrawn_bytes: note[1] }),
                Err(Errno::EAGAIN) => break,
                _ => self.peer_left_at = Some(Instant::now()),
            }
        }
        self.advance();
        // Each tick would otherwise end only a request or two.
        let start = Instant::now();
        while self.owes_help() && start.elapsed() < TIME_TO_POLL {
            self.advance();
        }
    }

    fn try_close(&mut self) -> bool {
        let is_withdrawing = self.uses_callers_buffer();
        if self.closing_since.is_none() {
            self.waiting.clear();
            let sizes = self.open.iter().map(|it| it.1.bytes as u64);
            let note = [self.made, sizes.max().filter(|_| is_withdrawing).unwrap_or(0)];
            let _ =
                send(self.socket.as_raw_fd(), bytemuck::bytes_of(&note), MsgFlags::MSG_NOSIGNAL);
        }
        let since = *self.closing_since.get_or_insert_with(Instant::now);
        self.advance();
        let has_filled = !self.is_send
            || (self.memory.is_none() && !self.has_posted)
            || self.peer.is_some_and(|it| self.made >= it.made);
        let is_late = since.elapsed() >= TIME_TO_HELP
            || lock(&LAST_FORCED).is_some_and(|it| it.elapsed() < TIME_TO_HELP);
        (has_filled && !self.has_requests())
            || (is_late && self.uses_callers_buffer())
            || self.failure.is_some()
            || self.peer_left_at.is_some_and(|it| it.elapsed() >= TIME_TO_ARRIVE)
    }

    fn uses_callers_buffer(&self) -> bool {
        self.open.iter().chain(&self.flushing).any(|it| it.1.buffer.is_some())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let is_forced = self.uses_callers_buffer();
        self.buffers.end_all();
        // A connection that has failed has not waited for help, so it says nothing of the others.
        if is_forced && self.failure.is_none() {
            *lock(&LAST_FORCED) = Some(Instant::now());
        }
        if is_forced || !self.has_requests() {
            let (memory, gpu) =
                (self.memory.as_ref().map(|it| it.1), self.gpu.as_ref().map(|it| it.1));
            let regions = [memory, gpu, self.scratch.as_ref().map(|it| it.1)].into_iter().flatten();
            // SAFETY: this is the only code that ends these, and none is used again.
            unsafe {
                regions.for_each(|it| self.plugin.deregister(self.comm, it));
                self.plugin.close(self.comm, self.is_send);
            }
        }
        if self.has_requests() {
            // The plug-in may still use the memory of an open request, so it is leaked.
            std::mem::forget((self.memory.take(), self.gpu.take(), self.scratch.take()));
        }
    }
}
