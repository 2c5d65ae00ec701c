// Every rank tells every other what it was asked to do, whatever path it took.
//
// The last warp of block 0 posts the signature as a call starts, and compares once the call's first
// data is on its way, so the check adds no round trip.
#pragma once

#include "block.h"

INLINE bool handles_signatures() { return block_index() == 0 && thread_index() >= THREADS - WARP; }

INLINE bool is_same(Signature a, Signature b) {
    return a.number == b.number && a.count == b.count && a.fields == b.fields;
}

// Each word has a packet. A rank is at most one call ahead of another, so two mailboxes take turns.
INLINE u8* mailbox(u32 owner, u32 sender) {
    return part_of(team().areas.signatures, owner, block().counters.calls % 2) +
           sender * 4 * VECTOR;
}

INLINE u32 signature_stamp() { return block().counters.calls + 1; }

INLINE void post_signature() {
    if (!handles_signatures()) return;
    ROLLED for (u32 peer = thread_index() % WARP; peer < team().ranks; peer += WARP) {
        if (peer == team().rank) continue;
        UNROLL for (u32 i = 0; i < 3; i++) {
            u64 word = i == 0   ? work().signature.number
                       : i == 1 ? work().signature.count
                                : work().signature.fields;
            store_packet(mailbox(peer, team().rank) + i * VECTOR,
                         Vector{u32(word), signature_stamp(), u32(word >> 32), signature_stamp()});
        }
    }
}

INLINE bool read_signature(u32 peer, Signature& signature) {
    signature = work().signature;
    for (Spin spin; peer != team().rank;) {
        u64 words[3];
        bool arrived = true;
        UNROLL for (u32 i = 0; i < 3; i++) {
            Vector packet = load_packet(mailbox(team().rank, peer) + i * VECTOR);
            words[i] = packet[0] | u64(packet[2]) << 32;
            arrived &= packet[1] == signature_stamp() && packet[3] == signature_stamp();
        }
        signature = {words[0], words[1], words[2]};
        if (arrived) break;
        if (!spin.again(work().signature, Awaits::Entry, peer)) return false;
    }
    return true;
}

// Hands the filled-in `of_rank` to the host. The stream must not finish before the error shows, so
// this waits for the host's abort.
INLINE void report_mismatch(u64 peer) {
    Status* status = team().status;
    status->mismatch.peer = peer;
    store_release(&status->mismatch.ready, 1);
    while (!load_relaxed(&status->abort)) relax();
}

OUTLINED bool compare_signatures() {
    bool ok = true, same = true;
    Signature theirs;
    ROLLED for (u32 peer = thread_index() % WARP; ok && peer < team().ranks; peer += WARP) {
        ok = read_signature(peer, theirs);
        same &= is_same(theirs, work().signature);
    }
    if (!warp_all(ok)) return false;
    if (warp_all(same)) return true;
    if (thread_index() % WARP == 0 && break_team()) {
        ROLLED for (u32 peer = 0; peer < team().ranks; peer++) {
            read_signature(peer, theirs);
            team().status->mismatch.of_rank[peer] = theirs;
        }
        report_mismatch(NONE);
    }
    return false;
}

// All threads call this in each collective, before it can end.
INLINE bool signatures_agree() { return !handles_signatures() || compare_signatures(); }
