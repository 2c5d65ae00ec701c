// Reducers, over which the inner loops of all paths are templates.
//
// A reducer adds vectors to its `Partial`, and narrows that to the result. Sums and averages of the
// floats of training have their own, which accumulate in f32. One more serves all the rest.
#pragma once

#include "../proto/unaligned.h"
#include "arithmetic.h"

// A format converts between a word and its elements.
struct F32 {
    static constexpr u32 PER_WORD = 1;
    INLINE void widen(u32 word, float* wide) { wide[0] = as_float(word); }
    INLINE u32 narrow(const float* wide) { return narrow_f32(wide[0]); }
};

struct BF16 {
    static constexpr u32 PER_WORD = 2;
    INLINE void widen(u32 word, float* wide) {
        wide[0] = as_float(word << 16), wide[1] = as_float(word & 0xffff0000);
    }
    INLINE u32 narrow(const float* wide) { return narrow_bf16_pair(wide[0], wide[1]); }
};

struct F16 {
    static constexpr u32 PER_WORD = 2;
    INLINE void widen(u32 word, float* wide) {
        UNROLL for (u32 i = 0; i < 2; i++)
            wide[i] = __builtin_bit_cast(_Float16, u16(word >> 16 * i));
    }
    INLINE u32 narrow(const float* wide) { return narrow_f16_pair(wide[0], wide[1]); }
};

using FourFloats = float __attribute__((vector_size(16)));

OUTLINED FourFloats widen_bytes(u32 word) {
    const Byte format = byte_format(work().data_type);
    FourFloats wide;
    UNROLL for (u32 i = 0; i < 4; i++) wide[i] = format.widen(u8(word >> 8 * i));
    return wide;
}

OUTLINED u32 narrow_bytes(FourFloats wide) {
    const Byte format = byte_format(work().data_type);
    u32 word = 0;
    UNROLL for (u32 i = 0; i < 4; i++) word |= format.narrow(wide[i]) << 8 * i;
    return word;
}

// All four kinds of 8-bit float. Some GPUs convert two of them in one instruction.
struct F8 {
    static constexpr u32 PER_WORD = 4;

    INLINE void widen(u32 word, float* wide) {
#ifdef RCX_CONVERTS_FP8
        if (const DataType type = work().data_type; type <= DataType::F8E5M2) {
            F16::widen(widen_fp8_pair(type == DataType::F8E4M3, word), wide);
            return F16::widen(widen_fp8_pair(type == DataType::F8E4M3, word >> 16), wide + 2);
        }
#endif
        const FourFloats four = widen_bytes(word);
        UNROLL for (u32 i = 0; i < 4; i++) wide[i] = four[i];
    }

    INLINE u32 narrow(const float* wide) {
#ifdef RCX_CONVERTS_FP8
        if (const DataType type = work().data_type; type <= DataType::F8E5M2) {
            return narrow_fp8_pair(type == DataType::F8E4M3, wide[0], wide[1]) |
                   narrow_fp8_pair(type == DataType::F8E4M3, wide[2], wide[3]) << 16;
        }
#endif
        return narrow_bytes(FourFloats{wide[0], wide[1], wide[2], wide[3]});
    }
};

INLINE Vector times_factor(Vector v) {
    return combine(work().data_type, Operator::Prod, v, of_longs(cta().factor, cta().factor));
}

OUTLINED FourFloats divide_floats(FourFloats wide, float divisor) { return wide / divisor; }

template <class Format>
struct FloatSum {
    static constexpr u32 PER_WORD = Format::PER_WORD, ELEMENTS = 4 * PER_WORD;
    // The partials that fit into a thread's registers beside its loads.
    static constexpr u32 ROWS = PER_WORD < 4 ? 4 : 2;
    static constexpr bool COPIES = false;

    struct Partial {
        float elements[ELEMENTS];
    };

    // Adding to -0 changes no number, not even 0.
    INLINE Partial empty() {
        Partial sum;
        UNROLL for (u32 i = 0; i < ELEMENTS; i++) sum.elements[i] = -0.0f;
        return sum;
    }

    INLINE void add(Partial& sum, Vector v, float weight, bool) {
        float wide[ELEMENTS];
        UNROLL for (u32 i = 0; i < 4; i++) Format::widen(v[i], wide + i * PER_WORD);
        // A product of f32 can underflow. It is rounded, so that partners who add each other's
        // values in opposite orders get the same bits. For the other types it is exact.
        UNROLL for (u32 i = 0; i < ELEMENTS; i++) {
            float& total = sum.elements[i];
            total =
                PER_WORD == 1 ? total + wide[i] * weight : __builtin_fmaf(wide[i], weight, total);
        }
    }

