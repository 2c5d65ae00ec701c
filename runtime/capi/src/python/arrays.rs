//! Reads what Python cannot: the address of a buffer, and the contents of a DLPack capsule.

use std::ffi::c_void;

use rcx_runtime::Error;

use super::cpython::{Argument, Object, Python, Result};

const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// A `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null stands for row-major order.
    strides: *const i64,
    byte_offset: u64,
}

/// A `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

#[inline]
pub(super) fn address(python: Python, [exporter]: [Argument; 1]) -> Result<Object> {
    Ok(python.integer(python.address_of(exporter)? as i64))
}

/// Returns the address, the count, the type's code and bits, and whether the array is contiguous
/// and writable. The capsule stays unconsumed, so it keeps the memory alive.
pub(super) fn dlpack(python: Python, [capsule]: [Argument; 1]) -> Result<Object> {
    let (name, pointer) = python.open_capsule(&capsule)?;
    // SAFETY: DLPack fixes what a capsule of each name points to. Every major version starts with
    // its number.
    let (tensor, is_writable) = unsafe {
        match name.to_bytes() {
            // The old form cannot tell that an array is immutable, so NumPy too only reads it.
            b"dltensor" => (&*pointer.cast::<Tensor>(), false),
            b"dltensor_versioned" if *pointer.cast::<u32>() == 1 => {
                let versioned = &*pointer.cast::<Versioned>();
                (&versioned.tensor, versioned.flags & (READ_ONLY | IS_COPY) == 0)
            }
            _ => return Err(Error::argument("__dlpack__ returned no capsule of DLPack 1").into()),
        }
    };
    let (mut count, mut is_contiguous) = (1, true);
    for axis in (0..tensor.dimensions as usize).rev() {
        // SAFETY: the shape, and the strides unless null, have an entry for each dimension.
        let (length, stride) = unsafe {
            (
                *tensor.shape.add(axis),
                if tensor.strides.is_null() { count } else { *tensor.strides.add(axis) },
            )
        };
        is_contiguous &= length == 1 || stride == count;
        count *= length;
    }
    Ok(python.tuple(&[
        tensor.data as i64 + tensor.byte_offset as i64,
        count * i64::from(tensor.lanes),
        tensor.code.into(),
        tensor.bits.into(),
        (is_contiguous || count == 0).into(),
        is_writable.into(),
    ]))
}
