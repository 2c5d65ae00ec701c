//! The sending end of a verbs connection. It writes messages as the receiver's credits allow, and
//! moves to another route when its rail fails.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::{Remote, Sge};
use super::device::PORT_IS_DOWN;
use super::host_buffers;
use super::notes::{FromReceiver, FromSender};
use super::queue_pair::{Event, QueuePair, Target, WINDOW};
use super::request::{Place, Request};
use super::search::{Search, Side};
use super::socket::NoteSocket;
use super::staged_copies::StagedCopies;
use super::{Adapters, Route};
use crate::base::log;
use crate::base::os::Descriptor;
use crate::base::os::registered::HostRegion;
use crate::transport::gpu_memory::{Direction, GpuMemory};
use crate::transport::monitor::MonitoredEnd;
use crate::transport::net::{Completion, NetComm, NetMemory};

/// The socket may close before the acknowledgement of the last message has arrived.
const TIME_TO_ACKNOWLEDGE: Duration = Duration::from_millis(200);

pub(super) struct Sender {
    adapters: &'static Adapters,
    socket: NoteSocket,
    search: Search,
    route: Route,
    route_number: u32,
    /// Whether the receiver has said from which message to resume on this route.
    is_resumed: bool,
    memory: Option<Arc<NetMemory>>,
    gpu: Option<Arc<GpuMemory>>,
    fetches: Fetches,
    /// The requests that have not ended.
    requests: VecDeque<Request>,
    /// Counts of messages, each at least the one before it.
    ended: u64,
    arrived: u64,
    sent: u64,
    credit: u64,
    closed_at: Option<Instant>,
    failure: Option<String>,
}

/// Brings messages from device memory to staging memory.
struct Fetches {
    copies: StagedCopies,
    /// The last message that was asked for.
    message: Option<u64>,
}

impl Fetches {
    /// Returns whether the message is there yet. Its request must not have ended, and no queue pair
    /// may be sending it.
    fn fetch(&mut self, message: u64, request: &mut Request) -> Result<bool, String> {
        if self.message.replace(message) != Some(message) {
            self.copies.stage(request)?;
            // SAFETY: the request's staging memory is read only once all copies have ended.
            unsafe { self.copies.push(message, request, request.range.len(), Direction::ToHost) };
        }
        self.copies.advance().map(|()| self.copies.oldest().is_none())
    }
}

impl Sender {
    pub fn new(adapters: &'static Adapters, socket: Descriptor, search: Search) -> Self {
        Self {
            adapters,
            socket: NoteSocket::new(socket),
            search,
            route: Route::None,
            route_number: 0,
            is_resumed: false,
            memory: None,
            gpu: None,
            fetches: Fetches { copies: StagedCopies::new(adapters, 0), message: None },
            requests: VecDeque::new(),
            ended: 0,
            arrived: 0,
            sent: 0,
            credit: 0,
            closed_at: None,
            failure: None,
        }
    }

    /// Returns `None` until the first route is proven, or all have failed.
    pub fn try_connect(&mut self) -> Option<Result<(), String>> {
        self.serve(true);
        self.failure().map(Err).or(self.is_resumed.then_some(Ok(())))
    }

    fn failure(&self) -> Option<String> {
        let is_closed = self.closed_at.is_some_and(|it| it.elapsed() >= TIME_TO_ACKNOWLEDGE);
        self.failure.clone().or_else(|| is_closed.then(|| "it closed the connection".into()))
    }

    fn read_notes(&mut self) {
        self.socket.flush();
        while self.closed_at.is_none() {
            match self.socket.receive(|_| {}) {
                Ok(None) => return,
                Ok(Some(note)) => self.take_note(note),
                Err(_) => self.closed_at = Some(Instant::now()),
            }
        }
    }

