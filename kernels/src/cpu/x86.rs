//! The reduction loop compiled for AVX2 and AVX-512, with their f16 conversions.

use std::arch::x86_64::{
    __m128i, __m256, __m256i, __m512, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph,
    _mm512_cvtph_ps, _mm512_cvtps_ph,
};
use std::mem::transmute;

use super::average::{self, FloatVector};
use super::division::divide_all;
use super::format::{F16, F32, Format};
use super::reduce::{Kernel, Target, reduce};
use super::vector::{Vector, map};
use crate::DataType;

#[inline]
pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

#[inline]
pub fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

macro_rules! target {
    ($name:ident, $features:literal, $halves:ident: [$stored:ty; 2] <=> [$wide:ty; 2], $widen:ident, $narrow:ident) => {
        pub struct $name;

        impl Target for $name {
            type F16 = $halves;

            fn compile<V: Vector, const OPERATOR: u8>() -> Kernel {
                #[target_feature(enable = $features)]
                unsafe fn kernel<V: Vector, const OPERATOR: u8>(
                    out: *mut u8,
                    first: *const u8,
                    second: *const u8,
                    others: &[*const u8],
                    count: usize,
                ) {
                    // SAFETY: `Reducer` calls a kernel only with valid buffers, on a CPU that has
                    // its features.
                    unsafe { reduce::<V, OPERATOR>(out, first, second, others, count) }
                }
                kernel::<V, OPERATOR>
            }

            fn compile_average<V: FloatVector>() -> average::Kernel {
                #[target_feature(enable = $features)]
                unsafe fn kernel<V: FloatVector>(
                    out: *mut u8,
                    inputs: &[*const u8],
                    weights: average::Weights,
                    count: usize,
                ) {
                    // SAFETY: `Averager` calls a kernel only with valid buffers, on a CPU that has
                    // its features.
                    unsafe { average::average::<V>(out, inputs, weights, count) }
                }
                kernel::<V>
            }
        }

        impl $name {
            /// # Safety
            /// `data` is valid for `count` elements, and the CPU has these instructions.
            #[target_feature(enable = $features)]
            pub unsafe fn divide(data_type: DataType, data: *mut u8, count: usize, divisor: u32) {
                // SAFETY: `data` is valid for `count` elements.
                unsafe { divide_all(data_type, data, count, divisor) }
            }
        }

        /// Two registers of f16, converted by the CPU.
        pub struct $halves;

        impl Vector for $halves {
            type Element = F16;
            type Stored = [$stored; 2];
            type Wide = [[f32; size_of::<$wide>() / 4]; 2];

            #[inline(always)]
            unsafe fn widen([low, high]: Self::Stored) -> Self::Wide {
                // SAFETY: the CPU has these instructions, and a register has the layout of its
                // lanes.
                unsafe { transmute::<[$wide; 2], Self::Wide>([$widen(low), $widen(high)]) }
            }

            #[inline(always)]
            unsafe fn narrow([low, high]: Self::Wide) -> Self::Stored {
                // The instruction turns the canonical NaN of f32 into that of f16.
                let bits = [map(low, F32::narrow), map(high, F32::narrow)];
                // SAFETY: the CPU has these instructions, and a register has the layout of its
                // lanes.
                unsafe {
                    let [low, high] = transmute::<[[u32; _]; 2], [$wide; 2]>(bits);
                    [
                        $narrow::<_MM_FROUND_TO_NEAREST_INT>(low),
                        $narrow::<_MM_FROUND_TO_NEAREST_INT>(high),
                    ]
                }
            }
        }
    };
}

target!(
    Avx2, "avx2,f16c",
    Avx2Halves: [__m128i; 2] <=> [__m256; 2], _mm256_cvtph_ps, _mm256_cvtps_ph
);
target!(
    Avx512, "avx512f,avx512bw,avx512dq,avx512vl",
    Avx512Halves: [__m256i; 2] <=> [__m512; 2], _mm512_cvtph_ps, _mm512_cvtps_ph
);