    INLINE Vector narrow(Partial sum, float divisor) {
        float* wide = sum.elements;
        UNROLL for (u32 first = 0; divisor != 1 && first < ELEMENTS; first += 4) {
            float* four = wide + first;
            const FourFloats mean =
                divide_floats(FourFloats{four[0], four[1], four[2], four[3]}, divisor);
            UNROLL for (u32 i = 0; i < 4; i++) four[i] = mean[i];
        }
        Vector v;
        UNROLL for (u32 i = 0; i < 4; i++) v[i] = Format::narrow(wide + i * PER_WORD);
        return v;
    }

    // The sum of two vectors with no weights, in a quarter of the instructions where the GPU has
    // them.
    INLINE Vector add_two(Vector a, Vector b) {
#ifdef RCX_ADDS_PAIRS
        if (__is_same(Format, BF16)) return by_words(a, b, add_bf16_pairs);
        if (__is_same(Format, F16)) return by_words(a, b, add_f16_pairs);
#endif
        Partial sum = empty();
        add(sum, a, 1, true), add(sum, b, 1, false);
        return narrow(sum, 1);
    }

    INLINE Vector scale(Vector v) {
        if (PER_WORD == 4) return times_factor(v);
        float factor[PER_WORD];
        Format::widen(cta().factor, factor);
        Partial product = empty();
        add(product, v, factor[0], true);
        return narrow(product, 1);
    }
};

// Of the types without a reducer of their own, only f64 has weights and a divisor.
OUTLINED Vector weigh_doubles(Vector v, double weight, double divisor) {
    const auto weigh = [=](u64 bits) {
        return bits_of(__builtin_bit_cast(double, bits) * weight / divisor);
    };
    return of_longs(weigh(long_at(v, 0)), weigh(long_at(v, 1)));
}

struct AnyReducer {
    static constexpr u32 ROWS = 4;
    static constexpr bool COPIES = false;
    using Partial = Vector;

    INLINE Partial empty() { return Vector{}; }
    INLINE void add(Partial& sum, Vector v, float weight, bool is_first) {
        if (weight != 1) v = weigh_doubles(v, weight, 1);
        sum = is_first ? v : combine(work().data_type, work().op, sum, v);
    }
    INLINE Vector narrow(Partial sum, float divisor) {
        return divisor == 1 ? sum : weigh_doubles(sum, 1, divisor);
    }
    INLINE Vector scale(Vector v) { return times_factor(v); }
};

// For one source that is not scaled. It keeps every bit, which widening and narrowing would not do
// for NaN.
struct Copier {
    static constexpr bool COPIES = true;
    using Partial = Vector;

    INLINE Partial empty() { return Vector{}; }
    INLINE void add(Partial& sum, Vector v, float, bool) { sum = v; }
    INLINE Vector narrow(Partial sum, float) { return sum; }
};

// These sums get loops for each number of sources too.
INLINE bool has_fast_sum() {
    const DataType type = work().data_type;
    return work().op == Operator::Sum &&
           (type == DataType::BF16 || type == DataType::F32 || type == DataType::F16);
}

// These two call `action` with a value of the work's reducer.
template <class Action>
INLINE auto with_fast_sum(Action action) {
    if (work().data_type == DataType::BF16) return action(FloatSum<BF16>{});
    return work().data_type == DataType::F32 ? action(FloatSum<F32>{}) : action(FloatSum<F16>{});
}

template <class Action>
INLINE auto with_reducer(Action action) {
    if (has_fast_sum()) return with_fast_sum(action);
    const bool sums_bytes = work().op == Operator::Sum && work().data_type >= DataType::F8E4M3;
    return sums_bytes ? action(FloatSum<F8>{}) : action(AnyReducer{});
}

INLINE bool has_finishing() { return work().divisor || work().bias; }

// Stores a reduced value in this rank's output, with the call's integer divisor and bias.
OUTLINED void store_finished(u8* to, u32 bytes, Vector v) {
    const DevWork& w = work();
    if (w.divisor)
        v = of_longs(divide(w.data_type, long_at(v, 0), w.divisor),
                     divide(w.data_type, long_at(v, 1), w.divisor));
    if (w.bias) v = combine(w.data_type, w.op, v, load_ragged(w.bias + (to - w.output), bytes));
    store_ragged(to, bytes, v);
}
