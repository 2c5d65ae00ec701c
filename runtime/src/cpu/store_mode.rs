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
        #[cfg(target_arch = "x86_64")]
        if condition && is_x86_feature_detected!("avx") {
            return Self::Streamed;
        }
        let _ = condition;
        Self::Cached
    }

    /// # Safety
    /// Both ranges are valid for `bytes`, and are equal or disjoint. Nothing else touches the
    /// target before [`Self::fence`].
    #[inline]
    pub(super) unsafe fn copy(self, target: *mut u8, source: *const u8, bytes: usize) {
        // SAFETY: both ranges are valid, and `stream` gets them only if they are disjoint. Only
        // `streamed_if` chooses that mode, on a CPU that has AVX.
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
/// Both ranges are valid for `bytes` and disjoint, a fence precedes any other access to the target,
/// and the CPU has AVX. Narrower stores are a fifth slower.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(target: *mut u8, source: *const u8, bytes: usize) {
    use std::arch::x86_64::{__m256i, _mm256_stream_si256};
    type Line = [__m256i; 2];

    // Only whole lines are streamed, since mixing both kinds of store in a line costs more than
    // streaming saves.
    let head = target.align_offset(size_of::<Line>()).min(bytes);
    let tail = bytes - (bytes - head) % size_of::<Line>();
    // SAFETY: all accesses lie within the two ranges, and the lines of the target are aligned.
    unsafe {
        copy(target, source, head);
        for at in (head..tail).step_by(size_of::<Line>()) {
            let [low, high] = source.add(at).cast::<Line>().read_unaligned();
            _mm256_stream_si256(target.add(at).cast(), low);
            _mm256_stream_si256(target.add(at).cast::<__m256i>().add(1), high);
        }
        copy(target.add(tail), source.add(tail), bytes - tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streamed_copy_writes_exactly_its_bytes_at_any_alignment() {
        let (source, mode) = (Vec::from_iter(1..=255_u8), StoreMode::streamed_if(true));
        for (start, bytes) in (0..64).flat_map(|start| (0..200).map(move |bytes| (start, bytes))) {
            let (mut target, mut expected) = ([0; 320], [0; 320]);
            expected[start..start + bytes].copy_from_slice(&source[3..3 + bytes]);
            // SAFETY: both arrays hold the range, and the fence comes before the comparison.
            unsafe { mode.copy(target.as_mut_ptr().add(start), source.as_ptr().add(3), bytes) };
            mode.fence();
            assert_eq!(target, expected);
        }
    }
}
