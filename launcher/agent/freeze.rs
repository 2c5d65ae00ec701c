//! What the agent does when it finds that its host was frozen for longer than the host timeout, as a
//! paused virtual machine is. The job may have been restarted on a spare meanwhile, so the ranks must
//! not run, or save a checkpoint on TERM, until the head has shown that they still count.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::conn::HeadConn;
use super::link::HeadState;
use super::{Agent, descendants};
use crate::base::format;
use crate::protocol::IoReport;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Agent {
    /// Call this before any message is handled, since those that waited may be out of date.
    pub(super) fn check_for_freeze(&mut self) {
        let Some(length) = self.head.link().take_freeze() else { return };
        // Exits are stored only for a restart, and only until the ranks have finished.
        if !self.must_store_exits {
            return;
        }
        let since = Instant::now();
        descendants::suspend_all();
        let (host, length) = (self.workspace.name(), format::elapsed(length));
        self.head.send(IoReport::Note(format!("{host} was frozen or asleep for {length}")));
        if !is_acknowledged(&mut self.head) {
            self.reap();
            // Ranks that have all exited by themselves keep their result.
            if !self.has_finished() {
                self.ranks.note_terminated();
                self.ranks.expect_kill();
            }
            descendants::signal_all(Signal::SIGKILL);
        } else if self.suspended.is_none() {
            descendants::signal_all(Signal::SIGCONT);
            self.ranks.discount(since.elapsed());
        }
    }
}

/// Waits until the head has received all that was sent so far, or the lease has run out.
fn is_acknowledged(head: &mut HeadConn) -> bool {
    head.flush();
    let (_, sent) = head.link().outbox.offsets();
    while head.state() == HeadState::Present && head.link().outbox.offsets().0 < sent {
        thread::sleep(POLL_INTERVAL);
        head.read();
        head.flush();
    }
    head.state() == HeadState::Present
}
