// Chooses the loops for a move, and runs a warp's part of it.
#pragma once

#include "ragged.h"
#include "tiles.h"

INLINE bool only_copies(const QueuedMove& move) { return move.sources == 1 && !move.scales; }

// Such a loop is part of the worker's own code in `queue.h`.
INLINE bool is_fast(Loop loop) { return loop >= Loop::Copy && loop <= Loop::SumOf8; }

INLINE u32 reduced_height() {
    return with_reducer([]<class R>(R) INLINED { return u32(__builtin_ctz(R::ROWS)); });
}

// Sets the move's loop, for chunks that are not short.
INLINE void choose_loop(QueuedMove& move) {
    const bool copies = only_copies(move);
    const bool is_plain_sum =
        has_fast_sum() && !move.scales && move.divisor == 1 && move.sources <= FLAGGED_SOURCES;
    const u32 halvings = 32 - __builtin_clz((move.sources - 1) | 1);
    if (move.finishes || (move.is_flagged && !copies && !is_plain_sum))
        move.loop = Loop::None, move.height = 0;
    else if (move.is_flagged)
        move.loop = has_lines(move) ? Loop::Lines : Loop::Packets,
        move.height = __builtin_ctz(flagged_rows(copies, has_lines(move)));
    else if (copies)
        move.loop = Loop::Copy, move.height = __builtin_ctz(TILE_LOADS);
    else if (is_plain_sum)
        move.loop = Loop(u32(Loop::Copy) + halvings),
        move.height = __builtin_ctz(TILE_LOADS) - halvings;
    else
        move.loop = Loop::Reduce, move.height = reduced_height();
}

OUTLINED u32 ragged_units(u32 index) { return ragged_grid(move_at(index)).units; }

// Queues a move whose loop is chosen, for chunks of `bytes`. The first `whole` of them are whole,
// aligned vectors in every operand.
INLINE void put_move(u32 index, QueuedMove move, u32 bytes, u32 whole) {
    // Lines cannot be divided between two loops.
    if (move.loop == Loop::None || (move.is_flagged && whole != bytes)) whole = 0;
    if (is_fast(move.loop) && (is_across(move.grid.chunks, whole, move.height) ||
                               work().plan.protocol != Protocol::Simple)) {
        if (move.loop != Loop::Copy) move.height = reduced_height();
        move.loop = move.loop == Loop::Copy ? Loop::AnyCopy : Loop::Reduce;
    }
    move.bytes = bytes, move.is_ragged = whole != bytes;
    move.grid = make_grid(move.grid.chunks,
                          move.loop == Loop::Lines ? bytes_in_lines(whole) : whole, move.height);
    move.units = move.grid.units;
    QueuedMove& queued = cta().moves[index % QUEUED_MOVES] = move;
    if (move.is_ragged) queued.units += ragged_units(index);
}

INLINE u32 run_loop(u32 index, u32 next) {
    const QueuedMove& move = move_at(index);
    const Loop loop = move.loop;
    if (loop == Loop::AnyCopy) return copy_tiles(index, next);
    if (loop == Loop::Reduce)
        return with_reducer([=]<class R>(R) INLINED { return reduce_tiles<R>(index, next); });
    if (move.sources == 1)
        return loop == Loop::Packets ? move_flagged<Copier, false>(index, next)
                                     : move_flagged<Copier, true>(index, next);
    return with_fast_sum([=]<class R>(R) INLINED {
        return loop == Loop::Packets ? move_flagged<R, false>(index, next)
                                     : move_flagged<R, true>(index, next);
    });
}

OUTLINED u32 run_ragged(u32 index, u32 next) {
    if (only_copies(move_at(index))) return move_ragged<Copier>(index, next);
    return with_reducer([=]<class R>(R) INLINED { return move_ragged<R>(index, next); });
}

// Takes the warp's next unit, and returns the one after its part of the move, counted from the end
// of the move. NONE after an abort. A fast loop must have run already.
INLINE u32 run_move(u32 index, u32 next) {
    const u32 units = move_at(index).units;
    if (next >= units) return next - units;
    const u32 in_grid = move_at(index).grid.units;
    next = next < in_grid ? run_loop(index, next) : next - in_grid;
    return move_at(index).is_ragged ? run_ragged(index, next) : next;
}
