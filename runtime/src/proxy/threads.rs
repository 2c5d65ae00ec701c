//! The proxy's threads, which poll the stripes of all communicators in the process.
//!
//! The first one polls every stripe, and alone serves small messages. Copying through a socket
//! takes a whole core, so whoever moves a large message wakes a helper, which then takes any stripe
//! that no other thread has. A helper sleeps again soon after its last large message.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::stripe::Stripe;
use crate::Result;
use crate::base::os::{forks, lock, spawn_thread};
use crate::base::wait::Doorbell;
use crate::transport::TcpTransport;

/// After its last message, a thread polls for this long before it sleeps.
const SPIN_FOR: Duration = Duration::from_millis(1);
const HELPERS_SPIN_FOR: Duration = Duration::from_micros(300);
/// A kernel cannot wake a thread, so while one may be running the first thread only naps: for a
/// thousandth of the time that it has been idle, within these bounds.
const NAPS: (Duration, Duration) = (Duration::from_micros(30), Duration::from_millis(1));
const LARGE_MESSAGE: usize = 32 << 10;

/// One communicator's part of the proxy's work.
pub(super) struct CommStripes {
    pub stripes: Mutex<Vec<Arc<Mutex<Stripe>>>>,
    pub uses_tcp: bool,
    /// False only if no kernel of the communicator can run before [`Proxy::wake`] is called.
    pub may_be_running: Box<dyn Fn() -> bool + Send + Sync>,
}

pub(super) struct Proxy {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    forks: u32,
}

struct Shared {
    tcp: Arc<TcpTransport>,
    comms: Mutex<Vec<Arc<CommStripes>>>,
    /// Rises whenever a stripe is added or removed.
    version: AtomicU64,
    should_stop: AtomicBool,
    /// Whether the rank has a core for each thread, and one more.
    has_own_cores: bool,
    doorbell: Doorbell,
    is_first_asleep: AtomicBool,
    /// The helpers that sleep, and the wake-ups that none of them has taken yet.
    sleeping_helpers: AtomicU32,
    wake_ups: Mutex<u32>,
    woken: Condvar,
}

impl Proxy {
    /// Returns the process's proxy. It starts with this many threads if there is none.
    pub fn shared(threads: u32, cores: u32) -> Result<Arc<Self>> {
        static RUNNING: Mutex<Weak<Proxy>> = Mutex::new(Weak::new());
        let mut running = lock(&RUNNING);
        if let Some(proxy) = running.upgrade().filter(|it| it.forks == forks()) {
            return Ok(proxy);
        }
        let shared = Arc::new(Shared {
            tcp: Arc::new(TcpTransport::new()?),
            comms: Mutex::default(),
            version: AtomicU64::new(0),
            should_stop: AtomicBool::new(false),
            has_own_cores: threads < cores,
            doorbell: Doorbell::new()?,
            is_first_asleep: AtomicBool::new(false),
            sleeping_helpers: AtomicU32::new(0),
            wake_ups: Mutex::new(0),
            woken: Condvar::new(),
        });
        let mut proxy = Self { shared, threads: Vec::new(), forks: forks() };
        for index in 0..threads {
            let poller = Poller {
                shared: Arc::clone(&proxy.shared),
                stripes: Vec::new(),
                uses_tcp: false,
                version: 0,
                index,
                threads,
            };
            proxy.threads.push(spawn_thread("rcx/proxy", move || poller.run())?);
        }
        let proxy = Arc::new(proxy);
        *running = Arc::downgrade(&proxy);
        Ok(proxy)
    }

    pub fn tcp(&self) -> &Arc<TcpTransport> {
        &self.shared.tcp
    }

    pub fn threads(&self) -> usize {
        self.threads.len()
    }

    pub fn add(&self, comm: &Arc<CommStripes>) {
        lock(&self.shared.comms).push(Arc::clone(comm));
    }

    pub fn remove(&self, comm: &Arc<CommStripes>) {
        lock(&self.shared.comms).retain(|it| !Arc::ptr_eq(it, comm));
        self.note_new_stripes();
        self.shared.wake_helpers(u32::MAX);
    }

    pub fn note_new_stripes(&self) {
        self.shared.version.fetch_add(1, Release);
        self.wake();
    }

