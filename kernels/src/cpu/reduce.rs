//! The one loop behind every reduction, and its instances for each type, operator and instruction
//! set. [`super::Reducer`] picks one.

use std::ops::Range;

use super::average::{self, FloatVector};
use super::format::{E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, F16, F32, F64, Format, Integer};
use super::number::{MAX, MIN, Number, PROD, SUM};
use super::vector::{BF16Pairs, Lanes, Vector};
use crate::{DataType, Operator};

/// An instance of the loop. It takes the output, the first two inputs, any others, and the count of
/// elements.
pub type Kernel = unsafe fn(*mut u8, *const u8, *const u8, &[*const u8], usize);

/// An instruction set that the loop is compiled for.
pub trait Target {
    /// f16 is the one type whose conversion some CPUs have instructions for.
    type F16: FloatVector;

    fn compile<V: Vector, const OPERATOR: u8>() -> Kernel;
    fn compile_average<V: FloatVector>() -> average::Kernel;
}

pub struct Portable;

impl Target for Portable {
    type F16 = Lanes<F16, 8>;

    fn compile<V: Vector, const OPERATOR: u8>() -> Kernel {
        reduce::<V, OPERATOR>
    }

    fn compile_average<V: FloatVector>() -> average::Kernel {
        average::average::<V>
    }
}

pub fn kernel<T: Target>(data_type: DataType, operator: Operator) -> Kernel {
    match data_type {
        DataType::I8 => integer::<T, i8, u8, 32>(operator),
        DataType::U8 => integer::<T, u8, u8, 32>(operator),
        DataType::I32 => integer::<T, i32, u32, 16>(operator),
        DataType::U32 => integer::<T, u32, u32, 16>(operator),
        DataType::I64 => integer::<T, i64, u64, 8>(operator),
        DataType::U64 => integer::<T, u64, u64, 8>(operator),
        DataType::F16 => float::<T, T::F16>(operator),
        DataType::F32 => float::<T, Lanes<F32, 16>>(operator),
        DataType::F64 => float::<T, Lanes<F64, 8>>(operator),
        DataType::BF16 => float::<T, BF16Pairs>(operator),
        DataType::F8E4M3 => float::<T, Lanes<E4M3, 16>>(operator),
        DataType::F8E5M2 => float::<T, Lanes<E5M2, 16>>(operator),
        DataType::F8E4M3Fnuz => float::<T, Lanes<E4M3Fnuz, 16>>(operator),
        DataType::F8E5M2Fnuz => float::<T, Lanes<E5M2Fnuz, 16>>(operator),
    }
}

/// Wrapping sums and products do not depend on the sign, so they share the unsigned code.
fn integer<T: Target, Own: Number + Default, Unsigned: Number + Default, const LANES: usize>(
    operator: Operator,
) -> Kernel {
    match operator {
        Operator::Sum => T::compile::<Lanes<Integer<Unsigned>, LANES>, SUM>(),
        Operator::Prod => T::compile::<Lanes<Integer<Unsigned>, LANES>, PROD>(),
        Operator::Max => T::compile::<Lanes<Integer<Own>, LANES>, MAX>(),
        Operator::Min => T::compile::<Lanes<Integer<Own>, LANES>, MIN>(),
    }
}

fn float<T: Target, V: Vector>(operator: Operator) -> Kernel {
    match operator {
        Operator::Sum => T::compile::<V, SUM>(),
        Operator::Prod => T::compile::<V, PROD>(),
        Operator::Max => T::compile::<V, MAX>(),
        Operator::Min => T::compile::<V, MIN>(),
    }
}

/// # Safety
/// Every pointer is valid for `count` elements, `out` equals an input or overlaps none, and the CPU
/// has the instructions that `V` needs.
#[inline(always)]
pub unsafe fn reduce<V: Vector, const OPERATOR: u8>(
    out: *mut u8,
    first: *const u8,
    second: *const u8,
    others: &[*const u8],
    count: usize,
) {
    let bytes = count * size_of::<<V::Element as Format>::Stored>();
    let whole = bytes - bytes % size_of::<V::Stored>();
    // SAFETY: the two ranges split the buffers into whole vectors and whole elements.
    unsafe {
        reduce_vectors::<V, OPERATOR>(out, first, second, others, 0..whole);
        if whole < bytes {
            reduce_elements::<V::Element, OPERATOR>(out, first, second, others, whole..bytes);
        }
    }
}

/// Reduces the elements after the last whole vector. It is not inlined, so that all instruction
/// sets share one copy.
///
/// # Safety
/// `bytes` spans whole elements within every buffer.
#[inline(never)]
unsafe fn reduce_elements<F: Format, const OPERATOR: u8>(
    out: *mut u8,
    first: *const u8,
    second: *const u8,
    others: &[*const u8],
    bytes: Range<usize>,
) {
    // SAFETY: a vector of one lane is one element, and needs no particular instructions.
    unsafe { reduce_vectors::<Lanes<F, 1>, OPERATOR>(out, first, second, others, bytes) }
}

/// # Safety
/// `bytes` spans whole vectors within every buffer, and the CPU has the instructions that `V`
/// needs.
#[inline(always)]
unsafe fn reduce_vectors<V: Vector, const OPERATOR: u8>(
    out: *mut u8,
    first: *const u8,
    second: *const u8,
    others: &[*const u8],
    bytes: Range<usize>,
) {
    let mut at = bytes.start;
    while at < bytes.end {
        // SAFETY: the vector at `at` lies within every buffer. It is read from all inputs before it
        // is written, so `out` may be one of them.
        unsafe {
            let mut total = load::<V>(first, at).combine::<OPERATOR>(load::<V>(second, at));
            for &input in others {
                total = total.combine::<OPERATOR>(load::<V>(input, at));
            }
            out.add(at).cast::<V::Stored>().write_unaligned(V::narrow(total));
        }
        at += size_of::<V::Stored>();
    }
}

/// # Safety
/// A whole vector lies at byte `at` of the input, and the CPU has the instructions that `V` needs.
#[inline(always)]
pub unsafe fn load<V: Vector>(input: *const u8, at: usize) -> V::Wide {
    // SAFETY: the vector lies within the input, and is stored as integers, so any bits are valid.
    unsafe { V::widen(input.add(at).cast::<V::Stored>().read_unaligned()) }
}
