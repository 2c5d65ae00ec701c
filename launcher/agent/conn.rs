//! The connection to the head, as the agent's loop uses it. While that loop is held up, as by a slow
//! disk, a second thread keeps the connection answered.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, mem, thread};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::link::{HeadState, Link};
use crate::protocol::{self, AgentId, Init, IoReport, ToAgent, ToHead, frame};

/// With this many bytes unacknowledged, messages that can be done without are not sent.
const BUSY: u64 = 4 << 20;
/// Once the lease has run out, ranks print without credit. Output beyond this is dropped.
const MOST_KEPT: u64 = 64 << 20;

pub struct HeadConn {
    link: Arc<Mutex<Link>>,
    /// Wakes the second thread. Each heartbeat of the loop's puts it off, so that thread mostly sleeps.
    overdue: Arc<TimerFd>,
    interval: Duration,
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
        let overdue = Arc::new(TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?);
        let (shared, timer) = (Arc::clone(&link), Arc::clone(&overdue));
        thread::Builder::new().name("heartbeats".into()).stack_size(256 << 10).spawn(
            move || {
                while timer.wait().is_ok() {
                    // The loop holds the link while it waits for events, and is not held up then.
                    if let Ok(mut link) = shared.try_lock() {
                        link.receive();
                        link.transmit();
                    }
                }
            },
        )?;
        let interval = protocol::heartbeat_interval(init.host_timeout);
        let conn = Self { link, overdue, interval, outgoing: Vec::new(), drops_output: false };
        conn.set_timer(interval / 2);
        Ok(conn)
    }

    fn set_timer(&self, delay: Duration) {
        let times = Expiration::IntervalDelayed(delay.into(), (self.interval / 2).into());
        self.overdue.set(times, TimerSetTimeFlags::empty()).expect("the times are valid");
    }

    /// Hold it only for calls that cannot block, or to wait for its own events.
    pub fn link(&self) -> MutexGuard<'_, Link> {
        lock(&self.link)
    }

    /// Reads what has arrived, for [`Self::message`] to return.
    pub fn read(&mut self) {
        self.link().receive();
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
        if link.transmit() {
            self.set_timer(self.interval * 5 / 4);
        }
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
