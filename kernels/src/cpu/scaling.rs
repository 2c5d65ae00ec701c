//! Scales inputs before their sum, for PreMulSum.

use std::mem::MaybeUninit;

use super::Reducer;
use super::format::{BF16, E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, F16, F32, F64, Format};
use crate::{DataType, Operator};

/// Returns `value` as one element, in the first bytes. Integers truncate and wrap; narrow floats
/// round by way of `f32`, as NCCL's do.
pub fn element(data_type: DataType, value: f64) -> [u8; 8] {
    fn padded<const SIZE: usize>(bytes: [u8; SIZE]) -> [u8; 8] {
        let mut element = [0; 8];
        element[..SIZE].copy_from_slice(&bytes);
        element
    }
    let single = value as f32;
    match data_type {
        DataType::I8 | DataType::U8 => padded([value as i64 as u8]),
        DataType::I32 | DataType::U32 => padded((value as i64 as u32).to_ne_bytes()),
        DataType::I64 | DataType::U64 => (value as i128 as u64).to_ne_bytes(),
        DataType::F16 => padded(F16::narrow(single).to_ne_bytes()),
        DataType::F32 => padded(F32::narrow(single).to_ne_bytes()),
        DataType::F64 => F64::narrow(value).to_ne_bytes(),
        DataType::BF16 => padded(BF16::narrow(single).to_ne_bytes()),
        DataType::F8E4M3 => padded([E4M3::narrow(single)]),
        DataType::F8E5M2 => padded([E5M2::narrow(single)]),
        DataType::F8E4M3Fnuz => padded([E4M3Fnuz::narrow(single)]),
        DataType::F8E5M2Fnuz => padded([E5M2Fnuz::narrow(single)]),
    }
}

/// Multiplies `count` elements by the one in the first bytes of `factor`.
///
/// # Safety
/// Both pointers are valid for `count` elements, at any alignment. They are equal or do not
/// overlap.
pub unsafe fn scale(
    data_type: DataType,
    out: *mut u8,
    input: *const u8,
    count: usize,
    factor: [u8; 8],
) {
    const TILE: usize = 2048;
    let size = data_type.size();
    let bytes = count * size;
    // Multiplying by a tile of factors, which stays in cache, reuses the product kernels.
    let word: [u8; 8] = std::array::from_fn(|byte| factor[byte & (size - 1)]);
    let mut factors = [MaybeUninit::uninit(); TILE / 8];
    factors[..bytes.min(TILE).div_ceil(8)].fill(MaybeUninit::new(word));
    let product = Reducer::new(data_type, Operator::Prod);
    for at in (0..bytes).step_by(TILE) {
        let count = (bytes - at).min(TILE) / size;
        // SAFETY: this tile lies within the caller's buffers, and that much of `factors` is filled.
        unsafe { product.reduce(out.add(at), &[input.add(at), factors.as_ptr().cast()], count) }
    }
}
