//! A communicator's queue of started groups, and the request thread that runs them in order.
//!
//! Whichever thread holds the communicator's engine also moves its [tagged messages](super::mailbox).
//! When no call needs the engine, the request thread holds it for those messages alone, and gives
//! it up as soon as one does.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::group::run_here;
use super::outcome::{Outcome, YIELD_FOR};
use super::{Comm, GroupOp};
use crate::base::os::{lock, spawn_thread};
use crate::base::wait;
use crate::{Error, ErrorKind, Result};

/// How often the request thread tries for an engine that a call is using.
const BETWEEN_TRIES: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    /// The length of `State::jobs`, for use without the lock.
    queued: AtomicUsize,
    /// Whether `State::last` is set, for use without the lock.
    has_last: AtomicBool,
    /// The number of threads that wait for the engine.
    contenders: AtomicUsize,
    /// Held while the engine is held for messages alone.
    serving: Mutex<()>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// The communicator's latest group. It may be in the queue of another of its communicators.
    last: Option<Arc<Outcome>>,
    has_new_messages: bool,
    has_thread: bool,
    is_closed: bool,
}

struct Job {
    work: Vec<GroupOp>,
    /// The group before this one on each of its communicators.
    after: Vec<Arc<Outcome>>,
    outcome: Arc<Outcome>,
}

/// Counts a thread as waiting for the engine until it is dropped.
pub(super) struct Contender<'a>(&'a Queue);

