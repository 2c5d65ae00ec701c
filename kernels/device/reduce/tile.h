// A thread of a direct path holds a *tile* in registers: a vector from each of eight rows, so that
// all of its loads are in flight at once.
#pragma once

#include "reducers.h"

// Reduces the first `count` rows into the first `rows`, a power of two up to half the tile, in an
// order that depends on nothing else. Only constant indices keep `v` in registers.
INLINE void reduce_tile(Vector (&v)[TILE_ROWS], u32 count, u32 rows) {
    constexpr u32 HALF = TILE_ROWS / 2;
    if (count == rows) return;
    with_reducer([&]<class R>(R) INLINED {
        typename R::Partial partial[HALF];
        UNROLL for (u32 i = 0; i < HALF; i++) {
            partial[i] = R::widen(v[i]);
            if (i + HALF < count) partial[i] = R::combine(partial[i], R::widen(v[i + HALF]));
        }
        UNROLL for (u32 apart = HALF / 2; apart > 0; apart /= 2) {
            UNROLL for (u32 i = 0; i < apart; i++) {
                if (apart >= rows && i + apart < count)
                    partial[i] = R::combine(partial[i], partial[i + apart]);
            }
        }
        UNROLL for (u32 i = 0; i < HALF; i++) v[i] = R::narrow(partial[i]);
    });
}

// Fills the tile with copies of its first `rows`, a power of two.
INLINE void repeat_rows(Vector (&v)[TILE_ROWS], u32 rows) {
    UNROLL for (u32 apart = 1; apart < TILE_ROWS; apart *= 2) {
        UNROLL for (u32 i = 0; i < apart; i++) {
            if (apart >= rows) v[i + apart] = v[i];
        }
    }
}
