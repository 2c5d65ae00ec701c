//! Element types and reduction operators, which the runtime and both kinds of kernel share.

use std::fmt;

use bytemuck::NoUninit;

/// An element type. The first twelve numbers are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, NoUninit)]
#[repr(u8)]
pub enum DataType {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    BF16,
    F8E4M3,
    F8E5M2,
    /// What NCCL's number for e4m3 means on gfx90a and gfx942.
    F8E4M3Fnuz,
    /// What NCCL's number for e5m2 means on gfx90a and gfx942.
    F8E5M2Fnuz,
}

impl DataType {
    pub const ALL: [Self; 14] = [
        Self::I8,
        Self::U8,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::U64,
        Self::F16,
        Self::F32,
        Self::F64,
        Self::BF16,
        Self::F8E4M3,
        Self::F8E5M2,
        Self::F8E4M3Fnuz,
        Self::F8E5M2Fnuz,
    ];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            _ => 1,
        }
    }

    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 | Self::U64)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::I64 => "i64",
            Self::U64 => "u64",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::BF16 => "bf16",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
            Self::F8E4M3Fnuz => "f8e4m3fnuz",
            Self::F8E5M2Fnuz => "f8e5m2fnuz",
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// How two elements combine. The numbers are NCCL's. Averages and weighted sums are a [`Sum`]
/// with scaling before or after it.
///
/// [`Sum`]: Operator::Sum
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, NoUninit)]
#[repr(u8)]
pub enum Operator {
    Sum,
    Prod,
    Max,
    Min,
}

/// What an operand that holds `terms` ranks' inputs is multiplied by, in a step of an average of
/// floats whose operands hold `all` together.
///
/// A partial result is its sum over the next power of two of its terms. That scaling is exact, except
/// for subnormal `f32` and `f64`, and keeps it about as large as the inputs, so it neither overflows nor vanishes in a narrow type.
pub fn average_weight(terms: u32, all: u32) -> f32 {
    let [terms, all] = [terms, all].map(|it| u64::from(it).next_power_of_two() as f32);
    terms / all
}

/// What such a step divides its weighted sum by, which is 1 until it holds all ranks' inputs.
pub fn average_divisor(all: u32, ranks: u32) -> f32 {
    if all == ranks { ranks as f32 * average_weight(1, ranks) } else { 1.0 }
}
