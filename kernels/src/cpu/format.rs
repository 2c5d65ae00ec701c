//! How each element type is stored, and its conversion to and from the type that it is reduced in.
//!
//! The conversions compute every case and then select, so that they vectorise.

use std::marker::PhantomData;

use super::number::Number;

const SIGN: u32 = 1 << 31;
const NAN: u32 = !SIGN;
const MANTISSA_BITS: u32 = 23;
const BIAS: u32 = 127;

pub trait Format {
    type Stored: Copy + Default;
    type Wide: Number + Default;

    fn widen(stored: Self::Stored) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self::Stored;
}

pub struct Integer<T>(PhantomData<T>);

impl<T: Number + Default> Format for Integer<T> {
    type Stored = T;
    type Wide = T;

    #[inline(always)]
    fn widen(stored: T) -> T {
        stored
    }

    #[inline(always)]
    fn narrow(wide: T) -> T {
        wide
    }
}

macro_rules! native_float {
    ($name:ident, $float:ty, $bits:ty) => {
        pub struct $name;

        impl Format for $name {
            type Stored = $bits;
            type Wide = $float;

            #[inline(always)]
            fn widen(stored: $bits) -> $float {
                <$float>::from_bits(stored)
            }

            // NaNs are made canonical, because the hardware's depend on the CPU and on the order of
            // operands.
            #[inline(always)]
            fn narrow(wide: $float) -> $bits {
                if wide.is_nan() { <$bits>::MAX >> 1 } else { wide.to_bits() }
            }
        }
    };
}
native_float!(F32, f32, u32);
native_float!(F64, f64, u64);

pub struct BF16;

impl BF16 {
    /// Rounds into the upper half of the word, and leaves the lower half unspecified.
    #[inline(always)]
    pub fn round(wide: f32) -> u32 {
        if wide.is_nan() { NAN } else { round_off(wide.to_bits(), 16) }
    }
}

impl Format for BF16 {
    type Stored = u16;
    type Wide = f32;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        f32::from_bits(u32::from(stored) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> u16 {
        (Self::round(wide) >> 16) as u16
    }
}

/// Adds the bias after which cutting off the low `dropped` bits rounds to nearest, ties to even.
#[inline(always)]
fn round_off(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1).wrapping_add((bits >> dropped) & 1)
}

/// A float with fewer exponent bits than `f32`.
struct SmallFloat {
    bits: u32,
    mantissa_bits: u32,
    bias: u32,
    /// The code of the magnitude to which an overflow is clamped.
    ceiling: u32,
    specials: Specials,
}

#[derive(Clone, Copy)]
enum Specials {
    /// The top exponent holds the infinities and NaNs.
    Ieee,
    /// The top magnitude is NaN, and there is no infinity.
    TopIsNan,
    /// The code of -0 is NaN, and there is no infinity.
    MinusZeroIsNan,
}

impl SmallFloat {
    #[inline(always)]
    fn widen(self, code: u32) -> f32 {
        let sign_bit = 1 << (self.bits - 1);
        let magnitude = code & (sign_bit - 1);
        let aligned = magnitude << (MANTISSA_BITS - self.mantissa_bits);
        let normal = aligned + ((BIAS - self.bias) << MANTISSA_BITS);
        // Read with the smallest exponent, a subnormal is too large by the implied leading one.
        let subnormal = f32::from_bits(normal + (1 << MANTISSA_BITS)) - self.smallest_normal();
        let finite = if magnitude < 1 << self.mantissa_bits { subnormal.to_bits() } else { normal };
        let (is_special, special) = match self.specials {
            Specials::Ieee => (
                magnitude >= sign_bit - (1 << self.mantissa_bits),
                aligned | f32::INFINITY.to_bits(),
            ),
            Specials::TopIsNan => (magnitude == sign_bit - 1, NAN),
            Specials::MinusZeroIsNan => (code == sign_bit, NAN),
        };
        let sign = (code << (32 - self.bits)) & SIGN;
        f32::from_bits(sign | if is_special { special } else { finite })
    }

    #[inline(always)]
    fn narrow(self, wide: f32) -> u32 {
        let sign_bit = 1 << (self.bits - 1);
        let dropped = MANTISSA_BITS - self.mantissa_bits;
        let size = wide.abs();
        let rebiased = size.to_bits().wrapping_sub((BIAS - self.bias) << MANTISSA_BITS);
        let normal = (round_off(rebiased, dropped) >> dropped).min(self.ceiling);
        // The last bit of `anchor` is worth one subnormal step, so the addition does the rounding.
        let anchor = self.smallest_normal() * (1 << dropped) as f32;
        let subnormal = (size + anchor).to_bits().wrapping_sub(anchor.to_bits());
        let magnitude = if size < self.smallest_normal() { subnormal } else { normal };
        let signed = magnitude | (wide.to_bits() & SIGN) >> (32 - self.bits);
        let (number, nan) = match self.specials {
            Specials::MinusZeroIsNan => (if magnitude == 0 { 0 } else { signed }, sign_bit),
            _ => (signed, sign_bit - 1),
        };
        if wide.is_nan() { nan } else { number }
    }

    #[inline(always)]
    fn smallest_normal(&self) -> f32 {
        f32::from_bits((BIAS + 1 - self.bias) << MANTISSA_BITS)
    }
}

macro_rules! small_float {
    ($name:ident, $stored:ty, mantissa $mantissa:expr, bias $bias:expr, ceiling $ceiling:expr, $specials:ident) => {
        pub struct $name;

        impl $name {
            const SHAPE: SmallFloat = SmallFloat {
                bits: <$stored>::BITS,
                mantissa_bits: $mantissa,
                bias: $bias,
                ceiling: $ceiling,
                specials: Specials::$specials,
            };
        }

        impl Format for $name {
            type Stored = $stored;
            type Wide = f32;

            #[inline]
            fn widen(stored: $stored) -> f32 {
                Self::SHAPE.widen(stored.into())
            }

            #[inline]
            fn narrow(wide: f32) -> $stored {
                Self::SHAPE.narrow(wide) as $stored
            }
        }
    };
}
small_float!(F16, u16, mantissa 10, bias 15, ceiling 0x7c00, Ieee);
small_float!(E4M3, u8, mantissa 3, bias 7, ceiling 0x7e, TopIsNan);
small_float!(E5M2, u8, mantissa 2, bias 15, ceiling 0x7b, Ieee);
small_float!(E4M3Fnuz, u8, mantissa 3, bias 8, ceiling 0x7f, MinusZeroIsNan);
small_float!(E5M2Fnuz, u8, mantissa 2, bias 16, ceiling 0x7f, MinusZeroIsNan);
