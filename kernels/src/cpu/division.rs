//! The division that ends an average of integers.
//!
//! Vector units cannot divide integers, so each width multiplies by a reciprocal in a way that is
//! exact.

use super::InstructionSet;
#[cfg(target_arch = "x86_64")]
use super::x86;
use crate::DataType;

/// Divides `count` integers in place, truncating toward zero.
///
/// # Panics
/// If the type is a float or `divisor` is 0.
///
/// # Safety
/// `data` is valid for `count` elements, at any alignment.
pub unsafe fn divide(data_type: DataType, data: *mut u8, count: usize, divisor: u32) {
    // SAFETY: `data` is valid for `count` elements.
    unsafe { divide_using(InstructionSet::best(), data_type, data, count, divisor) }
}

/// Runs [`divide`] with the instructions of `set`.
///
/// # Panics
/// If the type is a float, `divisor` is 0, or this CPU lacks the instructions.
///
/// # Safety
/// `data` is valid for `count` elements, at any alignment.
pub unsafe fn divide_using(
    set: InstructionSet,
    data_type: DataType,
    data: *mut u8,
    count: usize,
    divisor: u32,
) {
    assert!(set.is_available(), "this CPU has no {set}");
    // SAFETY: the CPU was checked above, and `data` is valid for `count` elements.
    unsafe {
        match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Bf16 | InstructionSet::Avx512 => {
                x86::Avx512::divide(data_type, data, count, divisor)
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => x86::Avx2::divide(data_type, data, count, divisor),
            _ => divide_all(data_type, data, count, divisor),
        }
    }
}

/// Divides with the instructions of the function that it is inlined in.
///
/// # Safety
/// `data` is valid for `count` elements, at any alignment.
#[inline(always)]
pub unsafe fn divide_all(data_type: DataType, data: *mut u8, count: usize, divisor: u32) {
    let by = Divisor::new(divisor);
    macro_rules! signed {
        ($type:ty, $quotient:ident) => {
            update(data, count, |it: $type| {
                let size = by.$quotient(it.unsigned_abs()).cast_signed();
                if it < 0 { size.wrapping_neg() } else { size }
            })
        };
    }
    // SAFETY: `data` is valid for `count` elements, and each arm's type has the element's size.
    unsafe {
        match data_type {
            DataType::U8 => update(data, count, |it| by.of_u8(it)),
            DataType::U32 => update(data, count, |it| by.of_u32(it)),
            DataType::U64 => update(data, count, |it| by.of_u64(it)),
            DataType::I8 => signed!(i8, of_u8),
            DataType::I32 => signed!(i32, of_u32),
            DataType::I64 => signed!(i64, of_u64),
            float => panic!("{float} is averaged by scaling, not by division"),
        }
    }
}

/// 2⁵². The floats from this to its double are exactly the whole numbers, so their low bits are an
/// integer.
const WHOLE: f64 = (1u64 << 52) as f64;

#[derive(Clone, Copy)]
struct Divisor {
    value: u32,
    reciprocal: f64,
    /// The reciprocal in 16 bits, rounded up.
    fixed_point: u32,
}

impl Divisor {
    fn new(value: u32) -> Self {
        Self { value, reciprocal: 1.0 / f64::from(value), fixed_point: (1 << 16) / value + 1 }
    }

    #[inline(always)]
    fn of_u8(self, dividend: u8) -> u8 {
        ((u32::from(dividend) * self.fixed_point) >> 16) as u8
    }

    #[inline(always)]
    fn of_u32(self, dividend: u32) -> u32 {
        self.of_short(dividend.into()) as u32
    }

    /// Divides by long division, with digits short enough that a remainder fits in front of each.
    #[inline(always)]
    fn of_u64(self, dividend: u64) -> u64 {
        let step = |part: u64| {
            let digit = self.of_short(part);
            (digit, part - u64::from(digit as u32) * u64::from(self.value))
        };
        let (high, left) = step(dividend >> 32);
        let (middle, left) = step(left << 16 | dividend >> 16 & 0xffff);
        high << 32 | middle << 16 | self.of_short(left << 16 | dividend & 0xffff)
    }

    /// Divides a dividend below 2⁴⁸. With a half added, its quotient is too far from a whole number
    /// for rounding errors to carry it across one.
    #[inline(always)]
    fn of_short(self, dividend: u64) -> u64 {
        let raised = f64::from_bits(dividend | WHOLE.to_bits()) - (WHOLE - 0.5);
        let rounded_up = (raised * self.reciprocal + 0.5) + WHOLE;
        rounded_up.to_bits() - (WHOLE.to_bits() + 1)
    }
}

/// # Safety
/// `data` is valid for `count` values of `T`, at any alignment.
#[inline(always)]
unsafe fn update<T>(data: *mut u8, count: usize, change: impl Fn(T) -> T) {
    for index in 0..count {
        // SAFETY: `index` is below `count`, and the accesses are unaligned.
        unsafe {
            let at = data.cast::<T>().add(index);
            at.write_unaligned(change(at.read_unaligned()));
        }
    }
}
