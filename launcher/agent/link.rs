//! The agent's end of its connections to the head: it reads and writes frames, sends heartbeats,
//! takes over a new connection and keeps the lease. No call blocks. `conn` shares it between threads.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::unistd::{read, write};

use super::conn::make_nonblocking;
use super::handover::{Handover, HandoverSocket, Remains};
use crate::protocol::frame::Decoder;
use crate::protocol::resume::{Liveness, Outbox};
use crate::protocol::{
    self, AgentId, ConnReport, ConnRequest, Init, RECONNECT_FOR, ToAgent, ToHead,
};

#[derive(Clone, Copy, PartialEq)]
pub enum HeadState {
    Present,
    /// The lease has run out. The head may still come back for the results.
    Overdue,
    /// The head has closed the connection for good.
    Gone,
}

pub struct Link {
    pub outbox: Outbox,
    pub state: HeadState,
    /// `None` while there is no connection.
    streams: Option<Streams>,
    /// When the connection's input ended. Its output may still work: sshd closes only the input if
    /// the agent's reaper is killed.
    closed_at: Option<Instant>,
    serial: u32,
    socket: HandoverSocket,
    /// Each message with the length of its frame.
    inbox: VecDeque<(ToAgent, u64)>,
    /// Counts only what has left the inbox, so a slow disk here holds back the head's files.
    received: u64,
    liveness: Liveness,
    lease: Option<Duration>,
    is_local: bool,
    host_timeout: Option<Duration>,
    /// When [`Self::receive`] last ran. Only the wall clock counts a host's sleep.
    last_run: SystemTime,
    freeze: Option<Duration>,
}

struct Streams {
    input: OwnedFd,
    output: OwnedFd,
    decoder: Decoder,
    /// The process that handed over the streams exits when this closes.
    _helper: Option<OwnedFd>,
}

impl Streams {
    fn new([input, output]: [OwnedFd; 2], helper: Option<OwnedFd>) -> io::Result<Self> {
        make_nonblocking(&input)?;
        make_nonblocking(&output)?;
        // What a pipe does not take, sshd buffers at a high cost. Larger pipes are only faster, and
        // these may be sockets, so failure is ignored.
        for pipe in [&input, &output] {
            let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(1 << 20));
        }
        Ok(Self { input, output, decoder: Decoder::default(), _helper: helper })
    }
}

impl Link {
    /// Starts on stdin and stdout.
    pub fn new(agent_id: AgentId, init: &Init) -> io::Result<Self> {
        let stdio =
            [io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?];
        let mut outbox = Outbox::default();
        outbox.push_unnumbered(&ToHead::Conn(ConnReport::AgentId(agent_id)));
        Ok(Self {
            outbox,
            state: HeadState::Present,
            streams: Some(Streams::new(stdio, None)?),
            closed_at: None,
            serial: 0,
            socket: HandoverSocket::open(agent_id)?,
            inbox: VecDeque::new(),
            received: 0,
            liveness: Liveness::new(protocol::heartbeat_interval(init.host_timeout)),
            lease: init.host_timeout.filter(|_| !init.is_local).map(protocol::lease),
            is_local: init.is_local,
            host_timeout: init.host_timeout,
            last_run: SystemTime::now(),
            freeze: None,
        })
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let streams = self.streams.as_ref();
        let reading = streams
            .filter(|_| self.is_connected())
            .map(|it| PollFd::new(it.input.as_fd(), PollFlags::POLLIN));
        let writing = (streams.filter(|_| self.outbox.has_unwritten()))
            .map(|it| PollFd::new(it.output.as_fd(), PollFlags::POLLOUT));
        reading.into_iter().chain(writing).chain(self.socket.interests())
    }

    /// Takes any new connection, reads what has arrived and checks the lease.
    pub fn receive(&mut self) {
        let gap = std::mem::replace(&mut self.last_run, SystemTime::now()).elapsed().ok();
        let is_freeze = |gap: &Duration| self.host_timeout.is_some_and(|limit| *gap > limit);
        self.freeze = gap.filter(is_freeze).filter(|_| !self.is_local).or(self.freeze);
        while let Some(handover) = self.socket.next() {
            self.take_over(handover);
        }
        while self.read() {}
        let is_silent = self.lease.is_some_and(|lease| self.liveness.silence() > lease);
        // A closed connection counts as a silent one: a head that leaves says so through its relay.
        let is_abandoned = self.lease.is_none()
            && self.closed_at.is_some_and(|at| at.elapsed() > protocol::lease(RECONNECT_FOR));
        if self.state == HeadState::Present && (is_abandoned || is_silent) {
            self.state = HeadState::Overdue;
        }
    }

