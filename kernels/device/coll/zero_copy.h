// The direct paths on registered buffers: ranks read each other's inputs, and a two-shot call
// writes its share into every output.
//
// Whether a rank's buffers are mapped everywhere is known only as the kernel runs, and may differ
// from rank to rank and from moment to moment. So CTAs exchange their registered addresses, and go
// zero-copy only if every rank has some. A CTA covers the same bytes either way, with operands in
// the same order.
#pragma once

#include "addr_table.h"

enum Lookup : u64 { NOT_YET, MAPPED, UNMAPPED };

enum class Verdict { Agreed, Declined, Aborted };

INLINE RegAddrs& reg_addrs(u32 receiver, u32 sender, u32 index = cta_index()) {
    return ((RegAddrs*)part_of(comm().areas.reg_addrs, receiver, index))[sender];
}

// False unless `rank` has mapped the buffer. The owner's own entry says that it is still registered.
INLINE bool find_address(const RegRef& buffer, u32 rank, u8*& address) {
    address = nullptr;
    if (!buffer.generation) return true;
    const RegEntry* entries = (const RegEntry*)comm().reg_entries;
    const Vector entry = load_packet((const u8*)entries[buffer.entry].addresses[rank]);
    address = (u8*)(entry[0] | u64(entry[2]) << 32) + buffer.offset;
    return entry[1] == buffer.generation && entry[3] == buffer.generation;
}

// Reads of one place in host memory run one after another, a microsecond each, so CTA 0 reads for all. A
// launch has one registered work, at most.
INLINE void look_up_addresses() {
    const DevWork& w = work();
    const u32 rank = comm().rank;
    bool mapped = thread_index() != THREADS - 1 || !load_relaxed(&status().abort);
    ROLLED for (u32 i = thread_index(); i < 2 * comm().ranks; i += THREADS)
        mapped &= find_address(w.registered[i % 2], i / 2, comm_in_arena().peer_reg_addrs[i / 2][i % 2]);
    mapped = cta_all(mapped);
    ROLLED for (u32 index = thread_index(); index < w.ctas; index += THREADS) {
        release_in_gpu();
        store_relaxed(&reg_addrs(rank, rank, index).lookup, mapped ? MAPPED : UNMAPPED);
    }
}

// `NOT_YET` after an abort.
INLINE Lookup await_lookup() {
    u64* place = &reg_addrs(comm().rank, comm().rank).lookup;
    u64 lookup = NOT_YET;
    for (Spin spin; thread_index() == 0 && (lookup = load_acquire(place)) == NOT_YET;) {
        if (!spin.again(work().signature, Awaits::Entry, comm().rank)) break;
    }
    if (thread_index() == 0) store_relaxed(place, NOT_YET);
    if (cta_all(thread_index() != 0 || lookup == MAPPED)) return MAPPED;
    return cta_all(lookup == NOT_YET) ? NOT_YET : UNMAPPED;
}

// After an abort. A peer that has read the addresses may be using the buffers, and stops
// within a few rounds. If it has died it never arrives, so the wait is bounded.
OUTLINED void withdraw_addrs(u64 barrier) {
    constexpr u32 GRACE = 32 * POLLS_PER_CHECK;
    const u32 rank = comm().rank, peer = thread_index();
    if (peer < comm().ranks && peer != rank) {
        store_relaxed(&reg_addrs(peer, rank).barrier, 0);
        fence();
        const u64* arrival = (const u64*)part_of(comm().areas.arrivals, rank) + peer;
        for (u32 polls = 0; polls < GRACE && load_acquire(arrival) < barrier; polls++) relax();
    }
    cta_sync();
}

// A peer without registered buffers spends nothing on this: its arrival at the next barrier is its answer.
OUTLINED Verdict exchange_addrs() {
    const DevWork& w = work();
    const u32 rank = comm().rank, peer = thread_index();
    const bool takes_part = peer < comm().ranks;
    const u64 barrier = cta().counters.barriers + 1;
    if (cta_index() == 0) look_up_addresses();
    const Lookup lookup = await_lookup();
    if (lookup != MAPPED) return lookup == UNMAPPED ? Verdict::Declined : Verdict::Aborted;

    bool ok = true, agreed = true;
    if (takes_part) {
        RegAddrs& given = reg_addrs(peer, rank);
        given.count = w.signature.count, given.fields = w.signature.fields;
        given.input = comm_in_arena().peer_reg_addrs[peer][0], given.output = comm_in_arena().peer_reg_addrs[peer][1];
        store_release(&given.barrier, barrier);

        const RegAddrs& taken = reg_addrs(rank, peer);
        const u64* arrival = (const u64*)part_of(comm().areas.arrivals, rank) + peer;
        for (Spin spin; ok; ok = spin.again(w.signature, Awaits::Entry, peer)) {
            const bool has_arrived = load_acquire(arrival) >= barrier;
            agreed = load_acquire(&taken.barrier) == barrier;
            if (agreed || has_arrived) break;
        }
        agreed = agreed && taken.count == w.signature.count && taken.fields == w.signature.fields;
    }
    if (!cta_all(ok)) return withdraw_addrs(barrier), Verdict::Aborted;
    // One peer may have withdrawn its addresses while another's were awaited.
    if (takes_part) agreed &= load_relaxed(&reg_addrs(rank, peer).barrier) == barrier;
    return cta_all(agreed) ? Verdict::Agreed : Verdict::Declined;
}