    /// Wakes the first thread. Call it before a launch, once `may_be_running` returns true.
    pub fn wake(&self) {
        if self.shared.is_first_asleep.swap(false, SeqCst) {
            self.shared.doorbell.notify();
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if self.forks != forks() {
            // This is a forked child, which has none of the threads to join.
            return std::mem::forget(std::mem::take(&mut self.threads));
        }
        self.shared.should_stop.store(true, SeqCst);
        self.shared.doorbell.notify();
        self.shared.wake_helpers(u32::MAX);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn wake_helpers(&self, most: u32) {
        let mut wake_ups = lock(&self.wake_ups);
        let count = self.sleeping_helpers.load(Relaxed).min(most);
        self.sleeping_helpers.fetch_sub(count, Relaxed);
        *wake_ups += count;
        (0..count).for_each(|_| self.woken.notify_one());
    }

    fn sleep_as_helper(&self) {
        let wake_ups = lock(&self.wake_ups);
        if !self.should_stop.load(SeqCst) {
            self.sleeping_helpers.fetch_add(1, Relaxed);
            *self
                .woken
                .wait_while(wake_ups, |it| *it == 0)
                .unwrap_or_else(PoisonError::into_inner) -= 1;
        }
    }

    /// Returns whether a launch ended the sleep.
    fn sleep_as_first(&self, idle_for: Duration) -> bool {
        self.doorbell.drain();
        self.is_first_asleep.swap(true, SeqCst);
        let may_be_running = lock(&self.comms).iter().any(|it| (it.may_be_running)());
        let nap = nix::sys::time::TimeSpec::from((idle_for / 1000).clamp(NAPS.0, NAPS.1));
        let limit =
            if may_be_running { std::ptr::from_ref(nap.as_ref()) } else { std::ptr::null() };
        let mut sources = [self.doorbell.as_raw_fd(), self.tcp.events().as_raw_fd()]
            .map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        if !self.should_stop.load(SeqCst) {
            // SAFETY: the array and the time limit outlive the call.
            unsafe { libc::ppoll(sources.as_mut_ptr(), 2, limit, std::ptr::null()) };
        }
        !self.is_first_asleep.swap(false, SeqCst)
    }
}

struct Poller {
    shared: Arc<Shared>,
    /// Those of all communicators, as they were at `version`.
    stripes: Vec<Arc<Mutex<Stripe>>>,
    /// RDMA needs neither system calls nor helpers.
    uses_tcp: bool,
    version: u64,
    index: u32,
    threads: u32,
}

impl Poller {
    fn run(mut self) {
        let is_helper = self.index > 0;
        let mut last_work = Instant::now();
        while !self.shared.should_stop.load(Relaxed) {
            let (moved, idle_for) = (self.sweep(), last_work.elapsed());
            match moved {
                Some(bytes) if (bytes >= LARGE_MESSAGE && self.uses_tcp) || !is_helper => {
                    last_work = Instant::now()
                }
                _ if is_helper && idle_for > HELPERS_SPIN_FOR => {
                    self.shared.sleep_as_helper();
                    last_work = Instant::now();
                }
                // A yield to a thread that spins in the GPU's driver loses a whole time slice.
                _ if idle_for < SPIN_FOR && self.shared.has_own_cores => std::hint::spin_loop(),
                _ if idle_for < SPIN_FOR => std::thread::yield_now(),
                _ if self.shared.sleep_as_first(idle_for) => last_work = Instant::now(),
                _ => {}
            }
        }
    }

    /// Polls each stripe that no other thread has. Returns the most bytes that one moved, if any
    /// made progress.
    fn sweep(&mut self) -> Option<usize> {
        let Self { shared, stripes, uses_tcp, .. } = self;
        let version = shared.version.load(Acquire);
        if std::mem::replace(&mut self.version, version) != version {
            let comms = lock(&shared.comms);
            *stripes = comms.iter().flat_map(|it| lock(&it.stripes).clone()).collect();
            *uses_tcp = comms.iter().any(|it| it.uses_tcp);
        }
        if *uses_tcp {
            shared.tcp.progress();
        }
        // Threads start at different stripes, so that they seldom contend for one.
        let (before, after) =
            stripes.split_at(stripes.len() * self.index as usize / self.threads as usize);
        let progress = |stripe: &Arc<Mutex<Stripe>>| {
            let bytes = stripe.try_lock().ok()?.progress()?;
            if bytes >= LARGE_MESSAGE && *uses_tcp && shared.sleeping_helpers.load(Relaxed) > 0 {
                shared.wake_helpers(1);
            }
            Some(bytes)
        };
        after.iter().chain(before).filter_map(progress).max()
    }
}
