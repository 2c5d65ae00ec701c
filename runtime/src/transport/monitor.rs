//! The monitor thread, which serves verbs and plug-in connections while neither the proxy nor the
//! CPU executor polls them.
//!
//! A sender may need its receiver's help to move to another rail, or a plug-in's receiver to be
//! polled, while the receiving program computes. The thread also reads the adapters' events.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::gpu_memory::GpuMemory;
use super::net::{Completion, NetComm, NetMemory};
use crate::base::os::registered::HostRegion;
use crate::base::os::{Descriptor, forks, lock, spawn_thread};
use crate::{Error, Result};

const TICK_MILLIS: u8 = 50;

pub(super) trait Source: Send + Sync {
    /// Called at each tick, and after each event on its descriptor, which it must then drain.
    fn serve(&self, has_event: bool);
}

/// An end of a connection that is a [`Source`].
pub(super) trait MonitoredEnd: NetComm + 'static {
    fn socket(&self) -> &Descriptor;

    fn serve(&mut self, has_event: bool);

    /// Returns whether it may be dropped. Until it does, the monitor serves it and asks again.
    fn try_close(&mut self) -> bool {
        true
    }

    /// Whether an adapter may still use a caller's buffer. The owner's drop waits for that to end,
    /// so `try_close` must then succeed within a bounded time.
    fn uses_callers_buffer(&self) -> bool {
        false
    }
}

pub(super) struct Monitor {
    epoll: Epoll,
    sources: Mutex<HashMap<u64, Weak<dyn Source>>>,
    closing: Mutex<Vec<Box<dyn Fn() -> bool + Send>>>,
    added: AtomicU64,
    /// The thread holds this lock while it serves, so the exit handler waits for it.
    is_stopped: Mutex<bool>,
    forks: u32,
}

impl Monitor {
    /// Returns the process's monitor, whose thread runs until the process ends.
    pub fn shared() -> Result<&'static Self> {
        static RUNNING: Mutex<Option<&'static Monitor>> = Mutex::new(None);
        let mut running = lock(&RUNNING);
        if let Some(monitor) = running.filter(|it| it.forks == forks()) {
            return Ok(monitor);
        }
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC);
        let epoll = epoll.map_err(|cause| Error::system("watch sockets", cause))?;
        let monitor = Self {
            epoll,
            sources: Mutex::default(),
            closing: Mutex::default(),
            added: AtomicU64::new(0),
            is_stopped: Mutex::new(false),
            forks: forks(),
        };
        let monitor: &'static Self = Box::leak(Box::new(monitor));
        spawn_thread("rcx/monitor", || monitor.run())?;
        Ok(running.insert(monitor))
    }

    /// Stops the thread at exit, before the destructors of a plug-in that has just been started.
    /// The thread must not call into the plug-in after those.
    pub fn stop_at_exit(&'static self) {
        static STOPPED: OnceLock<&'static Monitor> = OnceLock::new();
        extern "C" fn stop() {
            if let Some(monitor) = STOPPED.get().filter(|it| it.forks == forks()) {
                *lock(&monitor.is_stopped) = true;
            }
        }
        STOPPED.get_or_init(|| self);
        // SAFETY: the handler is a plain function of a library that is never unloaded.
        unsafe { libc::atexit(stop) };
    }

    pub fn add(&self, file: BorrowedFd<'_>, source: Weak<dyn Source>) -> Result<()> {
        let number = self.added.fetch_add(1, Ordering::Relaxed);
        lock(&self.sources).insert(number, source);
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        let added = self.epoll.add(file, EpollEvent::new(flags, number));
        added.map_err(|cause| Error::system("watch a socket", cause))
    }

    pub fn watch<T: MonitoredEnd>(&'static self, end: T) -> Result<Monitored<T>> {
        let monitored = Monitored { end: Arc::new(Mutex::new(Some(end))), monitor: self };
        let source = Arc::downgrade(&monitored.end);
        monitored.with(|end| self.add(end.socket().as_fd(), source))?;
        Ok(monitored)
    }

    fn run(&self) {
        let (mut events, mut last_tick) = ([EpollEvent::empty(); 64], Instant::now());
        loop {
            let count = self.epoll.wait(&mut events, TICK_MILLIS).unwrap_or(0);
            let is_stopped = lock(&self.is_stopped);
            if *is_stopped {
                return;
            }
            for event in &events[..count] {
                let source = lock(&self.sources).get(&event.data()).and_then(Weak::upgrade);
                source.inspect(|it| it.serve(true));
            }
            if last_tick.elapsed() >= Duration::from_millis(TICK_MILLIS.into()) {
                let mut live = Vec::new();
                lock(&self.sources).retain(|_, it| it.upgrade().map(|it| live.push(it)).is_some());
                live.iter().for_each(|it| it.serve(false));
                lock(&self.closing).retain(|try_close| !try_close());
                last_tick = Instant::now();
            }
        }
    }
}

/// An end that its owner shares with the monitor.
pub(super) struct Monitored<T: MonitoredEnd> {
    end: Arc<Mutex<Option<T>>>,
    monitor: &'static Monitor,
}

impl<T: MonitoredEnd> Monitored<T> {
    pub fn with<R>(&self, use_it: impl FnOnce(&mut T) -> R) -> R {
        use_it(lock(&self.end).as_mut().expect("only the drop takes it"))
    }
}

impl<T: MonitoredEnd> Source for Mutex<Option<T>> {
    fn serve(&self, has_event: bool) {
        if let Some(end) = &mut *lock(self) {
            end.serve(has_event);
        }
    }
}

impl<T: MonitoredEnd> NetComm for Monitored<T> {
    fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()> {
        self.with(|end| end.register(memory))
    }

    fn register_gpu(&mut self, memory: &Arc<GpuMemory>) -> io::Result<()> {
        self.with(|end| end.register_gpu(memory))
    }

    unsafe fn post(&mut self, range: Range<usize>) {
        // SAFETY: the range goes unchanged to the inner end. Until its request ends, nothing else
        // writes it, or reads it if it is a receive.
        self.with(|end| unsafe { end.post(range) });
    }

    fn pin(&mut self, buffer: &HostRegion) -> bool {
        self.with(|end| end.pin(buffer))
    }

    unsafe fn post_in(&mut self, buffer: &Arc<HostRegion>, addresses: Range<usize>) {
        // SAFETY: the addresses go unchanged to the inner end, which stops using them when `self`
        // drops.
        self.with(|end| unsafe { end.post_in(buffer, addresses) });
    }

    unsafe fn post_on_gpu(&mut self, memory: &Arc<GpuMemory>, range: Range<usize>) {
        // SAFETY: the range goes unchanged to the inner end, which stops using it when `self` drops.
        self.with(|end| unsafe { end.post_on_gpu(memory, range) });
    }

    fn test(&mut self) -> io::Result<Completion> {
        self.with(T::test)
    }

    fn has_unsent(&self) -> bool {
        self.with(|end| end.has_unsent())
    }
}

impl<T: MonitoredEnd> Drop for Monitored<T> {
    fn drop(&mut self) {
        let end = Arc::clone(&self.end);
        if self.monitor.forks != forks() {
            // A forked child would destroy its parent's queues.
            return std::mem::forget(end);
        }
        let try_close = move || lock(&end).take_if(T::try_close).is_some();
        while !try_close() {
            if !self.with(|end| end.uses_callers_buffer()) {
                return lock(&self.monitor.closing).push(Box::new(try_close));
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
