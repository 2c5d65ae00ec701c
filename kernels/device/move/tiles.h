// The loops for whole, aligned vectors without flags, with up to 16 loads in flight for each
// thread.
//
// Like all loops of a move, each takes the warp's first unit and returns its next one, counted from
// the end of the loop's units.
#pragma once

#include "units.h"

constexpr u32 TILE_LOADS = 16;

template <u32 ROWS>
INLINE void store_tile(const QueuedMove& move, const Unit& unit, const Vector (&v)[ROWS]) {
    u32 index = move.first_place + move.sources;
    const u32 end = index + move.targets;
    ROLLED do {
        const Place place = place_at(index);
        // Streaming the caller's buffers keeps staged data in L2 until it is read.
        if (place.kind == PlaceKind::Padded)
            unit.for_each_row<ROWS>(place, [&](u32 i, u8* at) INLINED { store_cached(at, v[i]); });
        else
            unit.for_each_row<ROWS>(place,
                                    [&](u32 i, u8* at) INLINED { store_streaming(at, v[i]); });
    } while (++index != end);
}

// For short chunks, and for the plans that do not use the move queue.
OUTLINED u32 copy_tiles(u32 index, u32 next) {
    const QueuedMove move = move_at(index);
    const Place from = place_at(move.first_place);
    ROLLED for (; next < move.grid.units; next += WORKERS) {
        const Unit unit = unit_of<TILE_LOADS>(move.grid, next);
        Vector v[TILE_LOADS] = {};
        if (from.kind == PlaceKind::Padded)
            unit.for_each_row<TILE_LOADS>(from,
                                          [&](u32 i, u8* at) INLINED { v[i] = load_shared(at); });
        else
            unit.for_each_row<TILE_LOADS>(
                from, [&](u32 i, u8* at) INLINED { v[i] = load_streaming(at); });
        store_tile(move, unit, v);
    }
    return next - move.grid.units;
}

// Copies or sums a unit whose rows follow each other, with all of its sources in flight at once. It
// has more than half of `SOURCES`. `rows` are the thread's, unless the unit `IS_WHOLE`.
template <class R, u32 SOURCES, bool IS_WHOLE>
INLINE void move_tile(const QueuedMove& move, u32 chunk, u32 at, int rows) {
    constexpr u32 ROWS = TILE_LOADS / SOURCES;
    const auto for_each_row = [&](const Place& place, auto action) INLINED {
        u8* const first = place.data + chunk * place.stride + at;
        UNROLL for (u32 i = 0; i < ROWS; i++) {
            if (IS_WHOLE || int(i) < rows) action(i, first + i * WARP_ROW);
        }
    };
    const u32 first_place = move.first_place, sources = SOURCES <= 2 ? SOURCES : move.sources;
    Vector v[SOURCES][ROWS] = {};
    float weights[SOURCES];
    UNROLL for (u32 s = 0; s < SOURCES; s++) {
        // An absent source reads the first again, which is quicker than a branch.
        const Place& place = place_at(first_place + (s < sources ? s : 0));
        weights[s] = place.weight;
        if (R::COPIES && place.kind != PlaceKind::Padded)
            for_each_row(place, [&](u32 i, u8* from) INLINED { v[s][i] = load_streaming(from); });
        else
            for_each_row(place, [&](u32 i, u8* from) INLINED { v[s][i] = load_shared(from); });
    }
    // This is never true. It keeps the assembler from starting on the sums before the last loads.
    if (SOURCES > 1 && load_in_cta(&cta().counts.posted_jobs) == NONE) return;
    const bool adds_two = SOURCES == 2 && !work().averages;
    if constexpr (SOURCES == 2) {
        UNROLL for (u32 i = 0; adds_two && i < ROWS; i++) v[0][i] = R::add_two(v[0][i], v[1][i]);
    }
    UNROLL for (u32 i = 0; !adds_two && i < ROWS; i++) {
        typename R::Partial sum = R::empty();
        UNROLL for (u32 s = 0; s < SOURCES; s++) {
            if (s <= SOURCES / 2 || s < sources) R::add(sum, v[s][i], weights[s], s == 0);
        }
        v[0][i] = R::narrow(sum, 1);
    }
    u32 index = first_place + sources;
    const u32 end = index + move.targets;
    ROLLED do {
        const Place& place = place_at(index);
        if (place.kind == PlaceKind::Padded)
            for_each_row(place, [&](u32 i, u8* to) INLINED { store_cached(to, v[0][i]); });
        else
            for_each_row(place, [&](u32 i, u8* to) INLINED { store_streaming(to, v[0][i]); });
    } while (++index != end);
}

template <class R, u32 SOURCES>
INLINE u32 move_tiles(const QueuedMove& move, u32 next) {
    constexpr u32 ROWS = TILE_LOADS / SOURCES;
    const Grid grid = move.grid;
    ROLLED do {
        u32 chunk = 0, column = next;
        ROLLED while (column >= grid.units_per_chunk) chunk++, column -= grid.units_per_chunk;
        const u32 start = column * ROWS * WARP_ROW, at = start + lane_index() * VECTOR;
        if (R::COPIES && start + ROWS * WARP_ROW <= grid.length)
            move_tile<R, SOURCES, true>(move, chunk, at, ROWS);
        else
            move_tile<R, SOURCES, false>(
                move, chunk, at, int(grid.length - at + WARP_ROW - 1) >> __builtin_ctz(WARP_ROW));
    } while ((next += WORKERS) < grid.units);
    return next - grid.units;
}

// For any reducer, any number of sources, short chunks, scaled inputs and a divisor.
template <class R>
OUTLINED u32 reduce_tiles(u32 index, u32 next) {
    constexpr u32 ROWS = R::ROWS;
    const QueuedMove& move = move_at(index);
    ROLLED for (; next < move.grid.units; next += WORKERS) {
        const Unit unit = unit_of<ROWS>(move.grid, next);
        typename R::Partial sum[ROWS];
        Vector v[ROWS], ahead[ROWS] = {};
        const auto load = [&](u32 source) INLINED {
            unit.for_each_row<ROWS>(place_at(move.first_place + source),
                                    [&](u32 i, u8* at) INLINED { ahead[i] = load_shared(at); });
        };
        load(0);
        UNROLL for (u32 i = 0; i < ROWS; i++) sum[i] = R::empty();
        ROLLED for (u32 s = 0; s < move.sources; s++) {
            UNROLL for (u32 i = 0; i < ROWS; i++) v[i] = ahead[i];
            if (s + 1 < move.sources) load(s + 1);
            const Place& place = place_at(move.first_place + s);
            if (place.kind == PlaceKind::Scaled) {
                UNROLL for (u32 i = 0; i < ROWS; i++) v[i] = R::scale(v[i]);
            }
            UNROLL for (u32 i = 0; i < ROWS; i++) R::add(sum[i], v[i], place.weight, s == 0);
        }
        UNROLL for (u32 i = 0; i < ROWS; i++) v[i] = R::narrow(sum[i], move.divisor);
        store_tile(move, unit, v);
    }
    return next - move.grid.units;
}
