// How a move is divided among warps. Send, receive, receive-reduce-send and their many-peer forms
// are all a move.
//
// A warp runs about one dependent instruction in 4 ns, so whatever can be worked out once for a
// move is, and a warp needs few instructions to find its addresses.
#pragma once

#include "../reduce/reducers.h"

INLINE const QueuedMove& move_at(u32 index) { return cta().moves[index % QUEUED_MOVES]; }
INLINE Place& place_at(u32 index) { return cta().places[index % QUEUED_PLACES]; }

// Moves are cut into units, which go to the workers in turn, on from one move to the next. The last
// two warps see to flags.
constexpr u32 WORKERS = WARPS - 2, POSTER = WARPS - 2, SCHEDULER = WARPS - 1;

// Here a *row* is a vector for each thread of a warp.
//
// A thread's vectors in a unit, which lie at equal distances.
struct Unit {
    u32 chunk, at;
    u32 chunk_step, at_step;
    // It may be negative, or more than the unit has.
    int rows;

    // Calls `action(row, address)` for each.
    template <u32 ROWS, class Action>
    METHOD void for_each_row(const Place& place, Action action) const {
        u8* const first = place.data + chunk * place.stride + at;
        const u64 step = chunk_step * place.stride + at_step;
        UNROLL for (u32 i = 0; i < ROWS; i++) {
            if (int(i) < rows) action(i, first + i * step);
        }
    }
};

INLINE bool is_across(u32 chunks, u32 length, u32 height) {
    return chunks > 1 && length > 0 && length < WARP_ROW << height;
}

// Cuts `length` bytes, whole vectors, of each chunk into units of `1 << height` rows. A unit's rows
// follow each other in a chunk, unless the chunks are short. They then lie in different chunks, and
// the shortest chunks share a row as well.
INLINE Grid make_grid(u32 chunks, u32 length, u32 height) {
    const u32 rows = (length + WARP_ROW - 1) / WARP_ROW;
    if (!is_across(chunks, length, height)) {
        const u32 per_chunk = (rows + (1 << height) - 1) >> height;
        return {per_chunk * chunks, length, per_chunk, u16(chunks), false, 0};
    }
    const u32 packing = rows > 1 ? 0 : __builtin_clz(length - 1) - __builtin_clz(WARP_ROW - 1);
    return {rows * (((chunks - 1) >> (packing + height)) + 1),
            length,
            rows,
            u16(chunks),
            true,
            u8(packing)};
}

template <u32 ROWS>
INLINE Unit unit_of(const Grid& grid, u32 index) {
    const u32 own = lane_index() * VECTOR;
    const u32 group = index < grid.units_per_chunk ? 0 : index / grid.units_per_chunk;
    const u32 column = index - group * grid.units_per_chunk;
    if (!grid.is_across) {
        const u32 at = column * ROWS * WARP_ROW + own;
        return {group, at, 0, WARP_ROW,
                int(grid.length - at + WARP_ROW - 1) >> __builtin_ctz(WARP_ROW)};
    }
    const u32 chunk = (group * ROWS << grid.packing) + (own << grid.packing) / WARP_ROW;
    const u32 at = column * WARP_ROW + (own & ((WARP_ROW >> grid.packing) - 1));
    return {chunk, at, 1u << grid.packing, 0,
            at < grid.length ? (int(grid.chunks - 1 - chunk) >> grid.packing) + 1 : 0};
}
