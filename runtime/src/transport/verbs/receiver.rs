//! The receiving end of a verbs connection. It gives the sender credits, and follows its choice of
//! route.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::abi::Remote;
use super::device::PORT_IS_DOWN;
use super::host_buffers;
use super::notes::{FromReceiver, FromSender};
use super::queue_pair::{Address, Event, QueuePair, Target, WINDOW};
use super::request::{Place, Request};
use super::socket::NoteSocket;
use super::staged_copies::StagedCopies;
use super::{Adapters, Route, TARGET_ACCESS};
use crate::base::os::Descriptor;
use crate::base::os::registered::HostRegion;
use crate::transport::gpu_memory::{Direction, GPU_OFFSET, GpuMemory};
use crate::transport::monitor::MonitoredEnd;
use crate::transport::net::{Completion, NetComm, NetMemory};

pub(super) struct Receiver {
    adapters: &'static Adapters,
    socket: NoteSocket,
    route: Route,
    route_number: u32,
    offered: Option<(u32, QueuePair)>,
    memory: Option<Arc<NetMemory>>,
    gpu: Option<Arc<GpuMemory>>,
    copies: StagedCopies,
    /// The requests whose messages have not arrived, and those whose messages have but that `test`
    /// has not ended. The range of such a request is its message's.
    requests: VecDeque<Request>,
    arrivals: VecDeque<Request>,
    /// How many of the last `arrivals` wait for a flush, and how many of those the running flush
    /// covers.
    unflushed: usize,
    flushing: usize,
    /// Counts of messages: those that have arrived, and those that the sender may send.
    arrived: u64,
    credit: u64,
    /// The count of arrivals that the sender was last told on the socket.
    acknowledged: u64,
    credits_on_the_way: u64,
    is_closed: bool,
    is_dropped: bool,
    failure: Option<String>,
}

impl Receiver {
    pub fn new(adapters: &'static Adapters, socket: Descriptor) -> Self {
        Self {
            adapters,
            socket: NoteSocket::new(socket),
            route: Route::None,
            route_number: 0,
            offered: None,
            memory: None,
            gpu: None,
            copies: StagedCopies::new(adapters, TARGET_ACCESS),
            requests: VecDeque::new(),
            arrivals: VecDeque::new(),
            unflushed: 0,
            flushing: 0,
            arrived: 0,
            credit: 0,
            acknowledged: 0,
            credits_on_the_way: 0,
            is_closed: false,
            is_dropped: false,
            failure: None,
        }
    }

    fn note_arrival(&mut self, bytes: usize) {
        self.arrived += 1;
        let Some(mut request) = self.requests.pop_front().filter(|it| bytes <= it.range.len())
        else {
            return self.failure = Some("it sent a message that is too large".into());
        };
        request.range.end = request.range.start + bytes;
        // SAFETY: the request has these bytes, and `test` ends it only after the copy.
        unsafe { self.copies.push(self.arrived - 1, &request, bytes, Direction::ToGpu) };
        // Requests end in order, so any other waits behind those that need a flush.
        self.unflushed += usize::from(self.unflushed > 0 || byte_to_flush(&request).is_some());
        self.arrivals.push_back(request);
    }

    fn read_notes(&mut self) {
        self.socket.flush();
        while !self.is_closed {
            let (mut bytes, request) = (0, self.requests.front_mut());
            let note = self.socket.receive(|payload| {
                bytes = payload.len();
                let Some(request) = request.filter(|it| (1..=it.range.len()).contains(&bytes))
                else {
                    return;
                };
                if let Err(cause) = self.copies.stage(request) {
                    return self.failure = Some(cause);
                }
                let target = request.host_address(self.memory.as_deref());
                // SAFETY: `post` checked the range, which nothing else uses until its request ends.
                unsafe { target.copy_from(payload.as_ptr(), bytes) };
            });
            match note {
                Ok(None) => return,
                Ok(Some(FromSender::Message)) => self.note_arrival(bytes),
                Ok(Some(FromSender::Withdraw)) => self.offered = None,
                Ok(Some(FromSender::Offer { route, rail, address })) => {
                    let answer = self.take_offer(rail, &address);
                    let address = answer.as_ref().map(|it| it.address).map_err(String::clone);
                    self.offered = answer.ok().map(|it| (route, it));
                    self.socket.send(&FromReceiver::Answer { route, address }, &[]);
                }
                Ok(Some(FromSender::Use { route })) => self.switch_to(route),
                Err(_) => {
                    self.leave_route();
                    (self.offered, self.is_closed) = (None, true);
                }
            }
        }
    }

