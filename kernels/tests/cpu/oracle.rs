//! The rules of `rcx_kernels::cpu`, one element at a time and sharing no code with it.

use std::sync::LazyLock;

use half::{bf16, f16};
use rcx_kernels::DataType::{self, *};
use rcx_kernels::Operator;

pub fn fold(data_type: DataType, operator: Operator, elements: &[u64]) -> u64 {
    if data_type.is_integer() {
        let numbers = elements.iter().map(|&bits| integer(data_type, bits));
        let total = numbers.reduce(|a, b| match operator {
            Operator::Sum => a + b,
            Operator::Prod => a.wrapping_mul(b),
            Operator::Max => a.max(b),
            Operator::Min => a.min(b),
        });
        return truncate(data_type, total.unwrap());
    }
    let total = elements.iter().map(|&bits| decode(data_type, bits)).reduce(|a, b| {
        let result = match operator {
            Operator::Sum => a + b,
            Operator::Prod => a * b,
            _ if a.is_nan() => b,
            _ if b.is_nan() => a,
            Operator::Max => std::cmp::max_by(a, b, f64::total_cmp),
            Operator::Min => std::cmp::min_by(a, b, f64::total_cmp),
        };
        // f64 has over twice the digits, so rounding its result gives what f32 would have.
        if data_type == F64 { result } else { f64::from(result as f32) }
    });
    encode(data_type, total.unwrap())
}

pub fn integer(data_type: DataType, bits: u64) -> i128 {
    match data_type {
        I8 => (bits as i8).into(),
        I32 => (bits as i32).into(),
        I64 => (bits as i64).into(),
        _ => bits.into(),
    }
}

pub fn truncate(data_type: DataType, value: i128) -> u64 {
    value as u64 & u64::MAX >> (64 - 8 * data_type.size())
}

pub fn decode(data_type: DataType, bits: u64) -> f64 {
    match data_type {
        F16 => f16::from_bits(bits as u16).to_f64(),
        BF16 => bf16::from_bits(bits as u16).to_f64(),
        F32 => f32::from_bits(bits as u32).into(),
        F64 => f64::from_bits(bits),
        _ => fp8_values(data_type)[bits as usize],
    }
}

pub fn encode(data_type: DataType, value: f64) -> u64 {
    let fnuz = matches!(data_type, F8E4M3Fnuz | F8E5M2Fnuz);
    if value.is_nan() {
        return if fnuz { 0x80 } else { truncate(data_type, -1) >> 1 };
    }
    match data_type {
        F16 => f16::from_f32(value as f32).to_bits().into(),
        BF16 => bf16::from_f32(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        F64 => value.to_bits(),
        _ => {
            let code = nearest(&fp8_values(data_type)[..0x80], value.abs());
            if value.is_sign_negative() && !(fnuz && code == 0) { code | 0x80 } else { code }
        }
    }
}

/// The code of the nearest finite value, the even one if two are as near.
fn nearest(ascending: &[f64], size: f64) -> u64 {
    let above = ascending.partition_point(|it| it.is_finite() && *it <= size);
    let below = above - 1;
    let Some(next) = ascending.get(above).filter(|it| it.is_finite()) else {
        return below as u64;
    };
    let middle = (ascending[below] + next) / 2.0;
    (if size < middle || size == middle && below % 2 == 0 { below } else { above }) as u64
}

fn fp8_values(data_type: DataType) -> &'static [f64; 256] {
    static TABLES: LazyLock<[[f64; 256]; 4]> = LazyLock::new(|| {
        [F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz]
            .map(|data_type| std::array::from_fn(|code| fp8_value(data_type, code as i32)))
    });
    &TABLES[data_type as usize - F8E4M3 as usize]
}

fn fp8_value(data_type: DataType, code: i32) -> f64 {
    let (steps, bias) = match data_type {
        F8E4M3 => (8, 7),
        F8E5M2 => (4, 15),
        F8E4M3Fnuz => (8, 8),
        _ => (4, 16),
    };
    let magnitude = code % 128;
    let (exponent, fraction) = (magnitude / steps, f64::from(magnitude % steps) / f64::from(steps));
    let size = match (data_type, magnitude) {
        (F8E4M3, 0x7f) | (F8E5M2, 0x7d..) => f64::NAN,
        (F8E5M2, 0x7c) => f64::INFINITY,
        (F8E4M3Fnuz | F8E5M2Fnuz, _) if code == 0x80 => f64::NAN,
        _ if exponent == 0 => fraction * 2f64.powi(1 - bias),
        _ => (1.0 + fraction) * 2f64.powi(exponent - bias),
    };
    if code < 128 { size } else { -size }
}
