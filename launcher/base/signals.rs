//! The signals that the head receives, and the job's clock, which stops while the job is suspended.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::task::Poll;
use std::time::Duration;

use nix::sys::signal::{SigHandler, SigSet, Signal, raise, signal};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, sleep_until};

const HANDLED: [Signal; 8] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGTSTP,
    Signal::SIGCONT,
];

pub enum SignalAction {
    Stop(Signal),
    Forward(Signal),
    Suspend,
    Resume,
}

pub struct Signals {
    streams: RefCell<Vec<(Signal, unix::Signal)>>,
    injector: UnboundedSender<Signal>,
    injected: RefCell<UnboundedReceiver<Signal>>,
}

impl Signals {
    /// A signal that was ignored when rcx started, as under nohup or in a script's background job,
    /// stays ignored.
    pub fn listen() -> io::Result<Self> {
        let wanted = HANDLED.into_iter().filter(|&signal| !is_ignored(signal));
        let streams =
            wanted.map(|signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?)));
        let streams = RefCell::new(streams.collect::<io::Result<_>>()?);
        let (injector, injected) = mpsc::unbounded_channel();
        Ok(Self { streams, injector, injected: injected.into() })
    }

    /// A signal sent on this channel is handled as if it had been received, even if it is ignored.
    pub fn injector(&self) -> UnboundedSender<Signal> {
        self.injector.clone()
    }

    pub async fn next(&self) -> SignalAction {
        let signal = poll_fn(|context| {
            if let Poll::Ready(Some(signal)) = self.injected.borrow_mut().poll_recv(context) {
                return Poll::Ready(signal);
            }
            let mut streams = self.streams.borrow_mut();
            let mut ready = streams.iter_mut().filter_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            ready.next().map_or(Poll::Pending, Poll::Ready)
        });
        match signal.await {
            signal @ (Signal::SIGUSR1 | Signal::SIGUSR2) => SignalAction::Forward(signal),
            Signal::SIGTSTP => SignalAction::Suspend,
            Signal::SIGCONT => SignalAction::Resume,
            signal => SignalAction::Stop(signal),
        }
    }
}

/// Undoes what survives `exec` and would break rcx: with SIGCHLD ignored no child has an exit status,
/// and a blocked signal never arrives. Call it before any thread starts.
pub fn reset_inherited() {
    // SAFETY: the default action installs no handler.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
    let _ = SigSet::empty().thread_set_mask();
}

/// Puts off Ctrl-Z until `work` has returned, for work that would take the pause for a fault.
pub fn unsuspended<T>(work: impl FnOnce() -> T) -> T {
    let suspension = SigSet::from(Signal::SIGTSTP);
    let _ = suspension.thread_block();
    let result = work();
    let _ = suspension.thread_unblock();
    result
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: the new action is null, `action` is valid for writes, and all zeros are a valid
    // `sigaction` if the call fails.
    unsafe {
        libc::sigaction(signal as i32, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

pub struct Clock {
    /// The time of the launch, plus the length of every suspension.
    zero: Cell<Instant>,
}

impl Clock {
    pub fn start() -> Self {
        Self { zero: Instant::now().into() }
    }

    pub fn now(&self) -> Duration {
        self.zero.get().elapsed()
    }

    /// Sleeps until the clock reads `time`, or for ever if that is `None`.
    pub async fn until(&self, time: Option<Duration>) {
        match time {
            Some(time) => sleep_until(self.zero.get() + time).await,
            None => std::future::pending().await,
        }
    }

    /// Stops this process, and returns when it has been continued.
    pub fn suspend(&self) {
        let since = Instant::now();
        let _ = raise(Signal::SIGSTOP);
        self.zero.update(|zero| zero + since.elapsed());
    }
}