    fn take_offer(&self, rail: usize, sender: &Address) -> Result<QueuePair, String> {
        let Adapters { rails, config, .. } = self.adapters;
        let mut pair = QueuePair::new(rails.get(rail).ok_or("it has no such port")?, config)?;
        if let Some(memory) = &self.memory {
            pair.register(&memory.mapping, TARGET_ACCESS, config)?;
        }
        if let Some(memory) = &self.gpu {
            pair.reach(memory, TARGET_ACCESS, self.adapters)?;
        }
        pair.connect(sender, config.traffic_classes[1], config).map(|()| pair)
    }

    fn switch_to(&mut self, route: u32) {
        self.leave_route();
        self.copies.note_new_route();
        let offered = self.offered.take().filter(|it| it.0 == route);
        self.route = offered.map_or(Route::Socket, |it| Route::Rail(it.1));
        (self.route_number, self.credit, self.credits_on_the_way) = (route, self.arrived, 0);
        self.socket.send(&FromReceiver::Resume { route, arrived: self.arrived }, &[]);
    }

    fn leave_route(&mut self) {
        let Route::Rail(mut pair) = std::mem::replace(&mut self.route, Route::None) else { return };
        let mut path = std::mem::take(&mut pair.gpu);
        pair.close().into_iter().for_each(|bytes| self.note_arrival(bytes as usize));
        // The sender will not repeat these messages, so they need their flush even if the adapter
        // has failed. Any other read of the GPU's memory then takes its place. Nobody reads the last
        // arrivals of a connection that is being dropped.
        if let Some((memory, offset)) = last_byte_to_flush(&self.arrivals)
            && self.unflushed > 0
            && !self.is_dropped
            && !path.flush((memory, offset), &self.adapters.config)
        {
            let mut read = Request::on_gpu(memory, offset..offset + 1);
            self.failure = self.failure.take().or(self.copies.stage(&mut read).err());
            let first = self.arrived - self.unflushed as u64;
            // SAFETY: only this copy uses the staging memory.
            unsafe { self.copies.push(first, &read, 1, Direction::ToHost) };
        }
        (self.unflushed, self.flushing) = (0, 0);
    }

    fn advance(&mut self) {
        let posted = self.arrived + WINDOW.min(self.requests.len() as u64);
        if let Route::Socket = self.route
            && (posted, self.arrived) != (self.credit, self.acknowledged)
        {
            (self.credit, self.acknowledged) = (posted, self.arrived);
            self.socket.send(&FromReceiver::Counts { posted, arrived: self.arrived }, &[]);
        }
        if let Err(cause) = self.advance_on_rail() {
            self.leave_route();
            self.socket.send(&FromReceiver::Broken { route: self.route_number, cause }, &[]);
        }
        if self.failure.is_none() {
            self.failure = self.copies.advance().err();
        }
    }

    fn advance_on_rail(&mut self) -> Result<(), String> {
        while let Route::Rail(pair) = &self.route {
            if pair.rail.has_gone_down() {
                return Err(PORT_IS_DOWN.into());
            }
            match pair.poll()? {
                Some(Event::Received(bytes)) => self.note_arrival(bytes as usize),
                Some(Event::Written(_)) => self.credits_on_the_way -= 1,
                None => return self.flush().and_then(|()| self.give_credit()),
            }
        }
        Ok(())
    }

    /// One flush covers all that arrived before it began.
    fn flush(&mut self) -> Result<(), String> {
        if let Route::Rail(QueuePair { gpu: path, .. }) = &mut self.route
            && self.unflushed > 0
            && path.has_flushed()?
        {
            self.unflushed -= self.flushing;
            self.flushing = self.unflushed;
            if let Some(byte) = last_byte_to_flush(&self.arrivals).filter(|_| self.flushing > 0) {
                path.start_flush(byte, &self.adapters.config)?;
            }
        }
        Ok(())
    }

    /// Tells the sender of newly posted receives. It waits until that at least doubles the sender's
    /// credit, so that one write covers many receives.
    fn give_credit(&mut self) -> Result<(), String> {
        let Route::Rail(pair) = &mut self.route else { return Ok(()) };
        let (left, open) = (self.credit - self.arrived, WINDOW.min(self.requests.len() as u64));
        if open == left || open < 2 * left || self.credits_on_the_way == WINDOW {
            return Ok(());
        }
        let numbers = self.credit..self.arrived + open;
        for (number, request) in numbers.clone().zip(self.requests.range_mut(left as usize..)) {
            let Remote { remote_addr: address, rkey: key } =
                target_of(request, pair, self.memory.as_deref(), &mut self.copies, self.adapters)?;
            let room = request.range.len() as u32;
            // SAFETY: the table lies in the queue pair's control memory, where the adapter only
            // reads it. The entry's earlier message has arrived.
            unsafe { pair.target(number).write(Target { address, key, room }) };
        }
        self.credit = numbers.end;
        self.credits_on_the_way += 1;
        pair.write_credit(numbers)
    }
}

