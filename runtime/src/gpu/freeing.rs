//! Frees the GPU memory of communicators that have ended, on a thread of its own.
//!
//! The driver's free waits for every kernel on the GPU, the program's too, which neither an abort
//! nor another thread's launch may do. It may also block the process's other driver calls
//! meanwhile, and one of rcx's kernels may be waiting for such a call. So each free begins at a
//! *quiet* moment, when none of rcx's kernels in the process is unfinished.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::thread;
use std::time::{Duration, Instant};

use rcx_kernels::gpu;

use super::peer_mappings::PeerMapping;
use super::reg_table::RegTable;
use super::resources::Resources;
use crate::base::os::{forks, lock, spawn_thread};
use crate::transport::GpuMemory;

const BETWEEN_LOOKS: Duration = Duration::from_millis(2);
const POLL: Duration = Duration::from_micros(100);
/// A launch lets a free that has begun reach the driver first. Most do not wait for its end.
const HEAD_START: Duration = Duration::from_millis(5);
const TIME_AT_EXIT: Duration = Duration::from_secs(1);

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    in_use: Vec::new(),
    ended: Vec::new(),
    imports: Vec::new(),
    thread_of_fork: None,
});
static TURN: Mutex<Turn> =
    Mutex::new(Turn { launches: 0, freeing_since: None, postponements: 0, is_exiting: false });

/// The process's resources that have not been freed.
pub(super) struct Registry {
    in_use: Vec<Arc<Resources>>,
    ended: Vec<Arc<Resources>>,
    imports: Vec<PeerMapping>,
    /// The value of `forks()` while the thread runs. A forked child does not have it.
    thread_of_fork: Option<u32>,
}

/// Whether launches or a free are calling the driver.
struct Turn {
    launches: u32,
    freeing_since: Option<Instant>,
    /// Rises whenever the thread finds that it cannot begin a free.
    postponements: u64,
    is_exiting: bool,
}

pub(super) fn registry() -> MutexGuard<'static, Registry> {
    lock(&REGISTRY)
}

impl Registry {
    pub fn add(&mut self, resources: &Arc<Resources>) {
        self.in_use.push(Arc::clone(resources));
    }

    pub fn in_use(&self) -> impl Iterator<Item = &Arc<Resources>> {
        self.in_use.iter()
    }

    pub fn ended(&self) -> impl Iterator<Item = &Arc<Resources>> {
        self.ended.iter()
    }

    /// Takes the last reference outside the registry.
    pub fn end(&mut self, resources: Arc<Resources>) {
        self.in_use.retain(|it| !Arc::ptr_eq(it, &resources));
        self.ended.push(resources);
        self.start_thread();
    }

    /// What peers have withdrawn stays allocated until it is unmapped here.
    pub fn unmap_withdrawn(&mut self) {
        let tables =
            self.in_use.iter().filter_map(|it| it.with_reg_table(RegTable::take_withdrawn));
        self.imports.extend(tables.flatten());
        if !self.imports.is_empty() {
            self.start_thread();
        }
    }

    /// If it cannot be started, the memory is kept for the next attempt.
    fn start_thread(&mut self) {
        static EXIT_HANDLER: Once = Once::new();
        // SAFETY: the handler is a plain function of a library that is never unloaded.
        EXIT_HANDLER.call_once(|| _ = unsafe { libc::atexit(stop_at_exit) });
        if !self.has_thread() {
            self.thread_of_fork = spawn_thread("rcx/free", free_all).ok().map(|_| forks());
        }
    }

    fn has_thread(&self) -> bool {
        self.thread_of_fork == Some(forks())
    }

    fn is_quiet(&self) -> bool {
        self.in_use().all(|it| !it.may_replay_with_neighbours.load(Relaxed) && it.is_idle())
            && self.ended().all(|it| it.is_idle())
    }
}

/// Keeps frees from beginning while it lives.
pub(super) struct Launching(());

/// With `has_neighbours`, the kernel may wait for another launch of this process. A free that
/// reached the driver between the two would wait for the first and block the second, so a free that
/// has begun must end first.
pub(super) fn hold_off(has_neighbours: bool) -> Launching {
    let mut turn = lock(&TURN);
    turn.launches += 1;
    while turn.freeing_since.is_some_and(|it| has_neighbours || it.elapsed() < HEAD_START) {
        drop(turn);
        if has_neighbours {
            thread::sleep(POLL)
        } else {
            thread::yield_now()
        }
        turn = lock(&TURN);
    }
    Launching(())
}

impl Drop for Launching {
    fn drop(&mut self) {
        lock(&TURN).launches -= 1;
    }
}

/// Waits until all is freed, unless that needs a kernel of rcx's to finish: the kernel may be
/// waiting for a call that this very thread has yet to make. It makes no driver call, which a free
/// could block beyond the limit.
pub(super) fn wait(limit: Duration) {
    // The next postponement may come from a look that was taken before now.
    let (start, last) = (Instant::now(), lock(&TURN).postponements + 1);
    let is_freeing = |turn: MutexGuard<'_, Turn>| !turn.is_exiting && turn.postponements <= last;
    while start.elapsed() < limit && is_freeing(lock(&TURN)) && registry().has_thread() {
        thread::sleep(POLL);
    }
}

fn free_all() {
    gpu::wrap_releases(|release| {
        when_quiet(|registry| {
            drop(registry);
            release();
        })
    });
    loop {
        drop(when_quiet(|mut it| (std::mem::take(&mut it.ended), std::mem::take(&mut it.imports))));
        GpuMemory::free_unused();
        let mut registry = registry();
        if registry.ended.is_empty() && registry.imports.is_empty() {
            registry.thread_of_fork = None;
            return;
        }
    }
}

fn when_quiet<T>(action: impl FnOnce(MutexGuard<'_, Registry>) -> T) -> T {
    loop {
        let mut turn = lock(&TURN);
        let may_begin = turn.launches == 0 && !turn.is_exiting;
        turn.freeing_since = may_begin.then(Instant::now);
        drop(turn);
        if let Some(registry) = may_begin.then(registry).filter(|it| it.is_quiet()) {
            let result = action(registry);
            lock(&TURN).freeing_since = None;
            return result;
        }
        turn = lock(&TURN);
        turn.freeing_since = None;
        turn.postponements += 1;
        drop(turn);
        thread::sleep(BETWEEN_LOOKS);
    }
}

/// Keeps the thread out of the driver, whose own exit handlers were registered earlier and so run
/// after this one. The wait is bounded, since a free may wait for a kernel that never ends, and in
/// a forked child the lock may have been taken by a thread that is gone.
extern "C" fn stop_at_exit() {
    let start = Instant::now();
    while start.elapsed() < TIME_AT_EXIT {
        if let Ok(mut turn) = TURN.try_lock() {
            turn.is_exiting = true;
            if turn.freeing_since.is_none() {
                return;
            }
        }
        thread::sleep(POLL);
    }
}
