//! Runs futures on the calling thread, without an async runtime.
//!
//! Init, connection set-up and calls are futures that ignore wakers. [`block_on`] polls its future
//! in a loop. Before it sleeps it polls once more with [`about_to_sleep`] true, and each pending
//! future then registers the descriptors and deadlines that should end the sleep.

mod blocked;
mod combine;
mod doorbell;
mod sleep_flags;
mod tasks;

pub(crate) use blocked::{
    Blocked, count_blocked_threads_in, note_hidden_traffic, waits_are_evidence,
};
pub(crate) use combine::{join_all, sleep, timeout, try_join, until};
pub(crate) use doorbell::Doorbell;
pub(crate) use sleep_flags::SleepFlags;
pub(crate) use tasks::{Spawner, Tasks, Worker};

use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, RawFd};
use std::pin::{Pin, pin};
use std::ptr;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub(crate) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// How a thread waits between polls while it expects a peer at any moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SpinPolicy {
    /// Sleep at once.
    None,
    /// Spin, then yield, then sleep. This suits ranks that each have a core.
    Spin,
    /// Yield, then sleep, because the peer may need this core.
    Yield,
}

const POLLS_BETWEEN_CLOCK_READS: u32 = 8;
/// The spin is short because a yield costs little, and another process may need the core even where
/// every rank has one.
const SPIN_FOR: Duration = Duration::from_micros(2);
const YIELD_FOR: Duration = Duration::from_micros(500);

struct Waiter {
    about_to_sleep: Cell<bool>,
    spin_policy: Cell<SpinPolicy>,
    progress_count: Cell<u64>,
    wakers: RefCell<Wakers>,
}

/// The descriptors and the deadline that end a sleep.
#[derive(Default)]
struct Wakers {
    descriptors: Vec<libc::pollfd>,
    deadline: Option<Instant>,
}

thread_local! {
    // A pointer needs no destructor, so calls still work from exit handlers.
    static CURRENT: Cell<*const Waiter> = const { Cell::new(ptr::null()) };
}

fn with_waiter<T>(use_it: impl FnOnce(&Waiter) -> T) -> T {
    // SAFETY: `Waiter::poll` sets the pointer only for as long as it borrows the waiter.
    use_it(unsafe { CURRENT.get().as_ref() }.expect("futures are polled by a waiter"))
}

/// Returns true during the last poll before a sleep.
pub(crate) fn about_to_sleep() -> bool {
    with_waiter(|waiter| waiter.about_to_sleep.get())
}

pub(crate) fn set_spin_policy(spin_policy: SpinPolicy) {
    with_waiter(|waiter| waiter.spin_policy.set(waiter.spin_policy.get().max(spin_policy)));
}

/// Records that data moved, which restarts the spin before the next sleep.
pub(crate) fn note_progress() {
    with_waiter(|waiter| waiter.progress_count.set(waiter.progress_count.get() + 1));
}

/// Returns a counter that [`note_progress`] increments.
pub(crate) fn progress_count() -> u64 {
    with_waiter(|waiter| waiter.progress_count.get())
}

pub(crate) fn wake_when_readable(source: &impl AsRawFd) {
    wake_on(source.as_raw_fd(), libc::POLLIN);
}

pub(crate) fn wake_when_writable(sink: &impl AsRawFd) {
    wake_on(sink.as_raw_fd(), libc::POLLOUT);
}

fn wake_on(fd: RawFd, events: i16) {
    with_waiter(|waiter| {
        if waiter.about_to_sleep.get() {
            waiter.wakers.borrow_mut().descriptors.push(libc::pollfd { fd, events, revents: 0 });
        }
    });
}

pub(crate) fn wake_at(deadline: Instant) {
    with_waiter(|waiter| {
        if waiter.about_to_sleep.get() {
            waiter.wakers.borrow_mut().wake_at(deadline);
        }
    });
}

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    block_on_timed(future, &mut None)
}

/// Like [`block_on`]. Unless it is set, `waits_since` becomes the start of the first wait that
/// outlasts the spin. The loop reads the clock then anyway, so a quick call pays nothing for it.
#[inline]
pub(crate) fn block_on_timed<F: Future>(future: F, waits_since: &mut Option<Instant>) -> F::Output {
    let mut future = pin!(future);
    let waiter = Waiter::new();
    let mut idle_polls: u32 = 0;
    let mut idle_since = None;
    let mut idle_for = Duration::ZERO;
    let mut blocked = None;
    loop {
        let progress_count = waiter.progress_count.get();
        if let Poll::Ready(output) = waiter.poll(future.as_mut()) {
            return output;
        }
        let was_about_to_sleep = waiter.about_to_sleep.replace(false);
        let wakers = if was_about_to_sleep { Some(waiter.wakers.take()) } else { None };
        if waiter.progress_count.get() != progress_count {
            (idle_polls, idle_since, idle_for) = (0, None, Duration::ZERO);
            continue;
        }
        if let Some(mut wakers) = wakers {
            blocked.get_or_insert_with(Blocked::new);
            *waits_since = waits_since.or(idle_since);
            wakers.sleep();
            continue;
        }
        idle_polls = idle_polls.wrapping_add(1);
        match waiter.spin_policy.replace(SpinPolicy::None) {
            SpinPolicy::Spin if idle_for < SPIN_FOR => {
                std::hint::spin_loop();
                if !idle_polls.is_multiple_of(POLLS_BETWEEN_CLOCK_READS) {
                    continue;
                }
            }
            SpinPolicy::Spin | SpinPolicy::Yield if idle_for < YIELD_FOR => {
                *waits_since = waits_since.or(idle_since);
                std::thread::yield_now()
            }
            _ => waiter.about_to_sleep.set(true),
        }
        idle_for = idle_since.get_or_insert_with(Instant::now).elapsed();
    }
}

impl Waiter {
    fn new() -> Self {
        Self {
            about_to_sleep: Cell::new(false),
            spin_policy: Cell::new(SpinPolicy::None),
            progress_count: Cell::new(0),
            wakers: RefCell::default(),
        }
    }

    fn poll<F: Future + ?Sized>(&self, future: Pin<&mut F>) -> Poll<F::Output> {
        struct Restore(*const Waiter);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        future.poll(&mut Context::from_waker(Waker::noop()))
    }
}

impl Wakers {
    fn wake_at(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// Sleeps until a descriptor is ready or the deadline has passed. A signal may end it early.
    fn sleep(&mut self) {
        let limit = self.deadline.map(|deadline| {
            nix::sys::time::TimeSpec::from(deadline.saturating_duration_since(Instant::now()))
        });
        let limit = limit.as_ref().map_or(ptr::null(), |limit| limit.as_ref());
        let count = self.descriptors.len() as libc::nfds_t;
        // SAFETY: the array and the time limit outlive the call.
        unsafe { libc::ppoll(self.descriptors.as_mut_ptr(), count, limit, ptr::null()) };
    }
}
