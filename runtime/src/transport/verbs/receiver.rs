//! The receiving end of a verbs connection. It gives the sender credits, and follows its choice of
//! route.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::device::PORT_IS_DOWN;
use super::gpu_path::{Arrival, GpuPath};
use super::host_buffers::{self, Request};
use super::notes::{FromReceiver, FromSender};
use super::queue_pair::{Address, Event, QueuePair, Target, WINDOW};
use super::socket::NoteSocket;
use super::staged_copies::StagedCopies;
use super::{Adapters, Route, TARGET_ACCESS};
use crate::base::os::Descriptor;
use crate::base::os::registered::HostRegion;
use crate::transport::gpu_memory::{Direction, GPU_OFFSET, GpuMemory, is_registered, on_gpu};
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
    /// The requests whose messages have not arrived, and the sizes of those that have but that
    /// `test` has not returned.
    requests: VecDeque<Request>,
    sizes: VecDeque<usize>,
    /// How many of the last `sizes` wait for a flush, how many of those the running flush covers,
    /// and the last message in device memory among them.
    unflushed: usize,
    flushing: usize,
    last_unflushed: Range<usize>,
    /// Counts of messages: those that have arrived, and those that the sender may send.
    arrived: u64,
    credit: u64,
    /// The count of arrivals that the sender was last told on the socket.
    acknowledged: u64,
    credits_on_the_way: u64,
    is_closed: bool,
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
            sizes: VecDeque::new(),
            unflushed: 0,
            flushing: 0,
            last_unflushed: 0..0,
            arrived: 0,
            credit: 0,
            acknowledged: 0,
            credits_on_the_way: 0,
            is_closed: false,
            failure: None,
        }
    }

    fn note_arrival(&mut self, bytes: usize, arrival: Arrival) {
        self.arrived += 1;
        let range = self.requests.pop_front().map(|it| it.range);
        let Some(range) = range.filter(|it| bytes <= it.len()) else {
            return self.failure = Some("it sent a message that is too large".into());
        };
        self.sizes.push_back(bytes);
        let message = on_gpu(&(range.start..range.start + bytes)).filter(|_| bytes > 0);
        match (message.zip(self.gpu.as_ref()), arrival) {
            (Some((message, _)), Arrival::NeedsFlush) => {
                (self.last_unflushed, self.unflushed) = (message, self.unflushed + 1)
            }
            (Some((message, _)), Arrival::NeedsUpload) => {
                // SAFETY: `post` checked the range, and `test` ends its request only after the copy.
                unsafe { self.copies.push(self.arrived - 1, message, Direction::ToGpu) };
            }
            // Requests end in order, so this one waits behind those that need a flush.
            _ => self.unflushed += usize::from(self.unflushed > 0),
        }
    }

    fn read_notes(&mut self) {
        self.socket.flush();
        while !self.is_closed {
            let (mut bytes, request) = (0, self.requests.front());
            let note = self.socket.receive(|payload| {
                bytes = payload.len();
                let Some(request) = request.filter(|it| (1..=it.range.len()).contains(&bytes))
                else {
                    return;
                };
                let target = match on_gpu(&request.range).zip(self.gpu.as_ref()) {
                    Some((range, gpu)) => match gpu.staging() {
                        Ok(staging) => staging.at::<u8>(0).wrapping_add(range.start),
                        Err(cause) => return self.failure = Some(cause),
                    },
                    None => request.host_address(self.memory.as_deref()),
                };
                // SAFETY: `post` checked the range, which nothing else uses until its request ends.
                unsafe { target.copy_from(payload.as_ptr(), bytes) };
            });
            match note {
                Ok(None) => return,
                Ok(Some(FromSender::Message)) => self.note_arrival(bytes, Arrival::NeedsUpload),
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
            GpuPath::of(&mut pair, memory, TARGET_ACCESS, self.adapters)?;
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
        let path = pair.gpu.take();
        let arrival = path.as_ref().map_or(Arrival::Complete, GpuPath::arrival);
        pair.close().into_iter().for_each(|bytes| self.note_arrival(bytes as usize, arrival));
        // The sender will not repeat these messages, so they need their flush even if the adapter
        // has failed. Any other read of the GPU's memory then takes its place.
        if let Some(mut path) = path.filter(|_| self.unflushed > 0 && self.gpu.is_some())
            && !path.flush(&self.last_unflushed)
        {
            let (first, start) = (self.arrived - self.unflushed as u64, self.last_unflushed.start);
            // SAFETY: the byte's message has bypassed the staging memory, and its request ends only
            // after the copy.
            unsafe { self.copies.push(first, start..start + 1, Direction::ToHost) };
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
        if let Some(gpu) = self.gpu.as_ref().filter(|_| self.failure.is_none()) {
            self.failure = self.copies.advance(gpu).err();
        }
    }

    fn advance_on_rail(&mut self) -> Result<(), String> {
        while let Route::Rail(pair) = &self.route {
            if pair.rail.has_gone_down() {
                return Err(PORT_IS_DOWN.into());
            }
            let arrival = pair.gpu.as_ref().map_or(Arrival::Complete, GpuPath::arrival);
            match pair.poll()? {
                Some(Event::Received(bytes)) => self.note_arrival(bytes as usize, arrival),
                Some(Event::Written(_)) => self.credits_on_the_way -= 1,
                None => return self.flush().and_then(|()| self.give_credit()),
            }
        }
        Ok(())
    }

    /// One flush covers all that arrived before it began.
    fn flush(&mut self) -> Result<(), String> {
        if let Route::Rail(QueuePair { gpu: Some(path), .. }) = &mut self.route
            && self.unflushed > 0
            && path.has_flushed()?
        {
            self.unflushed -= self.flushing;
            self.flushing = self.unflushed;
            if self.flushing > 0 {
                path.start_flush(&self.last_unflushed)?;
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
        for (number, Request { range, buffer }) in
            numbers.clone().zip(self.requests.range(left as usize..))
        {
            let (start, offset) = match (buffer, on_gpu(range).zip(self.gpu.as_ref())) {
                (Some(buffer), _) => (buffer.target(pair, TARGET_ACCESS, self.adapters)?, 0),
                (None, Some((range, gpu))) => (
                    GpuPath::of(pair, gpu, TARGET_ACCESS, self.adapters)?.region.remote(),
                    range.start,
                ),
                (None, None) => {
                    if pair.data.is_none() {
                        let memory = self.memory.as_ref().expect("`post` has checked it");
                        pair.register(&memory.mapping, TARGET_ACCESS, &self.adapters.config)?;
                    }
                    (pair.data.as_ref().expect("it is registered").remote(), range.start)
                }
            };
            let (address, key) = (start.remote_addr + offset as u64, start.rkey);
            // SAFETY: the table lies in the queue pair's control memory, where the adapter only
            // reads it. The entry's earlier message has arrived.
            unsafe { pair.target(number).write(Target { address, key, room: range.len() as u32 }) };
        }
        self.credit = numbers.end;
        self.credits_on_the_way += 1;
        pair.write_credit(numbers)
    }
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
            GpuPath::of(pair, memory, TARGET_ACCESS, self.adapters).map_err(io::Error::other)?;
        }
        self.gpu = Some(Arc::clone(memory));
        Ok(())
    }

    unsafe fn post(&mut self, range: Range<usize>) {
        assert!(is_registered(&range, self.memory.as_deref(), self.gpu.as_deref()));
        self.requests.push_back(Request { range, buffer: None });
        self.advance();
    }

    fn pin(&mut self, buffer: &HostRegion) -> bool {
        host_buffers::try_pin(buffer, &self.route, TARGET_ACCESS, self.adapters)
    }

    unsafe fn post_in(&mut self, buffer: &Arc<HostRegion>, addresses: Range<usize>) {
        self.requests.push_back(Request::in_buffer(buffer, addresses));
        self.advance();
    }

    fn test(&mut self) -> io::Result<Completion> {
        if !matches!(self.route, Route::Rail(_)) {
            self.read_notes();
        }
        self.advance();
        let next = self.arrived - self.sizes.len() as u64;
        let is_copied = self.copies.oldest().is_none_or(|it| it > next);
        let size = if self.sizes.len() > self.unflushed && is_copied {
            self.sizes.pop_front()
        } else {
            None
        };
        match (&self.failure, size) {
            (Some(failure), _) => Err(io::Error::other(failure.clone())),
            (None, Some(bytes)) => Ok(Completion::Done(bytes)),
            (None, None) if self.is_closed && self.sizes.is_empty() => Ok(Completion::Closed),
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
        // Nobody reads the last arrivals, so they need no flush or copy.
        self.gpu = None;
        self.leave_route();
        self.socket.send(&FromReceiver::Closing { arrived: self.arrived }, &[]);
    }
}
