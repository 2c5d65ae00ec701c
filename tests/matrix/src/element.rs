//! Converts NCCL's element types for the reference, in the slow and obvious way. It shares no code
//! with the library.

use clap::ValueEnum;

/// The types, in the order of NCCL's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub enum Type {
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
}

impl Type {
    pub fn number(self) -> i32 {
        self as i32
    }

    pub fn size(self) -> usize {
        match self {
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            _ => 1,
        }
    }

    /// Returns `None` for integers.
    pub fn float(self) -> Option<Float> {
        let (mantissa_bits, bias) = match self {
            Self::F16 => (10, 15),
            Self::F32 => (23, 127),
            Self::F64 => (52, 1023),
            Self::BF16 => (7, 127),
            Self::F8E4M3 => (3, 7),
            Self::F8E5M2 => (2, 15),
            _ => return None,
        };
        let sign = 1 << (8 * self.size() - 1);
        Some(Float { mantissa_bits, bias, sign })
    }

    /// Returns the integer that the low bytes of `bits` stand for.
    pub fn integer(self, bits: u64) -> i128 {
        match self {
            Self::I8 => (bits as i8).into(),
            Self::I32 => (bits as i32).into(),
            Self::I64 => (bits as i64).into(),
            _ => (bits & u64::MAX >> (64 - 8 * self.size())).into(),
        }
    }

    pub fn show(self, bits: u64) -> String {
        match self.float() {
            Some(float) => format!("{:?} ({bits:#x})", float.decode(bits)),
            None => format!("{} ({bits:#x})", self.integer(bits)),
        }
    }
}

/// A binary floating-point format. The test's values stay far from overflow, so infinities are read
/// as large numbers, which match nothing.
#[derive(Clone, Copy)]
pub struct Float {
    pub mantissa_bits: i32,
    bias: i32,
    sign: u64,
}

impl Float {
    /// Rounds to nearest, ties to even.
    pub fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign - 1;
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(1 - self.bias);
        let significand = value.abs() / 2f64.powi(exponent) * 2f64.powi(self.mantissa_bits);
        // A normal significand's leading one carries into the exponent's field.
        let field = ((exponent + self.bias - 1) as u64) << self.mantissa_bits;
        let magnitude = field + significand.round_ties_even() as u64;
        if value < 0.0 && magnitude != 0 { self.sign | magnitude } else { magnitude }
    }

    pub fn decode(self, bits: u64) -> f64 {
        if bits == self.sign - 1 {
            return f64::NAN;
        }
        let field = ((bits & !self.sign) >> self.mantissa_bits) as i32;
        let fraction = (bits % (1 << self.mantissa_bits)) as f64 / 2f64.powi(self.mantissa_bits);
        let size = (f64::from(field.min(1)) + fraction) * 2f64.powi(field.max(1) - self.bias);
        if bits & self.sign == 0 { size } else { -size }
    }

    pub fn round(self, value: f64) -> f64 {
        self.decode(self.encode(value))
    }

    /// Returns the most that one rounding can change a value of this size.
    pub fn error(self, size: f64) -> f64 {
        size.max(2f64.powi(1 - self.bias)) / 2f64.powi(self.mantissa_bits + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::Type;

    #[test]
    fn floats_are_encoded_as_other_implementations_encode_them() {
        let encode = |kind: Type, value| kind.float().unwrap().encode(value);
        for value in [0.0f32, 1.0, -1.5, 1.0 / 3.0, 2049.0, 2051.0, 0.999_99, 3e-6, -6.1e-5] {
            let wide = f64::from(value);
            assert_eq!(encode(Type::F16, wide), half::f16::from_f32(value).to_bits().into());
            assert_eq!(encode(Type::BF16, wide), half::bf16::from_f32(value).to_bits().into());
            assert_eq!(encode(Type::F32, wide), value.to_bits().into());
            assert_eq!(encode(Type::F64, wide / 3.0), (wide / 3.0).to_bits());
            assert_eq!(Type::F32.float().unwrap().round(wide), wide);
        }
        assert_eq!(encode(Type::F8E4M3, 448.0), 0x7e);
        assert_eq!(encode(Type::F8E5M2, -57344.0), 0xfb);
    }
}
