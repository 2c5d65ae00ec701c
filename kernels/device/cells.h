// What the direct paths share: a thread holds one vector from each of up to eight *cells* in
// registers, so that all of its loads are in flight at once.
#pragma once

#include "signatures.h"

// What a block moves with one instruction.
constexpr u32 ROW = THREADS * VECTOR;

// Reduces the first `cells` into the first `rows`, a power of two, in an order that depends on
// nothing else. Only constant indices keep `v` in registers.
template <class Combine>
INLINE void fold_cells_with(Vector (&v)[CELLS], u32 cells, u32 rows, Combine combine) {
    UNROLL for (u32 apart = CELLS / 2; apart > 0; apart /= 2) {
        UNROLL for (u32 i = 0; i < apart; i++) {
            if (apart >= rows && i + apart < cells) v[i] = combine(v[i], v[i + apart]);
        }
    }
}

INLINE void fold_cells(Vector (&v)[CELLS], u32 cells, u32 rows) {
    const Type type = work().type;
    const Operator op = work().op;
    // The commonest reduction is shorter than a call.
    if (type == Type::F32 && op == Operator::Sum) {
        fold_cells_with(v, cells, rows, [](Vector a, Vector b) {
            return combine_as(Type::F32, Operator::Sum, a, b);
        });
    } else {
        fold_cells_with(v, cells, rows,
                        [=](Vector a, Vector b) { return combine(type, op, a, b); });
    }
}

// Fills all cells with copies of the first `rows`, a power of two.
INLINE void repeat_rows(Vector (&v)[CELLS], u32 rows) {
    UNROLL for (u32 apart = 1; apart < CELLS; apart *= 2) {
        UNROLL for (u32 i = 0; i < apart; i++) {
            if (apart >= rows) v[i + apart] = v[i];
        }
    }
}