    fn take_note(&mut self, note: FromReceiver) {
        match note {
            FromReceiver::Answer { route, address } => {
                self.search.take_answer(route, address, &mut self.socket)
            }
            FromReceiver::Resume { route, arrived } if route == self.route_number => {
                if !(self.arrived..=self.sent).contains(&arrived) {
                    self.failure =
                        Some("its adapter has lost messages that it acknowledged".into());
                    return;
                }
                self.note_arrivals(arrived);
                (self.sent, self.credit, self.is_resumed) = (arrived, arrived, true);
            }
            FromReceiver::Broken { route, cause } if route == self.route_number => {
                self.abandon_rail(Side::Receiver, &cause)
            }
            FromReceiver::Counts { posted, arrived } if self.is_resumed => {
                self.note_arrivals(arrived);
                self.credit = posted;
            }
            FromReceiver::Closing { arrived } => self.note_arrivals(arrived),
            _ => {}
        }
    }

    fn note_arrivals(&mut self, arrived: u64) {
        if arrived > self.arrived {
            self.arrived = arrived;
            self.search.note_progress();
        }
    }

    fn abandon_rail(&mut self, side: Side, cause: &str) {
        if let Route::Rail(_) = self.route {
            (self.route, self.is_resumed) = (Route::None, false);
            self.search.note_break(side, cause, self.posted() > self.arrived);
        }
    }

    fn posted(&self) -> u64 {
        self.ended + self.requests.len() as u64
    }

    fn find_route(&mut self) {
        if self.closed_at.is_some() || self.failure.is_some() {
            return;
        }
        match self.search.advance(&mut self.socket, self.memory.as_deref()) {
            Ok(None) => {}
            Ok(Some((number, route))) => {
                // This destroys the old queue pair, so nothing more leaves on it.
                (self.route, self.route_number, self.is_resumed) = (route, number, false);
                self.fetches.copies.note_new_route();
                self.socket.send(&FromSender::Use { route: number }, &[]);
            }
            Err(problem) => self.failure = Some(problem),
        }
    }

    fn advance(&mut self) {
        match &self.route {
            _ if !self.is_resumed || self.failure.is_some() => {}
            Route::Socket => self.advance_on_socket(),
            _ => {
                if let Err(cause) = self.advance_on_rail() {
                    self.abandon_rail(Side::Sender, &cause);
                }
            }
        }
        // A fetch that a new route has made needless must end too, since it holds the GPU's memory.
        if self.failure.is_none() {
            self.failure = self.fetches.copies.advance().err();
        }
    }

    fn advance_on_socket(&mut self) {
        while self.sent < self.credit.min(self.posted()) && self.socket.flush() {
            let request = &mut self.requests[(self.sent - self.ended) as usize];
            if let Place::Gpu(..) = request.place {
                match self.fetches.fetch(self.sent, request) {
                    Ok(true) => {}
                    Ok(false) => return,
                    Err(cause) => return self.failure = Some(cause),
                }
            }
            let start = request.host_address(self.memory.as_deref());
            // SAFETY: the range is valid, and nothing writes it until the request ends.
            let message = unsafe { std::slice::from_raw_parts(start, request.range.len()) };
            self.socket.send(&FromSender::Message, message);
            self.sent += 1;
        }
    }

    /// Posts writes before it polls for completions, since the peer is waiting for the writes.
    fn advance_on_rail(&mut self) -> Result<(), String> {
        while let Route::Rail(pair) = &mut self.route {
            let posted = self.ended + self.requests.len() as u64;
            while self.sent < posted.min(self.credit).min(self.arrived + WINDOW) {
                let request = &mut self.requests[(self.sent - self.ended) as usize];
                let source = match source_of(request, pair, self.memory.as_deref(), self.adapters)?
                {
                    Some(source) => source,
                    None => match (self.fetches.fetch(self.sent, request), &request.place) {
                        (Ok(true), Place::Gpu(_, Some(staging))) => staging
                            .region(&pair.rail, self.adapters)?
                            .local(&(0..request.range.len())),
                        (Ok(_), _) => break,
                        (Err(cause), _) => {
                            self.failure = Some(cause);
                            return Ok(());
                        }
                    },
                };
                if !write_message(pair, self.sent, source, self.adapters)? {
                    self.failure = Some("it has no room for a message of this size".into());
                    return Ok(());
                }
                self.sent += 1;
            }
            match pair.poll() {
                Ok(Some(Event::Written(count))) => self.note_arrivals(count),
                Ok(Some(Event::Received(credit))) => {
                    self.credit += u64::from(credit.wrapping_sub(self.credit as u32))
                }
                _ if pair.rail.has_gone_down() => return Err(PORT_IS_DOWN.into()),
                outcome => return outcome.map(drop),
            }
        }
        Ok(())
    }
}

