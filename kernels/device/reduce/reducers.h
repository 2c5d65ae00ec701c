// Reducers, over which the inner loops of all paths are templates.
//
// A reducer widens vectors to its `Partial`, combines those, and narrows the result. The sums of
// training have their own, which are inlined and accumulate in f32. One more serves all the rest.
#pragma once

#include "../proto/unaligned.h"
#include "arithmetic.h"

struct F32 {
    static constexpr u32 PER_WORD = 1;
    INLINE float element(u32 word, u32) { return as_float(word); }
    INLINE u32 word(const float* wide) { return narrow_f32(wide[0]); }
};

struct BF16 {
    static constexpr u32 PER_WORD = 2;
    INLINE float element(u32 word, u32 i) { return as_float(i ? word & 0xffff0000 : word << 16); }
    INLINE u32 word(const float* wide) { return narrow_bf16_pair(wide[0], wide[1]); }
};

struct F16 {
    static constexpr u32 PER_WORD = 2;
    INLINE float element(u32 word, u32 i) {
        return __builtin_bit_cast(_Float16, u16(word >> 16 * i));
    }
    INLINE u32 word(const float* wide) { return narrow_f16_pair(wide[0], wide[1]); }
};

template <class Format>
struct FloatSum {
    static constexpr u32 PER_WORD = Format::PER_WORD, ELEMENTS = 4 * PER_WORD;

    struct Partial {
        float elements[ELEMENTS];
    };

    INLINE Partial widen(Vector v) {
        Partial wide;
        UNROLL for (u32 i = 0; i < ELEMENTS; i++)
            wide.elements[i] = Format::element(v[i / PER_WORD], i % PER_WORD);
        return wide;
    }

    INLINE Partial combine(Partial a, const Partial& b) {
        UNROLL for (u32 i = 0; i < ELEMENTS; i++) a.elements[i] += b.elements[i];
        return a;
    }

    INLINE Vector narrow(const Partial& wide) {
        Vector v;
        UNROLL for (u32 i = 0; i < 4; i++) v[i] = Format::word(wide.elements + i * PER_WORD);
        return v;
    }

    INLINE Vector scale(Vector v) {
        Partial wide = widen(v);
        const float factor = Format::element(cta().factor, 0);
        UNROLL for (u32 i = 0; i < ELEMENTS; i++) wide.elements[i] *= factor;
        return narrow(wide);
    }
};

struct AnyReducer {
    using Partial = Vector;

    INLINE Partial widen(Vector v) { return v; }
    INLINE Partial combine(Partial a, Partial b) {
        return ::combine(work().data_type, work().op, a, b);
    }
    INLINE Vector narrow(Partial v) { return v; }
    INLINE Vector scale(Vector v) {
        const u64 factor = cta().factor;
        return ::combine(work().data_type, Operator::Prod, v, of_longs(factor, factor));
    }
};

// Calls `action` with a value of the work's reducer.
template <class Action>
INLINE auto with_reducer(Action action) {
    if (work().op == Operator::Sum) {
        const DataType type = work().data_type;
        if (type == DataType::BF16) return action(FloatSum<BF16>{});
        if (type == DataType::F32) return action(FloatSum<F32>{});
        if (type == DataType::F16) return action(FloatSum<F16>{});
    }
    return action(AnyReducer{});
}

OUTLINED Vector scale_any(Vector v) {
    return with_reducer([=]<class R>(R) INLINED { return R::scale(v); });
}

// What an input becomes before it is reduced.
INLINE Vector scaled(Vector v) { return work().scaling == Scaling::None ? v : scale_any(v); }

OUTLINED Vector divided_and_biased(Vector v, u64 offset, u32 bytes) {
    const DevWork& w = work();
    if (w.divisor)
        v = of_longs(divide(w.data_type, long_at(v, 0), w.divisor),
                     divide(w.data_type, long_at(v, 1), w.divisor));
    return w.bias ? AnyReducer::combine(v, load_ragged(w.bias + offset, bytes)) : v;
}

// What a reduced value becomes at `offset` of this rank's output.
INLINE Vector finished(Vector v, u64 offset, u32 bytes) {
    return work().divisor || work().bias ? divided_and_biased(v, offset, bytes) : v;
}