    /// Returns whether to read again. The head bounds what it sends without an acknowledgement.
    fn read(&mut self) -> bool {
        let Some(Streams { input, decoder, .. }) = &mut self.streams else { return false };
        let space = decoder.space();
        let (room, result) = (space.len(), read(&*input, space));
        match result {
            Ok(length @ 1..) => decoder.filled(length),
            Err(Errno::EAGAIN | Errno::EINTR) => return false,
            Ok(0) | Err(_) => {
                self.close_input();
                return false;
            }
        }
        let mut is_heard = None;
        while let Some(frame) = self.streams.as_mut().and_then(|it| it.decoder.sized().transpose())
        {
            match frame {
                Ok((ToAgent::Conn(ConnRequest::Heartbeat(heartbeat)), _)) => {
                    self.outbox.acknowledge(heartbeat.received);
                    is_heard = Some(heartbeat.hears_peer);
                }
                Ok((ToAgent::Conn(ConnRequest::Close), _)) => {
                    self.state = HeadState::Gone;
                    self.disconnect();
                }
                Ok((ToAgent::Conn(ConnRequest::Abandon), _)) => {
                    self.state = HeadState::Overdue;
                    self.disconnect();
                }
                Ok((ToAgent::Conn(_), _)) | Err(_) => self.disconnect(),
                Ok(numbered) => self.inbox.push_back(numbered),
            }
        }
        self.liveness.received(is_heard);
        result == Ok(room)
    }

    fn take_over(&mut self, Handover { resume, streams, helper }: Handover) {
        if resume.serial > self.serial
            && self.state != HeadState::Gone
            && let Ok(streams) = Streams::new(streams, Some(helper))
        {
            (self.streams, self.closed_at, self.serial) = (Some(streams), None, resume.serial);
            self.inbox.clear();
            self.outbox.disconnect();
            self.outbox.push_unnumbered(&ToHead::Conn(ConnReport::Resumed(self.received)));
            self.outbox.resume(resume.received);
            self.liveness.received(Some(true));
        }
    }

    /// For how long this process did not run, if that was longer than the host timeout.
    pub fn take_freeze(&mut self) -> Option<Duration> {
        self.freeze.take()
    }

    pub fn has_messages(&self) -> bool {
        !self.inbox.is_empty()
    }

    pub fn message(&mut self) -> Option<ToAgent> {
        let (message, length) = self.inbox.pop_front()?;
        self.received += length;
        Some(message)
    }

    /// Writes what the connection takes, with a heartbeat if one is due. Returns whether one was.
    pub fn transmit(&mut self) -> bool {
        let heartbeat = self.liveness.heartbeat(self.received, &self.outbox);
        if let Some(heartbeat) = heartbeat {
            self.outbox.push_unnumbered(&ToHead::Conn(ConnReport::Heartbeat(heartbeat)));
        }
        while let Some(streams) = self.streams.as_ref().filter(|_| self.outbox.has_unwritten()) {
            match write(&streams.output, self.outbox.unwritten()) {
                Ok(length) => self.outbox.wrote(length),
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Err(_) => {
                    // The head may have said `Close` before it left.
                    while self.read() {}
                    self.disconnect();
                }
            }
        }
        heartbeat.is_some()
    }

    fn disconnect(&mut self) {
        self.streams = None;
        self.outbox.disconnect();
        self.close_input();
    }

    fn close_input(&mut self) {
        self.closed_at.get_or_insert_with(Instant::now);
        if self.is_local {
            self.state = HeadState::Gone;
        }
    }

    pub fn is_connected(&self) -> bool {
        self.closed_at.is_none()
    }

    pub fn remains(&self) -> Remains {
        let (start, frames) = self.outbox.to_bytes();
        Remains { received: self.received, start, frames }
    }
}