/// Returns `None` if the message must be staged. `own` is the connection's memory.
fn source_of(
    Request { range, place }: &Request,
    pair: &mut QueuePair,
    own: Option<&NetMemory>,
    adapters: &Adapters,
) -> Result<Option<Sge>, String> {
    Ok(match place {
        Place::Own => Some(pair.own_region(own, 0, &adapters.config)?.local(range)),
        Place::Buffer(buffer) => Some(buffer.source(pair, range.len(), adapters)?),
        Place::Gpu(memory, _) => pair.reach(memory, 0, adapters)?.map(|it| it.local(range)),
    })
}

/// Returns false if the message is too large for its target.
fn write_message(
    pair: &mut QueuePair,
    number: u64,
    mut source: Sge,
    adapters: &Adapters,
) -> Result<bool, String> {
    let (config, bytes) = (&adapters.config, source.length);
    // SAFETY: the table is in the control memory. A credit has shown that this entry is there, and
    // later credits write the same values to it, if any.
    let Target { address, key, room } = unsafe { pair.target(number).read_volatile() };
    let target = Remote { remote_addr: address, rkey: key };
    if bytes > room {
        return Ok(false);
    }
    // Switches route only writes without immediate data adaptively. So the data goes in a plain
    // write, and an empty write that completes after it carries the size.
    let is_adaptive = config.has_adaptive_routing.unwrap_or(!pair.rail.port.is_ethernet());
    if is_adaptive && bytes as usize > config.adaptive_routing_bytes {
        let rest = Sge { length: 0, ..source };
        pair.write(std::mem::replace(&mut source, rest), target, None, None)?;
    }
    pair.write(source, target, Some(bytes), Some(number + 1)).map(|()| true)
}

impl NetComm for Sender {
    fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()> {
        self.memory = Some(Arc::clone(memory));
        if let Route::Rail(pair) = &mut self.route
            && let Err(cause) = pair.register(&memory.mapping, 0, &self.adapters.config)
        {
            self.abandon_rail(Side::Sender, &cause);
        }
        Ok(())
    }

    fn register_gpu(&mut self, memory: &Arc<GpuMemory>) -> io::Result<()> {
        if let Route::Rail(pair) = &mut self.route {
            pair.reach(memory, 0, self.adapters).map_err(io::Error::other)?;
        }
        self.gpu = Some(Arc::clone(memory));
        Ok(())
    }

    unsafe fn post(&mut self, range: Range<usize>) {
        self.requests.push_back(Request::new(range, self.memory.as_deref(), self.gpu.as_ref()));
        self.advance();
    }

    fn pin(&mut self, buffer: &HostRegion) -> bool {
        host_buffers::try_pin(buffer, &self.route, 0, self.adapters)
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
        if !self.is_resumed || !matches!(self.route, Route::Rail(_)) {
            self.read_notes();
            self.find_route();
        }
        self.advance();
        let has_arrived = self.ended < self.arrived;
        if has_arrived && self.fetches.copies.oldest().is_none_or(|it| it > self.ended) {
            self.ended += 1;
            return Ok(Completion::Done(self.requests.pop_front().map_or(0, |it| it.range.len())));
        }
        // A receiver that has the message may close while its fetch is still running.
        let failure = if has_arrived { self.failure.clone() } else { self.failure() };
        failure.map_or(Ok(Completion::Pending(0)), |it| Err(io::Error::other(it)))
    }

    fn has_unsent(&self) -> bool {
        false
    }
}

impl MonitoredEnd for Sender {
    fn socket(&self) -> &Descriptor {
        self.socket.descriptor()
    }

    fn serve(&mut self, has_event: bool) {
        if has_event {
            self.read_notes();
        }
        self.advance();
        self.find_route();
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if let Route::Rail(pair) = &self.route
            && self.adapters.config.is_verbose
            && self.ended > 0
        {
            let (route, messages, requests) =
                (self.search.describe(), self.ended, pair.work_requests);
            log::line(format_args!(
                "{route} carried {messages} messages in {requests} work requests"
            ));
        }
    }
}
