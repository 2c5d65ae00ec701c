//! Ends an attempt on this host, and makes the agent ready for the next.

use super::files::FileServer;
use super::link::HeadState;
use super::stack::Stacks;
use super::stage::StageReceiver;
use super::{Agent, results};
use crate::base::error::{Error, Result};
use crate::protocol::{IoReport, RunReport};

impl Agent {
    /// Call this once the teardown is complete.
    pub(super) fn end_attempt(&mut self) {
        let notes = self.files.leave(self.workspace.name());
        for note in notes.into_iter().chain(self.workspace.clear()) {
            self.head.send(IoReport::Note(note));
        }
        // An agent whose lease has ended exits, though the head may still get this message.
        let stays = self.may_restart && self.head.state() == HeadState::Present;
        let is_idle = stays && !self.reap() && self.ranks.mpi.is_reusable();
        self.head.send(if is_idle { RunReport::Idle } else { RunReport::Done });
        (self.is_done, self.may_restart) = (true, is_idle);
    }

    /// Leaves the agent as a new one is, but for its connection and what it has loaded.
    pub(super) fn reset(&mut self) -> Result<()> {
        (self.teardown, self.suspended, self.bootstrap_root) = (None, None, None);
        (self.is_done, self.has_ranks, self.summary) = (false, false, None);
        (self.may_restart, self.must_store_exits) = (false, false);
        let cache = self.workspace.cache();
        results::clear(self.id, cache);
        (self.stage, self.files) = (StageReceiver::new(cache), FileServer::new(cache));
        self.stacks = Stacks::default();
        self.workspace.reset();
        self.ranks.reset().map_err(|error| {
            Error::launch(format!("cannot restart on {}: {error}", self.workspace.name()))
        })
    }
}
