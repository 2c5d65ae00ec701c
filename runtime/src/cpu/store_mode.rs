//! Copies with ordinary or with non-temporal stores. The direct paths choose for each call.

use super::arithmetic::copy;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StoreMode {
    Cached,
    /// Non-temporal stores, which do not first fetch each line from memory or from another core.
    Streamed,
}

impl StoreMode {
    #[inline]
    pub(super) fn streamed_if(condition: bool) -> Self {
        if condition && cfg!(target_arch = "x86_64") { Self::Streamed } else { Self::Cached }
    }

    /// # Safety
    /// Both ranges are valid for `bytes`, and are equal or disjoint. Nothing else touches the
    /// target before [`Self::fence`].
    #[inline]
    pub(super) unsafe fn copy(self, target: *mut u8, source: *const u8, bytes: usize) {
        // SAFETY: both ranges are valid, and `stream` gets them only if they are disjoint.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Streamed if !std::ptr::eq(target, source) => stream(target, source, bytes),
                _ => copy(target, source, bytes),
            }
        }
    }

    /// Orders the copies so far before all later stores.
    #[inline]
    pub(super) fn fence(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streamed {
            // SAFETY: every x86-64 CPU has `sfence`.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// # Safety
/// Both ranges are valid for `bytes` and disjoint, and a fence precedes any other access to the
/// target.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(target: *mut u8, source: *const u8, bytes: usize) {
    use std::arch::x86_64::{__m128i, _mm_stream_si128};
    type Line = [__m128i; 4];

    // An unaligned target is copied normally, since mixing both kinds of store in a line costs more
    // than streaming saves.
    let is_aligned = target.cast::<__m128i>().is_aligned();
    let lines = if is_aligned { bytes / size_of::<Line>() } else { 0 };
    let done = lines * size_of::<Line>();
    // SAFETY: all accesses lie within the two ranges, and the target is aligned for these stores.
    unsafe {
        for line in 0..lines {
            let parts = source.cast::<Line>().add(line).read_unaligned();
            for (index, part) in parts.into_iter().enumerate() {
                _mm_stream_si128(target.cast::<__m128i>().add(4 * line + index), part);
            }
        }
        if done < bytes {
            copy(target.add(done), source.add(done), bytes - done);
        }
    }
}
