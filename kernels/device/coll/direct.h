// The direct paths for bulk data, as a pipeline of rounds with one barrier each.
//
// In a round a CTA writes one half of its staging buffer, and reads the other half of its peers'. A
// one-shot call *publishes* a slice, and in the next round reduces or *collects* it. A two-shot
// call cuts each slice into a share for every rank, reduces its own share into the staging buffer,
// and collects the others' a round later. Staging buffers are small and the caller's buffers are
// streamed, so staged data never leaves L2.
//
// A half holds one tile, whose rows are dealt to a slot for each rank.
#pragma once

#include "addr_table.h"

constexpr u32 HALF = TILE_ROWS * ROW;

// An access to the slice of an earlier round has a position that much lower. In the first
// rounds it wraps around, and so lies past the end.
INLINE void fill_addr_table(u32 index) {
    const DevWork& w = work();
    const u32 rank = comm().rank, slot_bytes = 1u << w.slot_shift;
    const u32 slot = index * ROW >> w.slot_shift, within = index * ROW % slot_bytes;
    const bool two_shot = w.path == Path::TwoShot, each = w.sends == SendPattern::Each,
               is_rank = slot < comm().ranks;
    const u64 lag = u64(w.ctas) * round_bytes();
    const u64 position = within + (two_shot ? slot * slot_bytes : 0);
    const u64 own_position = within + (two_shot ? rank * slot_bytes : 0) - lag;
    const u64 block_start = two_shot ? 0 : slot * w.bytes;
    const u32 own_slot = (two_shot || w.slot_each ? rank * slot_bytes : 0) + within;
    const auto staging_buf = [](u32 owner) {
        return part_of(comm().areas.staging_buf, owner % comm().ranks);
    };
    const auto set = [=](Access access, bool used, const u8* base, u64 at) {
        addr_entry(access, index) = {(u8*)base, used ? at : NOWHERE};
    };

    // The share that this rank reduces is not published, but loaded a round later and held.
    const bool gives = each ? is_rank : w.sends == SendPattern::Same && slot == 0,
               held = each && reduces_here() && slot == rank;
    set(Access::Input, gives, w.input + block_start, held ? own_position : position);
    set(Access::Publish, gives && !held, staging_buf(rank) + index * ROW, position);
    set(Access::Operand, reduces_here() && is_rank && !held, staging_buf(slot) + own_slot, own_position);
    set(Access::Result, reduces_here() && slot == 0 && w.receives != RecvPattern::Nothing, w.output, own_position);
    set(Access::Share, two_shot && slot == 0, staging_buf(rank) + own_slot, own_position);

    const u32 source = w.receives == RecvPattern::Root ? w.root : slot;
    const bool has_it = source == rank && (two_shot || w.output + block_start ==
                                                           w.input + (each ? rank * w.bytes : 0));
    const bool collects =
        !has_it && (w.receives == RecvPattern::Root ? slot == 0 : w.receives == RecvPattern::Each && is_rank);
    const u64 collected = position - (two_shot ? 2 : 1) * lag;
    set(Access::Collect, collects, staging_buf(source) + (two_shot ? index * ROW : own_slot), collected);
    set(Access::Output, collects, w.output + block_start, collected);
}

// Access to the caller's buffers, where every vector is whole and aligned and needs no finishing.
struct Plain {
    INLINE Vector load(const u8* buffer, u64 at, u64) { return load_streaming(buffer + at); }
    INLINE void store(u8* buffer, u64 at, u64, Vector v) { store_streaming(buffer + at, v); }
};

OUTLINED void store_finished(u8* buffer, u64 at, u32 bytes, Vector v) {
    store_ragged(buffer + at, bytes, finished(v, at, bytes));
}

struct General {
    INLINE Vector load(const u8* buffer, u64 at, u64 end) {
        return load_ragged(buffer + at, bytes_before(end, at));
    }
    INLINE void store(u8* buffer, u64 at, u64 end, Vector v) {
        store_finished(buffer, at, bytes_before(end, at), v);
    }
};

