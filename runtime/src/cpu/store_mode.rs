//! Whether a copy goes through the cache, or around it.

use super::arithmetic::copy;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StoreMode {
    Cached,
    /// Straight to memory, without first fetching each line from there or from another core.
    Streamed,
}

impl StoreMode {
    #[inline]
    pub(super) fn streamed_if(condition: bool) -> Self {
        if condition && cfg!(target_arch = "x86_64") { Self::Streamed } else { Self::Cached }
    }

    /// # Safety
    /// As for [`copy`]. Nothing else touches the target before [`Self::settle`].
    #[inline]
    pub(super) unsafe fn copy(self, target: *mut u8, source: *const u8, bytes: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Streamed if !std::ptr::eq(target, source) => stream(target, source, bytes),
                _ => copy(target, source, bytes),
            }
        }
    }

    /// Puts the copies so far before all later stores.
    #[inline]
    pub(super) fn settle(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streamed {
            // SAFETY: every x86-64 has the instruction.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
}

/// # Safety
/// As for [`StoreMode::copy`], and the two are apart.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(target: *mut u8, source: *const u8, bytes: usize) {
    use std::arch::x86_64::{__m128i, _mm_stream_si128};
    type Line = [__m128i; 4];

    // A line that is written partly in each way costs more than streaming saves.
    let is_aligned = target.cast::<__m128i>().is_aligned();
    let lines = if is_aligned { bytes / size_of::<Line>() } else { 0 };
    let done = lines * size_of::<Line>();
    // SAFETY: all lies within the caller's buffers, and the target is aligned for these stores.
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
