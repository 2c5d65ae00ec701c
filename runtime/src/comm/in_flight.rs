//! The Rust API's handle on a request: a group, an init or a tagged message that runs in the
//! background.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rcx_algorithms::Memory;

use super::group::check_messages_to_self;
use super::outcome::Outcome;
use super::{Comm, GroupOp, Prepared, Received, queue, run_group};
use crate::Result;

/// A request that runs in the background. A communicator may have any number of them.
///
/// Dropping it before it has ended aborts its communicators, and waits until the request no longer
/// uses its buffers.
#[must_use = "dropping unfinished work aborts its communicators"]
pub struct InFlight<'a, T> {
    outcome: Arc<Outcome>,
    comms: Vec<Arc<Comm>>,
    finish: fn(Vec<Arc<Comm>>) -> Result<T>,
    is_message: bool,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<T> InFlight<'_, T> {
    /// `finish` makes the result from `comms`, once the request has succeeded.
    pub(super) fn new(
        outcome: Arc<Outcome>,
        comms: Vec<Arc<Comm>>,
        finish: fn(Vec<Arc<Comm>>) -> Result<T>,
    ) -> Self {
        Self { outcome, comms, finish, is_message: false, buffers: PhantomData }
    }

    /// Marks a tagged message. The thread that moves it serves many, so waits are timed here.
    pub(super) fn of_message(mut self) -> Self {
        self.is_message = true;
        self
    }

    /// Starts `work` on blocking communicators, among which are `comms`.
    ///
    /// # Safety
    /// The work's buffers stay valid, and nothing else writes to them or reads the outputs, until
    /// the work has ended or, on a GPU, until their streams have run it.
    pub(super) unsafe fn start(
        work: Vec<GroupOp>,
        comms: Vec<Arc<Comm>>,
        finish: fn(Vec<Arc<Comm>>) -> Result<T>,
    ) -> Result<Self> {
        let only_enqueues = (work.iter())
            .all(|it| matches!(it, GroupOp::Call(_, Prepared { memory: Memory::Device, .. })));
        // An enqueue waits for no peer, and must keep its place among the caller's stream work.
        if only_enqueues {
            let outcome = Arc::<Outcome>::default();
            // SAFETY: the buffers are valid and reserved until their streams have run the calls.
            outcome.set(unsafe { run_group(work) }.map(|_| None));
            return Ok(Self::new(outcome, comms, finish));
        }
        check_messages_to_self(&work)?;
        let used: Vec<_> = work.iter().flat_map(GroupOp::comms).cloned().collect();
        // SAFETY: the buffers are valid and reserved until the work has ended, which the caller
        // learns from the outcome.
        Ok(Self::new(unsafe { queue::push(work, &used) }?, comms, finish))
    }

    /// Returns whether the request has ended, or its error. It does not wait.
    pub fn test(&self) -> Result<bool> {
        self.outcome.get().cloned().transpose().map(|it| it.is_some())
    }

    /// Waits for at most `limit`, which may be zero, and returns whether the request has ended.
    pub fn ends_within(&self, limit: Duration) -> bool {
        self.ends_unless(limit, || false)
    }

    /// Like [`Self::ends_within`], but it also stops waiting when `is_interrupted` returns true,
    /// which it asks about every 50 ms. The request goes on, and may be waited for again.
    pub fn ends_unless(&self, limit: Duration, mut is_interrupted: impl FnMut() -> bool) -> bool {
        let since = (self.is_message && self.outcome.get().is_none()).then(Instant::now);
        let has_ended = self.outcome.wait(limit, &mut is_interrupted);
        if let Some((since, comm)) = since.zip(self.comms.first()) {
            comm.shared().recorder.pace().waited(since.elapsed());
        }
        has_ended
    }

    /// Returns the sender and the count of a tagged receive that has succeeded.
    pub fn received(&self) -> Option<Received> {
        *self.outcome.get()?.as_ref().ok()?
    }

    /// Waits until the request has ended. A call on a GPU has then been enqueued.
    pub fn wait(mut self) -> Result<T> {
        self.ends_within(Duration::MAX);
        self.test()?;
        (self.finish)(std::mem::take(&mut self.comms))
    }
}

impl<T> Drop for InFlight<'_, T> {
    fn drop(&mut self) {
        if self.outcome.get().is_none() {
            // All are flagged first, since an abort may wait for a call that waits on another of
            // them.
            self.comms.iter().for_each(|comm| comm.shared().abort());
            self.ends_within(Duration::MAX);
            self.comms.iter().for_each(|comm| comm.abort());
        }
    }
}
