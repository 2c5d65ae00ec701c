// The direct paths on registered buffers: ranks read each other's inputs. A two-shot call writes
// its share into every output, and an allgather its block.
//
// Whether a rank's buffers are mapped everywhere is known only as the kernel runs, and may differ
// from rank to rank and from moment to moment. So CTAs exchange their registered addresses, and go
// zero-copy only if every rank has some. A CTA covers the same bytes either way, with operands in
// the same order.
#pragma once

#include "signatures.h"
#include "steps.h"

enum Lookup : u64 { NOT_YET, MAPPED, UNMAPPED };

enum class Verdict { Agreed, Declined, Aborted };

INLINE RegAddrs& reg_addrs(u32 receiver, u32 sender, u32 index = cta_index()) {
    return ((RegAddrs*)part_of(comm().areas.reg_addrs, receiver, index))[sender];
}

// False unless `rank` has mapped the buffer. The owner's own entry says that it is still
// registered.
INLINE bool find_address(const RegRef& buffer, u32 rank, u8*& address) {
    address = nullptr;
    if (!buffer.generation) return true;
    const RegEntry* entries = (const RegEntry*)comm().reg_entries;
    const Vector entry = load_packet((const u8*)entries[buffer.entry].addresses[rank]);
    address = (u8*)(entry[0] | u64(entry[2]) << 32) + buffer.offset;
    return entry[1] == buffer.generation && entry[3] == buffer.generation;
}

// Reads of one place in host memory run one after another, a microsecond each, so CTA 0 reads for
// all. A launch has one registered work, at most.
INLINE void look_up_addresses() {
    const DevWork& w = work();
    const u32 rank = comm().rank;
    bool mapped = thread_index() != THREADS - 1 || !load_relaxed(&status().abort);
    ROLLED for (u32 i = thread_index(); i < 2 * comm().ranks; i += THREADS)
        mapped &=
            find_address(w.registered[i % 2], i / 2, comm_in_arena().peer_reg_addrs[i / 2][i % 2]);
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

// After an abort. A peer that has read the addresses may be using the buffers, and stops after the
// moves that it has queued. If it has died it never arrives, so the wait is bounded.
OUTLINED void withdraw_addrs(u64 barrier) {
    constexpr u32 GRACE = 32 * POLLS_PER_CHECK;
    const u32 rank = comm().rank, peer = thread_index();
    if (peer < comm().ranks && peer != rank) {
        store_relaxed(&reg_addrs(peer, rank).barrier, 0);
        fence();
        for (u32 polls = 0; polls < GRACE && load_acquire(arrival(rank, peer)) < barrier; polls++)
            relax();
    }
    cta_sync();
}

// A peer without registered buffers spends nothing on this: its arrival at the next barrier is its
// answer.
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
        given.input = comm_in_arena().peer_reg_addrs[peer][0],
        given.output = comm_in_arena().peer_reg_addrs[peer][1];
        store_release(&given.barrier, barrier);

        const RegAddrs& taken = reg_addrs(rank, peer);
        for (Spin spin; ok; ok = spin.again(w.signature, Awaits::Entry, peer)) {
            const bool has_arrived = load_acquire(arrival(rank, peer)) >= barrier;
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

// The call has one phase.
INLINE void describe_zero_copy() {
    const DevWork& w = work();
    const Phase phase = first_phase();
    const u32 rank = comm().rank, ranks = comm().ranks, start = part_start(rank);
    const auto input_of = [&](u32 peer) INLINED {
        return phase.in_caller(reg_addrs(rank, peer).input + (w.slot_each ? rank * w.bytes : 0) +
                               start);
    };
    if (is_two_shot() || w.receives == RecvPattern::Reduce) {
        const bool is_for_all = is_two_shot() && w.root == NONE;
        phase.add_move(ranks, input_of, is_for_all ? ranks : 1, [&](u32 i) INLINED {
            u8* output = is_two_shot() ? reg_addrs(rank, is_for_all ? rank_after(i) : w.root).output
                                       : w.output;
            return phase.in_caller(output + start);
        });
        return;
    }
    if (w.receives == RecvPattern::Each && w.root == NONE && !w.slot_each) {
        // An allgather reads its input once. The rank's own output comes last, unless it is the
        // input.
        const u64 block = rank * w.bytes;
        phase.add_move(
            1, [&](u32) INLINED { return phase.in_caller(w.input + start); },
            ranks - (w.output + block == w.input),
            [&](u32 i) INLINED {
                return phase.in_caller(reg_addrs(rank, rank_after(i + 1)).output + block + start);
            });
        return;
    }
    // The rank's own block comes last, and is left out if it is in place already.
    const bool from_root = w.receives == RecvPattern::Root;
    const auto output_from = [&](u32 peer) INLINED {
        return w.output + (from_root ? 0 : peer * w.bytes) + start;
    };
    const bool is_there =
        (!from_root || w.root == rank) && output_from(rank) == input_of(rank).data;
    const u32 count = w.receives == RecvPattern::Nothing ? 0 : (from_root ? 1 : ranks) - is_there;
    phase.add_copies(0, count, false, [&](u32 i, StepPlace& from, StepPlace& to) INLINED {
        const u32 peer = from_root ? w.root : rank_after(i + 1);
        from = input_of(peer), to = phase.in_caller(output_from(peer));
        return start;
    });
}

INLINE bool has_withdrawn(u32 peer, u64 barrier) {
    return peer < comm().ranks && load_relaxed(&reg_addrs(comm().rank, peer).barrier) != barrier;
}

// Shows as a wait for the peer that has withdrawn its addresses, and ends with the abort.
OUTLINED void await_withdrawn_peer(u64 barrier) {
    const u32 peer = thread_index();
    if (has_withdrawn(peer, barrier)) {
        for (Spin spin; spin.again(work().signature, Awaits::Data, peer);) {
        }
    }
    cta_sync();
}

// Returns false if a peer withdraws its addresses.
OUTLINED bool schedule_zero_copy(u64 barrier) {
    StepQueue queue(1);
    bool addrs_stand = true;
    ROLLED for (u32 round = 0; addrs_stand && round < queue.rounds; round++) {
        queue.write(round, 0, true);
        queue.publish();
        ROLLED for (u32 peer = lane_index(); peer < comm().ranks; peer += WARP)
            addrs_stand &= !has_withdrawn(peer, barrier);
        addrs_stand = warp_all(addrs_stand);
    }
    queue.close();
    return addrs_stand;
}

OUTLINED bool run_zero_copy() {
    const u64 barrier = cta().counters.barriers + 1;
    if (cta_index() == 0 && thread_index() == 0)
        store_relaxed(&status().last_zero_copy, work().signature.number);
    describe_zero_copy();
    if (!run_with_queue([=]() INLINED { return schedule_zero_copy(barrier); }, []() INLINED {})) {
        arrive(barrier);
        await_withdrawn_peer(barrier);
        return withdraw_addrs(barrier), false;
    }

    // Until then, peers may still be reading this rank's input or writing its output.
    arrive(barrier);
    if (!await_peers(barrier, signatures_agree())) return withdraw_addrs(barrier), false;
    // This shows that no peer gave up, and used its buffers again, while they were being read.
    arrive(barrier + 1, false);
    if (thread_index() == 0) cta().counters.barriers = barrier + 1;
    return await_peers(barrier + 1, true);
}
