// The direct paths on registered buffers: ranks read each other's inputs, and a two-shot call
// writes its share into every output.
//
// Whether a rank's buffers are mapped everywhere is known only as the kernel runs, and may differ
// from rank to rank and from moment to moment. So each block *offers* its addresses to its peers,
// and goes ahead if they all did. It covers the same bytes either way, with operands in one order.
#pragma once

#include "routes.h"

struct Offer {
    // The meeting that comes next, written last.
    u64 meeting;
    u64 count, fields;
    // As the receiver of the offer addresses them.
    u8 *input, *output;
    // In a rank's offer to itself: what block 0 has found, until this block has read it.
    u64 finding;
};
static_assert(sizeof(Offer) == 48);

enum Finding : u64 { NOT_YET, MAPPED, UNMAPPED };

enum class Verdict { Agreed, Declined, Aborted };

INLINE Offer& offer(u32 receiver, u32 sender, u32 index = block_index()) {
    return ((Offer*)part_of(team().areas.offers, receiver, index))[sender];
}

// False unless `rank` has mapped the buffer. The owner's own entry says that it is still listed.
INLINE bool find_address(const Listed& buffer, u32 rank, u8*& address) {
    address = nullptr;
    if (!buffer.stamp) return true;
    const Vector entry = load_packet((const u8*)team().listings[buffer.listing].addresses[rank]);
    address = (u8*)(entry[0] | u64(entry[2]) << 32) + buffer.offset;
    return entry[1] == buffer.stamp && entry[3] == buffer.stamp;
}

// Reads of one place in host memory take turns, a microsecond each, so block 0 reads for all. A
// launch has one work that offers, at most.
INLINE void look_up_addresses() {
    const Work& w = work();
    const u32 rank = team().rank;
    bool mapped = thread_index() != THREADS - 1 || !load_relaxed(&team().status->abort);
    ROLLED for (u32 i = thread_index(); i < 2 * team().ranks; i += THREADS)
        mapped &= find_address(w.listed[i % 2], i / 2, team_in_arena().lent[i / 2][i % 2]);
    mapped = block_all(mapped);
    ROLLED for (u32 index = thread_index(); index < w.blocks; index += THREADS) {
        release_in_gpu();
        store_relaxed(&offer(rank, rank, index).finding, mapped ? MAPPED : UNMAPPED);
    }
}

// `NOT_YET` after an abort.
INLINE Finding await_finding() {
    u64* place = &offer(team().rank, team().rank).finding;
    u64 finding = NOT_YET;
    for (Spin spin; thread_index() == 0 && (finding = load_acquire(place)) == NOT_YET;) {
        if (!spin.again(work().signature, Awaits::Entry, team().rank)) break;
    }
    if (thread_index() == 0) store_relaxed(place, NOT_YET);
    if (block_all(thread_index() != 0 || finding == MAPPED)) return MAPPED;
    return block_all(finding == NOT_YET) ? NOT_YET : UNMAPPED;
}

// After an abort. A peer that has taken the offer may be using the buffers, and gets time to finish.
OUTLINED void withdraw_offers(u64 meeting) {
    constexpr u32 GRACE = 32 * PATIENCE;
    const u32 rank = team().rank, peer = thread_index();
    if (peer < team().ranks && peer != rank) {
        store_relaxed(&offer(peer, rank).meeting, 0);
        fence();
        const u64* arrival = (const u64*)part_of(team().areas.arrivals, rank) + peer;
        for (u32 polls = 0; polls < GRACE && load_acquire(arrival) < meeting; polls++) relax();
    }
    block_sync();
}

