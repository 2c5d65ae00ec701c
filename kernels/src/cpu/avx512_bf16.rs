//! The loops for bf16 with AVX-512's instruction that rounds to it.
//!
//! The instruction rounds to nearest even, as other CPUs do in software. But it flushes subnormals
//! to zero and keeps a NaN's payload, so a vector that has either is rounded in software too.

use std::arch::x86_64::{
    __m512, __m512bh, __m512i, _kortestz_mask16_u8, _mm512_cvtne2ps_pbh, _mm512_fpclass_ps_mask,
    _mm512_permutexvar_epi16,
};
use std::mem::transmute;

use super::average::{self, Weights};
use super::format::BF16;
use super::number::{MAX, MIN, PROD, SUM};
use super::reduce::{self, Kernel};
use super::vector::{BF16Pairs, Vector};
use crate::Operator;

/// The classes of `vfpclassps`: quiet NaN, subnormal and signalling NaN.
const NAN_OR_SUBNORMAL: i32 = 0x01 | 0x20 | 0x80;

/// The instruction gives all even elements and then all odd ones. These indices restore the order.
const INTERLEAVE: [u16; 32] = {
    let (mut indices, mut element) = ([0; 32], 0);
    while element < 32 {
        indices[element] = (element / 2 + element % 2 * 16) as u16;
        element += 1;
    }
    indices
};

pub const AVERAGE: average::Kernel = average;

pub fn kernel(operator: Operator) -> Kernel {
    match operator {
        Operator::Sum => reduce::<SUM>,
        Operator::Prod => reduce::<PROD>,
        Operator::Max => reduce::<MAX>,
        Operator::Min => reduce::<MIN>,
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
unsafe fn reduce<const OPERATOR: u8>(
    out: *mut u8,
    first: *const u8,
    second: *const u8,
    others: &[*const u8],
    count: usize,
) {
    // SAFETY: `Reducer` calls a kernel only with valid buffers, on a CPU that has its features.
    unsafe { reduce::reduce::<Converted, OPERATOR>(out, first, second, others, count) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
unsafe fn average(out: *mut u8, inputs: &[*const u8], weights: Weights, count: usize) {
    // SAFETY: `Averager` calls a kernel only with valid buffers, on a CPU that has its features.
    unsafe { average::average::<Converted>(out, inputs, weights, count) }
}

/// [`BF16Pairs`], rounded by the CPU.
struct Converted;

impl Vector for Converted {
    type Element = BF16;
    type Stored = <BF16Pairs as Vector>::Stored;
    type Wide = <BF16Pairs as Vector>::Wide;

    #[inline(always)]
    unsafe fn widen(words: Self::Stored) -> Self::Wide {
        // SAFETY: it needs no particular instructions.
        unsafe { BF16Pairs::widen(words) }
    }

    #[inline(always)]
    unsafe fn narrow(wide: Self::Wide) -> Self::Stored {
        // SAFETY: the CPU has these instructions, and a register has the layout of its lanes.
        unsafe {
            let [even, odd] = transmute::<Self::Wide, [__m512; 2]>(wide);
            let in_even = _mm512_fpclass_ps_mask::<NAN_OR_SUBNORMAL>(even);
            let in_odd = _mm512_fpclass_ps_mask::<NAN_OR_SUBNORMAL>(odd);
            if _kortestz_mask16_u8(in_even, in_odd) == 0 {
                std::hint::cold_path();
                return BF16Pairs::narrow(wide);
            }
            let rounded = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(odd, even));
            let indices = transmute::<[u16; 32], __m512i>(INTERLEAVE);
            transmute::<__m512i, Self::Stored>(_mm512_permutexvar_epi16(indices, rounded))
        }
    }
}
