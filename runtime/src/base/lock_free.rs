//! What the lock-free protocols are made of. The model check, `tests/model`, compiles their files
//! against its own version of this one, with checked accesses and small capacities.

use std::cell::UnsafeCell;
pub(crate) use std::sync::atomic::{AtomicU64, fence};

/// How many messages a ring holds, and how many bytes of them.
pub(crate) const RING_MESSAGES: usize = 64;
pub(crate) const RING_BYTES: usize = 512 * 1024;
/// What a rank can post in one round.
pub(crate) const SLOT_BYTES: usize = 256 * 1024;

/// A value in shared memory whose accesses some atomic puts in order.
#[repr(transparent)]
pub(crate) struct Guarded<T>(UnsafeCell<T>);

impl<T: Copy> Guarded<T> {
    /// # Safety
    /// Nobody writes it meanwhile.
    #[inline]
    pub(crate) unsafe fn read(&self) -> T {
        // SAFETY: as the caller promises.
        unsafe { self.0.get().read() }
    }

    /// # Safety
    /// Nobody reads or writes it meanwhile.
    #[inline]
    pub(crate) unsafe fn write(&self, value: T) {
        // SAFETY: as the caller promises.
        unsafe { self.0.get().write(value) }
    }
}