// A peer that does not offer spends nothing on it: its arrival at the next meeting is its answer.
OUTLINED Verdict exchange_offers() {
    const Work& w = work();
    const u32 rank = team().rank, peer = thread_index();
    const bool takes_part = peer < team().ranks;
    const u64 meeting = block().counters.meetings + 1;
    if (block_index() == 0) look_up_addresses();
    const Finding finding = await_finding();
    if (finding != MAPPED) return finding == UNMAPPED ? Verdict::Declined : Verdict::Aborted;

    bool ok = true, agreed = true;
    if (takes_part) {
        Offer& given = offer(peer, rank);
        given.count = w.signature.count, given.fields = w.signature.fields;
        given.input = team_in_arena().lent[peer][0], given.output = team_in_arena().lent[peer][1];
        store_release(&given.meeting, meeting);

        const Offer& taken = offer(rank, peer);
        const u64* arrival = (const u64*)part_of(team().areas.arrivals, rank) + peer;
        for (Spin spin; ok; ok = spin.again(w.signature, Awaits::Entry, peer)) {
            const bool has_arrived = load_acquire(arrival) >= meeting;
            agreed = load_acquire(&taken.meeting) == meeting;
            if (agreed || has_arrived) break;
        }
        agreed = agreed && taken.count == w.signature.count && taken.fields == w.signature.fields;
    }
    if (!block_all(ok)) return withdraw_offers(meeting), Verdict::Aborted;
    // An offer may have been withdrawn while a later one was awaited.
    if (takes_part) agreed &= load_relaxed(&offer(rank, peer).meeting) == meeting;
    return block_all(agreed) ? Verdict::Agreed : Verdict::Declined;
}

INLINE void plan_zero_copy_routes(u32 cell) {
    const Work& w = work();
    const u32 rank = team().rank, slot_bytes = 1u << w.slice_shift;
    const u32 slot = cell * ROW >> w.slice_shift;
    const bool two_shot = w.path == Path::TwoShot, from_root = w.takes == Takes::Root;
    const bool reads =
        (two_shot || w.takes != Takes::Nothing) && slot < (from_root ? 1 : team().ranks);
    const u64 position = cell * ROW % slot_bytes + (two_shot ? rank * slot_bytes : 0);
    const Offer& theirs = offer(rank, from_root ? w.root : slot % team().ranks);

    u8* from = theirs.input + (w.slot_each ? rank * w.bytes : 0);
    u8* to = two_shot ? theirs.output : w.output + slot * w.bytes;
    const bool writes = two_shot ? to != nullptr : folds() ? slot == 0 : to != from;
    route(Leg::Operand, cell) = {from, reads && (writes || folds()) ? position : NOWHERE};
    route(Leg::Output, cell) = {to, reads && writes ? position : NOWHERE};
}

OUTLINED bool run_zero_copy() {
    const Work& w = work();
    if (thread_index() < CELLS) plan_zero_copy_routes(thread_index());
    const u64 end = w.bytes, lag = u64(w.blocks) * round_bytes();
    const u64 meeting = block().counters.meetings + 1;
    const u32 rows = (1u << w.slice_shift) / ROW;
    const bool reduces = folds(), scales = w.scaling != Scaling::None;
    if (block_index() == 0 && thread_index() == 0)
        store_relaxed(&team().status->last_zero_copy, w.signature.number);
    block_sync();

    ROLLED for (u64 start = u64(block_index()) * round_bytes(); start < end; start += lag) {
        const u64 offset = start + thread_index() * VECTOR;
        Vector v[CELLS] = {};
        const auto along = [&](Leg leg, auto action) {
            along_route(leg, CELLS, offset, end, action);
        };
        along(Leg::Operand, [&](u32 i, u8* base, u64 at) { v[i] = load_streaming(base + at); });
        along_route(Leg::Operand, CELLS, offset + lag, end,
                    [](u32, u8* base, u64 at) { prefetch(base + at); });
        if (scales) along(Leg::Operand, [&](u32 i, u8*, u64) { v[i] = scaled(v[i]); });
        if (reduces) {
            fold_cells(v, rows * team().ranks, rows);
            repeat_rows(v, rows);
        }
        along(Leg::Output, [&](u32 i, u8* base, u64 at) { store_streaming(base + at, v[i]); });
    }

    // Until then, peers may still be reading this rank's input or writing its output.
    arrive(meeting);
    if (!await_peers(meeting, signatures_agree())) return withdraw_offers(meeting), false;
    // This shows that no peer gave up, and used its buffers again, while they were being read.
    arrive(meeting + 1, false);
    if (thread_index() == 0) block().counters.meetings = meeting + 1;
    return await_peers(meeting + 1, true);
}