/// Returns where the sender is to write, and gives the request staging memory exactly if that is
/// the place. `own` is the connection's memory.
fn target_of(
    request: &mut Request,
    pair: &mut QueuePair,
    own: Option<&NetMemory>,
    copies: &mut StagedCopies,
    adapters: &Adapters,
) -> Result<Remote, String> {
    let start = request.range.start;
    match &mut request.place {
        Place::Own => return Ok(pair.own_region(own, TARGET_ACCESS, &adapters.config)?.at(start)),
        Place::Buffer(buffer) => return buffer.target(pair, TARGET_ACCESS, adapters),
        Place::Gpu(memory, staging) => {
            if let Some(region) = pair.reach(memory, TARGET_ACCESS, adapters)? {
                *staging = None;
                return Ok(region.at(start));
            }
        }
    }
    copies.stage(request)?;
    let Place::Gpu(_, Some(staging)) = &request.place else { unreachable!("it has been staged") };
    Ok(staging.region(&pair.rail, adapters)?.remote())
}

/// Returns the first byte of an arrival that the GPU may not see yet.
fn byte_to_flush(arrival: &Request) -> Option<(&Arc<GpuMemory>, usize)> {
    let Place::Gpu(memory, None) = &arrival.place else { return None };
    (memory.route.needs_flush && !arrival.range.is_empty()).then_some((memory, arrival.range.start))
}

fn last_byte_to_flush(arrivals: &VecDeque<Request>) -> Option<(&Arc<GpuMemory>, usize)> {
    arrivals.iter().rev().find_map(byte_to_flush)
}

impl NetComm for Receiver {
    fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()> {
        if memory.mapping.bytes() >= GPU_OFFSET {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.memory = Some(Arc::clone(memory));
        Ok(())
    }

    fn register_gpu(&mut self, memory: &Arc<GpuMemory>) -> io::Result<()> {
        if let Route::Rail(pair) = &mut self.route {
            pair.reach(memory, TARGET_ACCESS, self.adapters).map_err(io::Error::other)?;
        }
        self.gpu = Some(Arc::clone(memory));
        Ok(())
    }

    unsafe fn post(&mut self, range: Range<usize>) {
        self.requests.push_back(Request::new(range, self.memory.as_deref(), self.gpu.as_ref()));
        self.advance();
    }

    fn pin(&mut self, buffer: &HostRegion) -> bool {
        host_buffers::try_pin(buffer, &self.route, TARGET_ACCESS, self.adapters)
    }

    unsafe fn post_in(&mut self, buffer: &Arc<HostRegion>, addresses: Range<usize>) {
        self.requests.push_back(Request::in_buffer(buffer, addresses));
        self.advance();
    }

    unsafe fn post_on_gpu(&mut self, memory: &Arc<GpuMemory>, range: Range<usize>) {
        self.requests.push_back(Request::on_gpu(memory, range));
        self.advance();
    }

    fn test(&mut self) -> io::Result<Completion> {
        if !matches!(self.route, Route::Rail(_)) {
            self.read_notes();
        }
        self.advance();
        let next = self.arrived - self.arrivals.len() as u64;
        let is_copied = self.copies.oldest().is_none_or(|it| it > next);
        let size = if self.arrivals.len() > self.unflushed && is_copied {
            self.arrivals.pop_front().map(|it| it.range.len())
        } else {
            None
        };
        match (&self.failure, size) {
            (Some(failure), _) => Err(io::Error::other(failure.clone())),
            (None, Some(bytes)) => Ok(Completion::Done(bytes)),
            (None, None) if self.is_closed && self.arrivals.is_empty() => Ok(Completion::Closed),
            (None, None) => Ok(Completion::Pending(0)),
        }
    }

    fn has_unsent(&self) -> bool {
        false
    }
}

impl MonitoredEnd for Receiver {
    fn socket(&self) -> &Descriptor {
        self.socket.descriptor()
    }

    fn serve(&mut self, has_event: bool) {
        if has_event {
            self.read_notes();
        }
        self.advance();
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.is_dropped = true;
        self.leave_route();
        self.socket.send(&FromReceiver::Closing { arrived: self.arrived }, &[]);
    }
}
