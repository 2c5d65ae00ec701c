//! The vectors of elements that one iteration of the reduction loop loads, combines and stores.

use std::marker::PhantomData;

use super::format::{BF16, Format};
use super::number::Number;

pub trait Vector {
    type Element: Format;
    /// The vector as it lies in memory.
    type Stored: Copy;
    type Wide: Number;

    /// # Safety
    /// The CPU has the instructions that this kind of vector needs, if any.
    unsafe fn widen(stored: Self::Stored) -> Self::Wide;

    /// # Safety
    /// The CPU has the instructions that this kind of vector needs, if any.
    unsafe fn narrow(wide: Self::Wide) -> Self::Stored;
}

/// Plain arrays, which the compiler maps to the registers of the function that they are inlined in.
pub struct Lanes<F, const COUNT: usize>(PhantomData<F>);

impl<F: Format, const COUNT: usize> Vector for Lanes<F, COUNT> {
    type Element = F;
    type Stored = [F::Stored; COUNT];
    type Wide = [F::Wide; COUNT];

    #[inline(always)]
    unsafe fn widen(stored: Self::Stored) -> Self::Wide {
        map(stored, F::widen)
    }

    #[inline(always)]
    unsafe fn narrow(wide: Self::Wide) -> Self::Stored {
        map(wide, F::narrow)
    }
}

/// bf16 as the two halves of 32-bit words, which widen by a shift and a mask, with no shuffle.
pub struct BF16Pairs;

impl Vector for BF16Pairs {
    type Element = BF16;
    type Stored = [u32; 16];
    type Wide = [[f32; 16]; 2];

    #[inline(always)]
    unsafe fn widen(words: Self::Stored) -> Self::Wide {
        [
            map(words, |word| f32::from_bits(word << 16)),
            map(words, |word| f32::from_bits(word & 0xffff_0000)),
        ]
    }

    #[inline(always)]
    unsafe fn narrow([low, high]: Self::Wide) -> Self::Stored {
        let mut words = [0; 16];
        for lane in 0..16 {
            words[lane] = BF16::round(low[lane]) >> 16 | BF16::round(high[lane]) & 0xffff_0000;
        }
        words
    }
}

/// Maps an array. Unlike `array::map` it is certain to be inlined, and so to use the caller's
/// instructions.
#[inline(always)]
pub fn map<A: Copy, B: Copy + Default, const COUNT: usize>(
    from: [A; COUNT],
    convert: impl Fn(A) -> B,
) -> [B; COUNT] {
    let mut to = [B::default(); COUNT];
    for lane in 0..COUNT {
        to[lane] = convert(from[lane]);
    }
    to
}