impl Drop for Contender<'_> {
    fn drop(&mut self) {
        self.0.contenders.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Queues a group behind the earlier ones of all its communicators. `comms` is not empty.
///
/// # Safety
/// The work's buffers stay valid, and nothing else writes to them or reads the outputs, until the
/// outcome is set or, on a GPU, until their streams have run it.
pub(super) unsafe fn push(work: Vec<GroupOp>, comms: &[Arc<Comm>]) -> Result<Arc<Outcome>> {
    let queue = &comms[0].queue;
    comms[0].start_request_thread()?;
    let outcome = Arc::<Outcome>::default();
    let mut after = Vec::new();
    for comm in comms {
        let mut state = lock(&comm.queue.state);
        let last = state.last.replace(Arc::clone(&outcome));
        comm.queue.has_last.store(true, Ordering::Release);
        after.extend(last.filter(|it| !Arc::ptr_eq(it, &outcome)));
    }
    {
        let mut state = lock(&queue.state);
        state.jobs.push_back(Job { work, after, outcome: Arc::clone(&outcome) });
        queue.queued.fetch_add(1, Ordering::SeqCst);
    }
    queue.changed.notify_one();
    if comms[0].mailbox.is_active() {
        comms[0].shared().doorbell.notify();
    }
    Ok(outcome)
}

impl Queue {
    /// Waits until all started groups have ended. Returns false if `is_interrupted` ends the wait.
    #[inline]
    pub(super) fn drain_unless(&self, is_interrupted: &mut dyn FnMut() -> bool) -> bool {
        while self.has_last.load(Ordering::Acquire) {
            let mut state = lock(&self.state);
            state.last.take_if(|it| it.get().is_some());
            self.has_last.store(state.last.is_some(), Ordering::Release);
            let Some(last) = state.last.clone() else { break };
            drop(state);
            if !last.wait(Duration::MAX, is_interrupted) {
                return false;
            }
        }
        true
    }

    #[inline]
    pub(super) fn drain(&self) {
        self.drain_unless(&mut || false);
    }

    /// Ends the request thread.
    pub(super) fn close(&self) {
        lock(&self.state).is_closed = true;
        self.changed.notify_one();
    }

    fn is_engine_wanted(&self) -> bool {
        self.contenders.load(Ordering::SeqCst) + self.queued.load(Ordering::SeqCst) > 0
    }

    fn run(&self, comm: &Weak<Comm>) {
        let mut has_messages = false;
        loop {
            let mut state = lock(&self.state);
            let is_idle =
                |it: &mut State| it.jobs.is_empty() && !it.has_new_messages && !it.is_closed;
            let limit = if has_messages { BETWEEN_TRIES } else { Duration::MAX };
            let woken = self.changed.wait_timeout_while(state, limit, is_idle);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            if state.is_closed {
                return;
            }
            state.has_new_messages = false;
            let job = state.jobs.pop_front();
            self.queued.store(state.jobs.len(), Ordering::SeqCst);
            drop(state);
            let had_job = job.map(Job::run).is_some();
            has_messages = comm.upgrade().is_some_and(|comm| {
                comm.serve_messages(Duration::MAX, None);
                comm.mailbox.is_active()
            });
            // Requests come in bursts.
            let start = Instant::now();
            while had_job && self.queued.load(Ordering::Relaxed) == 0 && start.elapsed() < YIELD_FOR
            {
                std::thread::yield_now();
            }
        }
    }
}

impl Job {
    fn run(self) {
        let Self { work, after, outcome } = self;
        after.iter().for_each(|it| _ = it.wait(Duration::MAX, &mut || false));
        // SAFETY: the caller of `push` keeps host buffers valid and reserved until the outcome is
        // set below, and device buffers until their streams have run the calls.
        let result = catch_unwind(AssertUnwindSafe(|| unsafe { run_here(work) }));
        outcome.set(result.unwrap_or_else(|_| Err(panicked())).map(|()| None));
    }
}

fn panicked() -> Error {
    Error::new(ErrorKind::Internal, "rcx panicked; stderr says where")
}

impl Comm {
    pub(super) fn start_request_thread(self: &Arc<Self>) -> Result<()> {
        let mut state = lock(&self.queue.state);
        if !state.has_thread {
            let (queue, comm) = (Arc::clone(&self.queue), Arc::downgrade(self));
            spawn_thread("rcx/requests", move || queue.run(&comm))?;
            state.has_thread = true;
        }
        Ok(())
    }

    /// Leaves the unfinished messages to the request thread, or to the thread that has the engine.
    pub(super) fn hand_over_messages(&self) {
        if self.mailbox.is_active() {
            lock(&self.queue.state).has_new_messages = true;
            self.queue.changed.notify_one();
            self.shared().doorbell.notify();
        }
    }

    /// Asks for the engine from a thread that holds it for messages alone.
    pub(super) fn contend(&self) -> Contender<'_> {
        self.queue.contenders.fetch_add(1, Ordering::SeqCst);
        self.shared().doorbell.notify();
        Contender(&self.queue)
    }

    /// Moves messages if the engine is free, until `goal` or all of them have ended, `limit` has
    /// passed, or a call wants the engine.
    pub(super) fn serve_messages(&self, limit: Duration, goal: Option<&Outcome>) {
        if !self.mailbox.is_active() || self.queue.is_engine_wanted() {
            return;
        }
        let Ok(_serving) = self.queue.serving.try_lock() else { return };
        let Some(_engine) = self.try_engine() else { return };
        let is_over = poll_fn(|_| {
            let has_goal = goal.is_some_and(|it| it.get().is_some());
            match has_goal || !self.mailbox.is_active() || self.queue.is_engine_wanted() {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        });
        let work = pin!(async { Ok(wait::timeout(limit, is_over).await) });
        let result = catch_unwind(AssertUnwindSafe(|| wait::block_on(self.guard(work))));
        let after_panic = |_| Err(panicked()).inspect_err(|_| self.shared().abort());
        if let Err(error) = result.unwrap_or_else(after_panic) {
            self.mailbox.cancel(&error);
        }
    }

    /// Waits for the started groups, and cancels the messages that the program did not wait for.
    pub(super) fn end_requests(&self) {
        self.queue.drain();
        let message = "the communicator was ended before this message; wait for every request";
        self.mailbox.cancel(&Error::new(ErrorKind::Aborted, message));
        self.shared().doorbell.notify();
        drop(lock(&self.queue.serving));
    }
}

impl super::Communicator {
    /// Waits until the calls that were started in the background have ended, other than tagged
    /// messages. Returns false if `is_interrupted`, which it calls now and then, ends the wait.
    pub fn requests_end_unless(&self, mut is_interrupted: impl FnMut() -> bool) -> bool {
        !self.comm.service.is_in_own_process() || self.comm.queue.drain_unless(&mut is_interrupted)
    }
}
