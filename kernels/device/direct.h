// The direct paths for bulk data, as a pipeline of rounds with one meeting each.
//
// In a round a block writes one half of its outbox, and reads the other half of its peers'. A
// one-shot call *publishes* a slice, and in the next round *folds* or *collects* it. A two-shot
// call cuts each slice into a share for every rank, folds its own share into the outbox, and
// collects the others' a round later. Outboxes are small and the caller's buffers are streamed, so
// staged data never leaves L2.
//
// A half has a slot for each rank, and a cell is one row of a slot.
#pragma once

#include "routes.h"

constexpr u32 HALF = CELLS * ROW;

// A leg that works on the slice of an earlier round has a position that much lower. In the first
// rounds it wraps around, and so lies past the end.
INLINE void plan_routes(u32 cell) {
    const Work& w = work();
    const u32 rank = team().rank, slot_bytes = 1u << w.slice_shift;
    const u32 slot = cell * ROW >> w.slice_shift, within = cell * ROW % slot_bytes;
    const bool two_shot = w.path == Path::TwoShot, each = w.sends == Sends::Each,
               is_rank = slot < team().ranks;
    const u64 lag = u64(w.blocks) * round_bytes();
    const u64 position = within + (two_shot ? slot * slot_bytes : 0);
    const u64 own_position = within + (two_shot ? rank * slot_bytes : 0) - lag;
    const u64 block_start = two_shot ? 0 : slot * w.bytes;
    const u32 own_slot = (two_shot || w.slot_each ? rank * slot_bytes : 0) + within;
    const auto outbox = [](u32 owner) {
        return part_of(team().areas.outbox, owner % team().ranks);
    };
    const auto set = [=](Leg leg, bool used, const u8* base, u64 at) {
        route(leg, cell) = {(u8*)base, used ? at : NOWHERE};
    };

    // The share that this rank folds is not published, but loaded a round later and held.
    const bool gives = each ? is_rank : w.sends == Sends::Same && slot == 0,
               held = each && folds() && slot == rank;
    set(Leg::Input, gives, w.input + block_start, held ? own_position : position);
    set(Leg::Publish, gives && !held, outbox(rank) + cell * ROW, position);
    set(Leg::Operand, folds() && is_rank && !held, outbox(slot) + own_slot, own_position);
    set(Leg::Result, folds() && slot == 0 && w.takes != Takes::Nothing, w.output, own_position);
    set(Leg::Share, two_shot && slot == 0, outbox(rank) + own_slot, own_position);

    const u32 source = w.takes == Takes::Root ? w.root : slot;
    const bool has_it = source == rank && (two_shot || w.output + block_start ==
                                                           w.input + (each ? rank * w.bytes : 0));
    const bool collects =
        !has_it && (w.takes == Takes::Root ? slot == 0 : w.takes == Takes::Each && is_rank);
    const u64 collected = position - (two_shot ? 2 : 1) * lag;
    set(Leg::Collect, collects, outbox(source) + (two_shot ? cell * ROW : own_slot), collected);
    set(Leg::Output, collects, w.output + block_start, collected);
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

// `offset` is the thread's place in the slice that the round publishes, and `meeting` the last one.
template <class Access>
INLINE bool run_round(u32 round, u64 offset, u64 meeting) {
    const u64 end = work().bytes;
    const u32 read_at = meeting % 2 * HALF + thread_index() * VECTOR, write_at = read_at ^ HALF;
    const bool reduces = folds(), collects = work().takes >= Takes::Each;
    const auto along = [=](Leg leg, u32 cells, auto action) {
        along_route(leg, cells, offset, end, action);
    };

    // The input does not depend on the peers, so it loads while they are awaited.
    Vector v[CELLS] = {}, taken[CELLS] = {};
    along(Leg::Input, CELLS, [&](u32 i, u8* base, u64 at) { v[i] = Access::load(base, at, end); });
    if (round > 0 && !await_peers(meeting, round > 1 || signatures_agree())) return false;
    if (collects)
        along(Leg::Collect, CELLS,
              [&](u32 i, u8* base, u64) { taken[i] = load_cached(base + read_at); });
    if (work().scaling != Scaling::None)
        along(Leg::Input, CELLS, [&](u32 i, u8*, u64) { v[i] = scaled(v[i]); });
    along(Leg::Publish, CELLS, [&](u32 i, u8* base, u64) { store_cached(base + write_at, v[i]); });
    if (reduces)
        along(Leg::Operand, CELLS,
              [&](u32 i, u8* base, u64) { v[i] = load_cached(base + read_at); });
    if (collects)
        along(Leg::Output, CELLS,
              [&](u32 i, u8* base, u64 at) { Access::store(base, at, end, taken[i]); });
    if (reduces && round > 0) {
        const u32 rows = (1u << work().slice_shift) / ROW;
        fold_cells(v, rows * team().ranks, rows);
        along(Leg::Share, CELLS / 2,
              [&](u32 i, u8* base, u64) { store_cached(base + write_at, v[i]); });
        along(Leg::Result, CELLS / 2,
              [&](u32 i, u8* base, u64 at) { Access::store(base, at, end, v[i]); });
    }
    return true;
}

OUTLINED bool run_general_round(u32 round, u64 offset, u64 meeting) {
    return run_round<General>(round, offset, meeting);
}

// Runs all rounds, or the one that the work names.
OUTLINED bool run_direct() {
    const Work& w = work();
    if (thread_index() < CELLS) plan_routes(thread_index());
    const bool two_shot = w.path == Path::TwoShot, whole = w.bytes % VECTOR == 0;
    const bool strided = !two_shot && (w.sends == Sends::Each || w.takes == Takes::Each);
    const bool plain =
        is_aligned(w.input) && is_aligned(w.output) && (whole || !strided) && !w.divisor && !w.bias;
    const u64 lag = u64(w.blocks) * round_bytes();
    const u64 last_plain = !plain  ? 0
                           : whole ? NOWHERE
                                   : w.bytes - smaller<u64>(w.bytes, round_bytes());
    const u64 drained = w.bytes + (two_shot ? lag : 0);
    const u32 first = w.round == NONE ? 0 : w.round;
    u64 meetings = block().counters.meetings;
    u64 start = u64(block_index()) * round_bytes() + first * lag;
    if (start >= drained + lag) return true;
    block_sync();

    ROLLED for (u32 round = first;; round++, start += lag) {
        const u64 offset = start + thread_index() * VECTOR;
        if (!(start < last_plain ? run_round<Plain>(round, offset, meetings)
                                 : run_general_round(round, offset, meetings)))
            return false;
        if (start >= drained) break;
        arrive(++meetings);
        if (w.round != NONE) break;
    }
    if (thread_index() == 0) block().counters.meetings = meetings;
    return true;
}
