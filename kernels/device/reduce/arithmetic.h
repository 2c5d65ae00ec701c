// Every type and operator behind one function on 16 bytes.
//
// Choosing the type at run time keeps the module quick to load. Combining two values gives the bits
// that the CPU gives.
#pragma once

#include "../cta.h"

INLINE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
INLINE u64 bits_of(double value) { return __builtin_bit_cast(u64, value); }
INLINE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
INLINE u64 long_at(Vector v, u32 index) { return v[2 * index] | u64(v[2 * index + 1]) << 32; }
INLINE Vector of_longs(u64 low, u64 high) {
    return Vector{u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}

// Min and Max prefer a number to NaN, and order -0 below +0.
template <class Float>
INLINE Float apply_float(Operator op, Float a, Float b) {
    if (op == Operator::Sum) return a + b;
    if (op == Operator::Prod) return a * b;
    bool a_is_lower = a < b || (a == b && bits_of(a) > bits_of(b));
    return b != b || (a == a && a_is_lower == (op == Operator::Min)) ? a : b;
}

template <class Signed, class Unsigned>
INLINE Unsigned apply_integer(Operator op, bool is_signed, Unsigned a, Unsigned b) {
    if (op == Operator::Sum) return a + b;
    if (op == Operator::Prod) return a * b;
    bool a_is_lower = is_signed ? Signed(a) < Signed(b) : a < b;
    return a_is_lower == (op == Operator::Min) ? a : b;
}

// Rounds to nearest, ties to even, while cutting off the low bits.
INLINE u32 round_off(u32 bits, u32 dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

struct Byte {
    u32 mantissa_bits;
    u32 bias;
    u32 largest;
    // The code of -0 is the only NaN.
    bool fnuz;

    METHOD float smallest_normal() const { return as_float((128 - bias) << 23); }

    METHOD float widen(u32 code) const {
        u32 magnitude = code & 0x7f;
        if (fnuz ? code == 0x80 : magnitude > largest) {
            return as_float(magnitude == 0x7c ? code >> 7 << 31 | 0x7f800000 : 0x7fffffff);
        }
        u32 normal = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
        float subnormal = as_float(normal + (1 << 23)) - smallest_normal();
        return as_float(code >> 7 << 31 |
                        (magnitude >> mantissa_bits ? normal : bits_of(subnormal)));
    }

    METHOD u32 narrow(float wide) const {
        if (wide != wide) return fnuz ? 0x80 : 0x7f;
        u32 dropped = 23 - mantissa_bits, size = bits_of(wide) & 0x7fffffff;
        u32 normal = smaller(round_off(size - ((127 - bias) << 23), dropped), largest);
        // The last bit of `anchor` is worth one subnormal step, so the addition does the rounding.
        float anchor = as_float((128 - bias + dropped) << 23);
        u32 subnormal = bits_of(as_float(size) + anchor) - bits_of(anchor);
        u32 magnitude = as_float(size) < smallest_normal() ? subnormal : normal;
        return fnuz && magnitude == 0 ? 0 : magnitude | bits_of(wide) >> 31 << 7;
    }
};

template <class Combine>
INLINE u32 by_bytes(u32 a, u32 b, Combine combine) {
    u32 result = 0;
    UNROLL for (u32 shift = 0; shift < 32; shift += 8)
        result |= u32(combine(u8(a >> shift), u8(b >> shift))) << shift;
    return result;
}

OUTLINED u32 combine_integer_bytes(bool is_signed, Operator op, u32 a, u32 b) {
    constexpr u32 TOPS = 0x80808080;
    if (op == Operator::Sum) return ((a & ~TOPS) + (b & ~TOPS)) ^ ((a ^ b) & TOPS);
    return by_bytes(a, b,
                    [=](u8 x, u8 y) { return apply_integer<signed char>(op, is_signed, x, y); });
}

INLINE Byte byte_format(DataType type) {
    const bool e4m3 = type == DataType::F8E4M3 || type == DataType::F8E4M3Fnuz;
    const bool fnuz = type >= DataType::F8E4M3Fnuz;
    return {e4m3 ? 3u : 2u, (e4m3 ? 7u : 15u) + fnuz, fnuz ? 0x7fu : e4m3 ? 0x7eu : 0x7bu, fnuz};
}

OUTLINED u32 combine_float_bytes(DataType type, Operator op, u32 a, u32 b) {
    const Byte format = byte_format(type);
    return by_bytes(a, b, [=](u8 x, u8 y) {
        return format.narrow(apply_float(op, format.widen(x), format.widen(y)));
    });
}

INLINE u32 narrow_f32(float wide) { return wide != wide ? 0x7fffffff : bits_of(wide); }
INLINE u32 narrow_f16(float wide) {
    return wide != wide ? 0x7fff : __builtin_bit_cast(u16, _Float16(wide));
}
INLINE u32 narrow_bf16(float wide) { return wide != wide ? 0x7fff : round_off(bits_of(wide), 16); }

#ifndef RCX_NARROWS_PAIRS
INLINE u32 narrow_f16_pair(float low, float high) { return narrow_f16(low) | narrow_f16(high) << 16; }
INLINE u32 narrow_bf16_pair(float low, float high) {
    return narrow_bf16(low) | narrow_bf16(high) << 16;
}
#endif

INLINE u32 combine_f32(Operator op, u32 a, u32 b) {
    return narrow_f32(apply_float(op, as_float(a), as_float(b)));
}

INLINE u64 combine_f64(Operator op, u64 a, u64 b) {
    double wide = apply_float(op, __builtin_bit_cast(double, a), __builtin_bit_cast(double, b));
    return wide != wide ? ~0ull >> 1 : bits_of(wide);
}

INLINE u32 combine_f16(Operator op, u16 a, u16 b) {
    return narrow_f16(
        apply_float<float>(op, __builtin_bit_cast(_Float16, a), __builtin_bit_cast(_Float16, b)));
}

INLINE u32 combine_bf16(Operator op, u32 a, u32 b) {
    return narrow_bf16(apply_float(op, as_float(a << 16), as_float(b << 16)));
}

template <class Combine>
INLINE Vector by_words(Vector a, Vector b, Combine combine) {
    UNROLL for (u32 i = 0; i < 4; i++) a[i] = combine(a[i], b[i]);
    return a;
}

template <class Combine>
INLINE Vector by_longs(Vector a, Vector b, Combine combine) {
    return of_longs(combine(long_at(a, 0), long_at(b, 0)), combine(long_at(a, 1), long_at(b, 1)));
}

INLINE Vector combine_as(DataType type, Operator op, Vector a, Vector b) {
    switch (type) {
    case DataType::F32: return by_words(a, b, [=](u32 x, u32 y) { return combine_f32(op, x, y); });
    case DataType::BF16:
        return by_words(a, b, [=](u32 x, u32 y) {
            return combine_bf16(op, x, y) | combine_bf16(op, x >> 16, y >> 16) << 16;
        });
    case DataType::F16:
        return by_words(a, b, [=](u32 x, u32 y) {
            return combine_f16(op, x, y) | combine_f16(op, x >> 16, y >> 16) << 16;
        });
    case DataType::F64: return by_longs(a, b, [=](u64 x, u64 y) { return combine_f64(op, x, y); });
    case DataType::I32:
    case DataType::U32:
        return by_words(
            a, b, [=](u32 x, u32 y) { return apply_integer<int>(op, type == DataType::I32, x, y); });
    case DataType::I64:
    case DataType::U64:
        return by_longs(a, b, [=](u64 x, u64 y) {
            return apply_integer<long long>(op, type == DataType::I64, x, y);
        });
    case DataType::I8:
    case DataType::U8:
        return by_words(a, b, [=](u32 x, u32 y) {
            return combine_integer_bytes(type == DataType::I8, op, x, y);
        });
    default:
        return by_words(a, b, [=](u32 x, u32 y) { return combine_float_bytes(type, op, x, y); });
    }
}

OUTLINED Vector combine(DataType type, Operator op, Vector a, Vector b) {
    // Naming the operator lets the compiler drop the others from each element's code.
    if (op == Operator::Sum) return combine_as(type, Operator::Sum, a, b);
    if (op == Operator::Prod) return combine_as(type, Operator::Prod, a, b);
    return combine_as(type, op, a, b);
}

INLINE u32 element_bits(DataType type) {
    if (type == DataType::I64 || type == DataType::U64 || type == DataType::F64) return 64;
    if (type == DataType::I32 || type == DataType::U32 || type == DataType::F32) return 32;
    return type == DataType::F16 || type == DataType::BF16 ? 16 : 8;
}

// Divides each integer packed in `packed`, rounding toward zero.
OUTLINED u64 divide(DataType type, u64 packed, u32 divisor) {
    bool is_signed = type == DataType::I8 || type == DataType::I32 || type == DataType::I64;
    u32 bits = element_bits(type);
    u64 mask = ~0ull >> (64 - bits), result = 0;
    ROLLED for (u32 shift = 0; shift < 64; shift += bits) {
        u64 value = packed >> shift & mask;
        bool negative = is_signed && value >> (bits - 1);
        u64 quotient = (negative ? -value & mask : value) / divisor;
        result |= ((negative ? -quotient : quotient) & mask) << shift;
    }
    return result;
}
