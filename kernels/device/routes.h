// Where the cells of a bulk path lie. Few warps run there, so every instruction's latency shows,
// and the addresses are worked out once for a call.
#pragma once

#include "cells.h"

constexpr u64 NOWHERE = 1ull << 62;

INLINE Route& route(Leg leg, u32 cell) { return block().routes[u32(leg)][cell]; }

// The bytes of a block of data that one block covers in a round.
INLINE u32 round_bytes() {
    return (work().path == Path::TwoShot ? team().ranks : 1) << work().slice_shift;
}
INLINE bool folds() { return work().takes == Takes::Fold || work().path == Path::TwoShot; }

// Calls `action(cell, base, position)` for each of the first `cells` that lies before `end`.
template <class Action>
INLINE void along_route(Leg leg, u32 cells, u64 offset, u64 end, Action action) {
    UNROLL for (u32 i = 0; i < cells; i++) {
        const Route cell = route(leg, i);
        if (cell.position + offset < end) action(i, cell.base, cell.position + offset);
    }
}