// `offset` is the thread's place in the slice that the round publishes, and `barrier` the last one.
template <class UserBuffers>
INLINE bool run_round(u32 round, u64 offset, u64 barrier) {
    const u64 end = work().bytes;
    const u32 read_at = barrier % 2 * HALF + thread_index() * VECTOR, write_at = read_at ^ HALF;
    const bool reduces = reduces_here(), collects = work().receives >= RecvPattern::Each;
    const auto each_row = [=](Access access, u32 count, auto action) {
        for_each_row(access, count, offset, end, action);
    };

    // The input does not depend on the peers, so it loads while they are awaited.
    Vector v[TILE_ROWS] = {}, taken[TILE_ROWS] = {};
    each_row(Access::Input, TILE_ROWS, [&](u32 i, u8* base, u64 at) { v[i] = UserBuffers::load(base, at, end); });
    if (round > 0 && !await_peers(barrier, round > 1 || signatures_agree())) return false;
    if (collects)
        each_row(Access::Collect, TILE_ROWS,
              [&](u32 i, u8* base, u64) { taken[i] = load_cached(base + read_at); });
    if (work().scaling != Scaling::None)
        each_row(Access::Input, TILE_ROWS, [&](u32 i, u8*, u64) { v[i] = scaled(v[i]); });
    each_row(Access::Publish, TILE_ROWS, [&](u32 i, u8* base, u64) { store_cached(base + write_at, v[i]); });
    if (reduces)
        each_row(Access::Operand, TILE_ROWS,
              [&](u32 i, u8* base, u64) { v[i] = load_cached(base + read_at); });
    if (collects)
        each_row(Access::Output, TILE_ROWS,
              [&](u32 i, u8* base, u64 at) { UserBuffers::store(base, at, end, taken[i]); });
    if (reduces && round > 0) {
        const u32 rows = (1u << work().slot_shift) / ROW;
        reduce_tile(v, rows * comm().ranks, rows);
        each_row(Access::Share, TILE_ROWS / 2,
              [&](u32 i, u8* base, u64) { store_cached(base + write_at, v[i]); });
        each_row(Access::Result, TILE_ROWS / 2,
              [&](u32 i, u8* base, u64 at) { UserBuffers::store(base, at, end, v[i]); });
    }
    return true;
}

OUTLINED bool run_general_round(u32 round, u64 offset, u64 barrier) {
    return run_round<General>(round, offset, barrier);
}

// Runs all rounds, or the one that the work names.
OUTLINED bool run_direct() {
    const DevWork& w = work();
    if (thread_index() < TILE_ROWS) fill_addr_table(thread_index());
    const bool two_shot = w.path == Path::TwoShot, whole = w.bytes % VECTOR == 0;
    const bool strided = !two_shot && (w.sends == SendPattern::Each || w.receives == RecvPattern::Each);
    const bool plain =
        is_aligned(w.input) && is_aligned(w.output) && (whole || !strided) && !w.divisor && !w.bias;
    const u64 lag = u64(w.ctas) * round_bytes();
    const u64 last_plain = !plain  ? 0
                           : whole ? NOWHERE
                                   : w.bytes - smaller<u64>(w.bytes, round_bytes());
    const u64 drained = w.bytes + (two_shot ? lag : 0);
    const u32 first = w.round == NONE ? 0 : w.round;
    u64 barriers = cta().counters.barriers;
    u64 start = u64(cta_index()) * round_bytes() + first * lag;
    if (start >= drained + lag) return true;
    cta_sync();

    ROLLED for (u32 round = first;; round++, start += lag) {
        const u64 offset = start + thread_index() * VECTOR;
        if (!(start < last_plain ? run_round<Plain>(round, offset, barriers)
                                 : run_general_round(round, offset, barriers)))
            return false;
        if (start >= drained) break;
        arrive(++barriers);
        if (w.round != NONE) break;
    }
    if (thread_index() == 0) cta().counters.barriers = barriers;
    return true;
}
