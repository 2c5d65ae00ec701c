//! Averages floats with one rounding, for a whole reduction or one step of a plan.

use super::format::{E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, F32, F64, Format};
use super::number::{Number, SUM};
use super::reduce::{Target, load};
use super::vector::{BF16Pairs, Lanes, Vector};
use crate::DataType;

/// Takes the output, the inputs, the [`Weights`] and the count of elements.
pub type Kernel = unsafe fn(*mut u8, &[*const u8], Weights, usize);

/// The weight of the first input, that of each other, and the divisor.
pub type Weights = [f32; 3];

/// `None` for integers.
pub fn kernel<T: Target>(data_type: DataType) -> Option<Kernel> {
    Some(match data_type {
        DataType::F16 => T::compile_average::<T::F16>(),
        DataType::F32 => T::compile_average::<Lanes<F32, 16>>(),
        DataType::F64 => T::compile_average::<Lanes<F64, 8>>(),
        DataType::BF16 => T::compile_average::<BF16Pairs>(),
        DataType::F8E4M3 => T::compile_average::<Lanes<E4M3, 16>>(),
        DataType::F8E5M2 => T::compile_average::<Lanes<E5M2, 16>>(),
        DataType::F8E4M3Fnuz => T::compile_average::<Lanes<E4M3Fnuz, 16>>(),
        DataType::F8E5M2Fnuz => T::compile_average::<Lanes<E5M2Fnuz, 16>>(),
        _ => return None,
    })
}

/// A float, or an array of them.
pub trait Real: Number {
    fn times(self, factor: f32) -> Self;
    fn over(self, divisor: f32) -> Self;
}

macro_rules! reals {
    ($($float:ty),*) => {$(
        impl Real for $float {
            #[inline(always)]
            fn times(self, factor: f32) -> Self {
                self * Self::from(factor)
            }

            #[inline(always)]
            fn over(self, divisor: f32) -> Self {
                self / Self::from(divisor)
            }
        }
    )*};
}
reals!(f32, f64);

impl<T: Real, const LANES: usize> Real for [T; LANES] {
    #[inline(always)]
    fn times(mut self, factor: f32) -> Self {
        for lane in &mut self {
            *lane = lane.times(factor);
        }
        self
    }

    #[inline(always)]
    fn over(mut self, divisor: f32) -> Self {
        for lane in &mut self {
            *lane = lane.over(divisor);
        }
        self
    }
}

pub trait FloatVector: Vector<Wide: Real, Element: Format<Wide: Real>> {}

impl<V: Vector<Wide: Real, Element: Format<Wide: Real>>> FloatVector for V {}

/// # Safety
/// There is an input, and every pointer is valid for `count` elements. `out` equals an input or
/// overlaps none, and the CPU has the instructions that `V` needs.
#[inline(always)]
pub unsafe fn average<V: FloatVector>(
    out: *mut u8,
    inputs: &[*const u8],
    weights: Weights,
    count: usize,
) {
    let bytes = count * size_of::<<V::Element as Format>::Stored>();
    let whole = bytes - bytes % size_of::<V::Stored>();
    // SAFETY: the two ranges split the buffers into whole vectors and whole elements.
    unsafe {
        average_vectors::<V>(out, inputs, weights, 0..whole);
        average_vectors::<Lanes<V::Element, 1>>(out, inputs, weights, whole..bytes);
    }
}

/// # Safety
/// `bytes` spans whole vectors within every buffer, and the CPU has the instructions that `V` needs.
#[inline(always)]
unsafe fn average_vectors<V: Vector<Wide: Real>>(
    out: *mut u8,
    inputs: &[*const u8],
    [first, other, divisor]: Weights,
    bytes: std::ops::Range<usize>,
) {
    for at in bytes.step_by(size_of::<V::Stored>()) {
        // SAFETY: the vector at `at` lies within every buffer. It is read from all inputs before it
        // is written, so `out` may be one of them.
        unsafe {
            let mut total = load::<V>(inputs[0], at).times(first);
            for &input in &inputs[1..] {
                total = total.combine::<SUM>(load::<V>(input, at).times(other));
            }
            let mean = if divisor == 1.0 { total } else { total.over(divisor) };
            out.add(at).cast::<V::Stored>().write_unaligned(V::narrow(mean));
        }
    }
}