INLINE void fill_zero_copy_table(u32 index) {
    const DevWork& w = work();
    const u32 rank = comm().rank, slot_bytes = 1u << w.slot_shift;
    const u32 slot = index * ROW >> w.slot_shift;
    const bool two_shot = w.path == Path::TwoShot, from_root = w.receives == RecvPattern::Root;
    const bool reads =
        (two_shot || w.receives != RecvPattern::Nothing) && slot < (from_root ? 1 : comm().ranks);
    const u64 position = index * ROW % slot_bytes + (two_shot ? rank * slot_bytes : 0);
    const RegAddrs& theirs = reg_addrs(rank, from_root ? w.root : slot % comm().ranks);

    u8* from = theirs.input + (w.slot_each ? rank * w.bytes : 0);
    u8* to = two_shot ? theirs.output : w.output + slot * w.bytes;
    const bool writes = two_shot ? to != nullptr : reduces_here() ? slot == 0 : to != from;
    addr_entry(Access::Operand, index) = {from, reads && (writes || reduces_here()) ? position : NOWHERE};
    addr_entry(Access::Output, index) = {to, reads && writes ? position : NOWHERE};
}

constexpr u32 ROUNDS_PER_CHECK = 64;

INLINE bool has_withdrawn(u32 peer, u64 barrier) {
    return peer < comm().ranks && load_relaxed(&reg_addrs(comm().rank, peer).barrier) != barrier;
}

INLINE bool addrs_stand(u64 barrier) { return cta_all(!has_withdrawn(thread_index(), barrier)); }

// Shows as a wait for the peer that has withdrawn its addresses, and ends with the abort.
OUTLINED void await_withdrawn_peer(u64 barrier) {
    const u32 peer = thread_index();
    if (has_withdrawn(peer, barrier)) {
        for (Spin spin; spin.again(work().signature, Awaits::Data, peer);) {}
    }
    cta_sync();
}

OUTLINED bool run_zero_copy() {
    const DevWork& w = work();
    if (thread_index() < TILE_ROWS) fill_zero_copy_table(thread_index());
    const u64 end = w.bytes, lag = u64(w.ctas) * round_bytes();
    const u64 barrier = cta().counters.barriers + 1;
    const u32 rows = (1u << w.slot_shift) / ROW;
    const bool reduces = reduces_here(), scales = w.scaling != Scaling::None;
    if (cta_index() == 0 && thread_index() == 0)
        store_relaxed(&status().last_zero_copy, w.signature.number);
    cta_sync();

    u32 round = 0;
    ROLLED for (u64 start = u64(cta_index()) * round_bytes(); start < end; start += lag) {
        if (++round % ROUNDS_PER_CHECK == 0 && !addrs_stand(barrier)) {
            arrive(barrier);
            await_withdrawn_peer(barrier);
            return withdraw_addrs(barrier), false;
        }
        const u64 offset = start + thread_index() * VECTOR;
        Vector v[TILE_ROWS] = {};
        const auto each_row = [&](Access access, auto action) {
            for_each_row(access, TILE_ROWS, offset, end, action);
        };
        each_row(Access::Operand, [&](u32 i, u8* base, u64 at) { v[i] = load_streaming(base + at); });
        for_each_row(Access::Operand, TILE_ROWS, offset + lag, end,
                    [](u32, u8* base, u64 at) { prefetch(base + at); });
        if (scales) each_row(Access::Operand, [&](u32 i, u8*, u64) { v[i] = scaled(v[i]); });
        if (reduces) {
            reduce_tile(v, rows * comm().ranks, rows);
            repeat_rows(v, rows);
        }
        each_row(Access::Output, [&](u32 i, u8* base, u64 at) { store_streaming(base + at, v[i]); });
    }

    // Until then, peers may still be reading this rank's input or writing its output.
    arrive(barrier);
    if (!await_peers(barrier, signatures_agree())) return withdraw_addrs(barrier), false;
    // This shows that no peer gave up, and used its buffers again, while they were being read.
    arrive(barrier + 1, false);
    if (thread_index() == 0) cta().counters.barriers = barrier + 1;
    return await_peers(barrier + 1, true);
}
