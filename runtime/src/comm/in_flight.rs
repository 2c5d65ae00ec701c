//! Runs a group or an init of the Rust API on a thread of its own, as the C ABI does for a
//! non-blocking communicator.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use rcx_algorithms::Memory;

use super::group::InProgress;
use super::{Comm, GroupOp, Prepared, run_group};
use crate::base::os::spawn_thread;
use crate::{Error, ErrorKind, Result};

/// Work that runs in the background. Its communicators refuse other calls until it has ended.
///
/// Dropping it before then aborts those communicators, and waits until the work no longer uses its
/// buffers.
#[must_use = "dropping unfinished work aborts its communicators"]
pub struct InFlight<'a, T> {
    receiver: Receiver<Result<()>>,
    /// This is `None` until the work has ended.
    outcome: Option<Result<()>>,
    comms: Vec<Arc<Comm>>,
    finish: fn(Vec<Arc<Comm>>) -> Result<T>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<T> InFlight<'_, T> {
    /// Starts `work` on the blocking communicators `comms`, from which `finish` makes the result.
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
        let in_progress: Vec<_> =
            work.iter().flat_map(GroupOp::comms).map(InProgress::new).collect();
        let (sender, receiver) = mpsc::channel();
        let run = move || {
            // SAFETY: host buffers are valid and reserved for the work until the outcome is sent
            // below, and device buffers until their streams have run it.
            let outcome = unsafe { run_group(work) };
            // Whoever sees the outcome must find the communicators ready for the next call.
            drop(in_progress);
            let _ = sender.send(outcome.map(drop));
        };
        // An enqueue waits for no peer, and must keep its place among the caller's stream work.
        if only_enqueues {
            run();
        } else {
            spawn_thread("rcx/group", run)?;
        }
        Ok(Self { receiver, outcome: None, comms, finish, buffers: PhantomData })
    }

    /// Waits for at most `limit`, which may be zero, and returns whether the work has ended.
    pub fn ends_within(&mut self, limit: Duration) -> bool {
        if self.outcome.is_none() {
            self.outcome = match self.receiver.recv_timeout(limit) {
                Ok(outcome) => Some(outcome),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => {
                    Some(Err(Error::new(ErrorKind::Internal, "rcx panicked; stderr says where")))
                }
            };
        }
        self.outcome.is_some()
    }

    /// Waits until the work has ended. A call on a GPU has then been enqueued.
    pub fn wait(mut self) -> Result<T> {
        while !self.ends_within(Duration::MAX) {}
        self.outcome.clone().transpose()?;
        (self.finish)(std::mem::take(&mut self.comms))
    }
}

impl<T> Drop for InFlight<'_, T> {
    fn drop(&mut self) {
        if !self.ends_within(Duration::ZERO) {
            // All are flagged first, since an abort may wait for a call that waits on another of
            // them.
            self.comms.iter().for_each(|comm| comm.shared().abort());
            while !self.ends_within(Duration::MAX) {}
            self.comms.iter().for_each(|comm| comm.abort());
        }
    }
}
