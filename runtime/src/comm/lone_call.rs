//! Runs a call outside a group. A collective on host memory needs no allocation, and a small one
//! whose peers are on time needs no future either. Any other call is a group of one.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use rcx_algorithms::Memory;

use super::outcome::BETWEEN_INTERRUPT_CHECKS;
use super::{AbortOnDrop, Comm, GroupOp, HeldEngine, Prepared, run_group};
use crate::base::wait;
use crate::types::call::{Call, Operation};
use crate::{Error, ErrorKind, Result};

/// A call on this many elements is timed from its start. Otherwise a rank that never waits would
/// count the transfer as its own work, while its peers count it as waiting.
const TIMED_COUNT: usize = 4096;

/// How far a call has come without a future.
enum Attempt<'a> {
    Ended,
    /// If the call has begun, the engine stays held so that no other comes between.
    Unfinished(Option<HeldEngine<'a>>),
}

impl Comm {
    /// Validates a call and runs it. What `around` returns for the valid call is dropped afterwards.
    /// Returns false if the call continues in the background.
    ///
    /// # Safety
    /// As for [`run_group`].
    #[inline]
    pub unsafe fn submit<T>(
        self: &Arc<Self>,
        call: &mut Call,
        around: impl FnOnce(&Call) -> T,
    ) -> Result<bool> {
        let memory = self.validate(call)?;
        let _around = around(call);
        self.queue.drain();
        // SAFETY: the call is validated, and its buffers are valid and reserved for it.
        unsafe {
            match self.try_at_once(call, memory) {
                Attempt::Ended => Ok(true),
                Attempt::Unfinished(held) => {
                    self.run_to_end(Prepared { call: call.clone(), memory, file: None }, held)
                }
            }
        }
    }

    /// Like [`Self::submit`], for a prepared call.
    ///
    /// # Safety
    /// As for [`run_group`].
    pub unsafe fn run_alone(self: &Arc<Self>, prepared: Prepared) -> Result<bool> {
        self.queue.drain();
        // SAFETY: the call is validated, and its buffers are valid and reserved for it.
        unsafe {
            match self.try_prepared_at_once(&prepared) {
                Attempt::Ended => Ok(true),
                Attempt::Unfinished(held) => self.run_to_end(prepared, held),
            }
        }
    }

    /// Like [`Self::run_alone`] on a blocking communicator. While a collective on host memory waits, it
    /// asks `is_interrupted` now and then, and aborts the communicator if that returns true.
    ///
    /// # Safety
    /// As for [`run_group`].
    pub(super) unsafe fn run_unless(
        self: &Arc<Self>,
        prepared: Prepared,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<()> {
        let interrupted = || Error::new(ErrorKind::Aborted, "the call was interrupted");
        if !self.queue.drain_unless(is_interrupted) {
            self.interrupt();
            return Err(interrupted());
        }
        let is_message =
            matches!(prepared.call.operation, Operation::Send { .. } | Operation::Receive { .. });
        if prepared.memory == Memory::Device || is_message {
            // SAFETY: the buffers are valid and reserved for the call until it has ended or, on a
            // GPU, until its stream has run it.
            return unsafe { self.run_alone(prepared) }.map(drop);
        }
        // SAFETY: `prepare` has validated the call. Its buffers are valid and reserved for it until
        // this function returns, and the future is dropped first.
        let mut call = pin!(unsafe {
            match self.try_prepared_at_once(&prepared) {
                Attempt::Ended => return Ok(()),
                Attempt::Unfinished(held) => self.run_on_host(&prepared, held),
            }
        });
        let mut asked = None;
        let interruptible = poll_fn(|context| {
            if wait::about_to_sleep()
                && asked.get_or_insert_with(Instant::now).elapsed() >= BETWEEN_INTERRUPT_CHECKS
            {
                if is_interrupted() {
                    self.interrupt();
                    return Poll::Ready(Err(interrupted()));
                }
                asked = Some(Instant::now());
            }
            call.as_mut().poll(context)
        });
        self.run_timed(prepared.call.count >= TIMED_COUNT, interruptible)
    }

    /// # Safety
    /// As for [`Self::try_at_once`].
    unsafe fn try_prepared_at_once(&self, prepared: &Prepared) -> Attempt<'_> {
        match prepared.file {
            Some(_) => Attempt::Unfinished(None),
            // SAFETY: the caller's promises are the same.
            None => unsafe { self.try_at_once(&prepared.call, prepared.memory) },
        }
    }

    /// # Safety
    /// The call is validated, and its buffers are valid and reserved for it. If the result holds the
    /// engine, [`Self::run_on_host`] follows.
    #[inline]
    unsafe fn try_at_once(&self, call: &Call, memory: Memory) -> Attempt<'_> {
        let Operation::Collective(collective) = &call.operation else {
            return Attempt::Unfinished(None);
        };
        if memory == Memory::Host
            && call.count < TIMED_COUNT
            && self.config.is_blocking
            && !self.mailbox.is_active()
            && let Some(mut held) = self.try_engine()
            && let Some(engine) = held.as_mut()
            && self.check().is_ok()
        {
            let unfinished = AbortOnDrop(self.shared(), engine);
            // SAFETY: the caller's promises are the same.
            let has_ended = unsafe { unfinished.1.try_at_once(self.shared(), call, collective) };
            std::mem::forget(unfinished);
            return match has_ended {
                Some(true) => Attempt::Ended,
                Some(false) => Attempt::Unfinished(Some(held)),
                None => Attempt::Unfinished(None),
            };
        }
        Attempt::Unfinished(None)
    }

    /// # Safety
    /// As for [`run_group`], and `held` is from the [`Attempt`] at this call.
    #[inline(never)]
    unsafe fn run_to_end(
        self: &Arc<Self>,
        prepared: Prepared,
        held: Option<HeldEngine<'_>>,
    ) -> Result<bool> {
        let is_collective = matches!(prepared.call.operation, Operation::Collective(_));
        if is_collective && prepared.memory == Memory::Host && self.config.is_blocking {
            // SAFETY: the call's buffers are valid and reserved for it until this function returns,
            // and `run_timed` ends the future first.
            let call = unsafe { self.run_on_host(&prepared, held) };
            return self.run_timed(prepared.call.count >= TIMED_COUNT, call).map(|()| true);
        }
        // SAFETY: the group is this one call, whose buffers are valid and reserved for it until it
        // has ended or, on a GPU, until its stream has run it.
        unsafe { run_group(vec![GroupOp::Call(Arc::clone(self), prepared)]) }
    }

    /// # Safety
    /// The call's buffers are valid and reserved for it until the future ends, and `held` is from the
    /// [`Attempt`] at this call.
    #[inline]
    unsafe fn run_on_host(
        &self,
        prepared: &Prepared,
        held: Option<HeldEngine<'_>>,
    ) -> impl Future<Output = Result<()>> {
        let has_begun = held.is_some();
        // SAFETY: `prepare` has validated the call, and its buffers outlast the future.
        self.with_held_engine(held, async move |engine| unsafe {
            engine.run_host_collective(self.shared(), prepared, has_begun).await
        })
    }
}
