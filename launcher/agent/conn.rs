//! The connection to the head, as the agent's loop uses it. While that loop is held up, as by a slow
//! disk, a second thread keeps the connection answered.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{io, mem, thread};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::link::{HeadState, Link};
use crate::protocol::{self, AgentId, Init, IoReport, ToAgent, ToHead, frame};

/// With this many bytes unacknowledged, messages that can be done without are not sent.
const BUSY: u64 = 4 << 20;
/// Once the lease has run out, ranks print without credit. Output beyond this is dropped.
const MOST_KEPT: u64 = 64 << 20;

pub struct HeadConn {
    link: Arc<Mutex<Link>>,
    /// When the agent's loop last read from the link.
    served: Arc<Mutex<Instant>>,
    outgoing: Vec<u8>,
    drops_output: bool,
}

pub fn make_nonblocking(file: impl AsFd) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl HeadConn {
    pub fn new(agent_id: AgentId, init: &Init) -> io::Result<Self> {
        let link = Arc::new(Mutex::new(Link::new(agent_id, init)?));
        let served = Arc::new(Mutex::new(Instant::now()));
        let shared = (Arc::clone(&link), Arc::clone(&served));
        let pause = protocol::heartbeat_interval(init.host_timeout) / 2;
        thread::Builder::new().name("heartbeats".into()).stack_size(256 << 10).spawn(
            move || {
                loop {
                    thread::sleep(pause);
                    // The loop holds the link while it waits for events, and is not held up then.
                    if lock(&shared.1).elapsed() > pause
                        && let Ok(mut link) = shared.0.try_lock()
                    {
                        link.receive();
                        link.transmit();
                    }
                }
            },
        )?;
        Ok(Self { link, served, outgoing: Vec::new(), drops_output: false })
    }

    /// Hold it only for calls that cannot block, or to wait for its own events.
    pub fn link(&self) -> MutexGuard<'_, Link> {
        lock(&self.link)
    }

    /// Reads what has arrived, for [`Self::message`] to return.
    pub fn read(&mut self) {
        self.link().receive();
        *lock(&self.served) = Instant::now();
    }

    pub fn message(&mut self) -> Option<ToAgent> {
        self.link().message()
    }

    pub fn send(&mut self, message: impl Into<ToHead>) {
        let message = message.into();
        if !(self.drops_output && matches!(message, ToHead::Io(IoReport::Output { .. }))) {
            frame::encode(&message, &mut self.outgoing);
        }
    }

    pub fn flush(&mut self) {
        let (mut link, chunk) = (lock(&self.link), mem::take(&mut self.outgoing));
        if link.state != HeadState::Gone {
            link.outbox.push(Arc::new(chunk));
        }
        link.transmit();
        self.drops_output = link.state != HeadState::Present && link.outbox.backlog() > MOST_KEPT;
    }

    /// Whether the head is far behind with what it has been sent.
    pub fn is_busy(&self) -> bool {
        self.link().outbox.backlog() > BUSY
    }

    pub fn state(&self) -> HeadState {
        self.link().state
    }
}
