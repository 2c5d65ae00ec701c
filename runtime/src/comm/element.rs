//! The Rust types that collectives carry.

use half::{bf16, f16};
use rcx_kernels::DataType;

use crate::Factor;

/// The bits of an 8-bit float with 4 of exponent, in the OCP format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of an 8-bit float with 5 of exponent, in the OCP format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

mod sealed {
    pub trait Sealed {}
}

/// A number of which every bit pattern is valid.
pub trait Element: Copy + sealed::Sealed {
    const DATA_TYPE: DataType;

    /// This value, for [`Reduction::PreMulSum`](crate::Reduction::PreMulSum).
    fn factor(self) -> Factor {
        let mut bytes = [0; 8];
        // SAFETY: every element has at most 8 bytes, and no padding.
        unsafe { bytes.as_mut_ptr().cast::<Self>().write_unaligned(self) };
        Factor::Value(bytes)
    }
}

macro_rules! elements {
    ($($rust:ty => $name:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DATA_TYPE: DataType = DataType::$name;
        }
    )*};
}

elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2);
