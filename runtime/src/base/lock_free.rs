//! The atomics, cells and capacities that the shared-memory protocols use. The model check in
//! `tests/model` compiles those protocols against its own version of this file, with checked
//! accesses and small capacities.

use std::cell::UnsafeCell;
pub(crate) use std::sync::atomic::{AtomicU64, fence};

/// The capacity of a shared-memory ring, in messages and in bytes.
pub(crate) const RING_MESSAGES: usize = 64;
pub(crate) const RING_BYTES: usize = 512 * 1024;
/// The bytes that a rank can publish to all peers in one round of a shared-memory collective.
pub(crate) const SLOT_BYTES: usize = 256 * 1024;
/// How many broadcasts a root can run ahead of its peers, and the bytes of each at most.
pub(crate) const QUEUE_CELLS: usize = 32;
pub(crate) const CELL_BYTES: usize = 4096;

/// A plain value in shared memory. A separate atomic orders the accesses to it.
#[repr(transparent)]
pub(crate) struct Guarded<T>(UnsafeCell<T>);

impl<T: Copy> Guarded<T> {
    /// # Safety
    /// No thread or process writes the value during the call.
    #[inline]
    pub(crate) unsafe fn read(&self) -> T {
        // SAFETY: there is no concurrent write.
        unsafe { self.0.get().read() }
    }

    /// # Safety
    /// No thread or process reads or writes the value during the call.
    #[inline]
    pub(crate) unsafe fn write(&self, value: T) {
        // SAFETY: there is no concurrent access.
        unsafe { self.0.get().write(value) }
    }
}
