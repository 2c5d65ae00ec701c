//! Owns the library's file descriptors, and closes them in a forked child.
//!
//! Peers learn of a rank's death when its sockets close. Data loaders fork without exec, and their
//! copies would keep a dead rank looking alive.

use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use super::lock;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORKS: AtomicU32 = AtomicU32::new(0);
static HELD_ACROSS_FORK: HeldAcrossFork = HeldAcrossFork(UnsafeCell::new(None));

struct HeldAcrossFork(UnsafeCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>>);

// SAFETY: only the thread that holds `OPEN` touches the cell.
unsafe impl Sync for HeldAcrossFork {}

/// Returns the number of forks between the process that loaded the library and this one. An object
/// that was created under another value belongs to an ancestor.
pub fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

#[derive(Debug)]
pub(crate) struct Descriptor {
    fd: ManuallyDrop<OwnedFd>,
    forks: u32,
}

impl Descriptor {
    /// Runs `open` under the lock that the fork handler takes, so that every child closes the
    /// result.
    pub(crate) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers are plain functions of a library that is never unloaded.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let mut registered = lock(&OPEN);
        let fd = open()?;
        registered.insert(fd.as_raw_fd());
        Ok(Self { fd: ManuallyDrop::new(fd), forks: forks() })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // In a child the fork handler has closed it, and the number may have been reused.
        if self.forks == forks() {
            let mut registered = lock(&OPEN);
            registered.remove(&self.fd.as_raw_fd());
            // SAFETY: this is the only code that drops the descriptor, and it runs once.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }
}

extern "C" fn before_fork() {
    let registered = lock(&OPEN);
    // SAFETY: this thread holds `OPEN`.
    unsafe { *HELD_ACROSS_FORK.0.get() = Some(registered) };
}

extern "C" fn in_parent() {
    // SAFETY: this thread has held `OPEN` since `before_fork`.
    drop(unsafe { (*HELD_ACROSS_FORK.0.get()).take() });
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    // SAFETY: this thread has held `OPEN` since `before_fork`, and is the only one left.
    let Some(mut registered) = (unsafe { (*HELD_ACROSS_FORK.0.get()).take() }) else { return };
    // The set is leaked, because the allocator may not work yet in a fork handler.
    let inherited = ManuallyDrop::new(std::mem::take(&mut *registered));
    for &fd in inherited.iter() {
        // SAFETY: the descriptor's owner sees the new fork count, and neither uses nor closes it.
        unsafe { libc::close(fd) };
    }
}
