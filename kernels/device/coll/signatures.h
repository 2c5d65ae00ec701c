// On a direct path, every rank tells every other what it was asked to do.
//
// The last warp of CTA 0 posts the signature as a call starts, and compares once the call's first
// data is on its way, so the check adds no round trip.
#pragma once

#include "../proto/ll.h"
#include "barrier.h"

INLINE bool handles_signatures() { return cta_index() == 0 && warp_index() == WARPS - 1; }

// A rank is at most one call ahead of another, so two mailboxes alternate.
INLINE u8* mailbox(u32 owner, u32 sender) {
    return part_of(comm().areas.signatures, owner, cta().counters.calls % 2) +
           sender * MAILBOX_BYTES;
}

INLINE u32 signature_flag() { return cta().counters.calls + 1; }

INLINE void post_signature() {
    if (!handles_signatures()) return;
    ROLLED for (u32 peer = lane_index(); peer < comm().ranks; peer += WARP) {
        if (peer != comm().rank)
            send_signature(mailbox(peer, comm().rank), signature_flag(), work().signature);
    }
}

INLINE bool read_signature(u32 peer, Signature& theirs) {
    for (Spin spin;;) {
        SignaturePackets packets;
        packets.load(mailbox(comm().rank, peer));
        if (packets.unpack(signature_flag(), theirs)) return true;
        if (!spin.again(work().signature, Awaits::Entry, peer)) return false;
    }
}

OUTLINED bool compare_signatures() {
    bool ok = true;
    ROLLED for (u32 peer = lane_index(); ok && peer < comm().ranks; peer += WARP) {
        Signature theirs{};
        if (peer == comm().rank) continue;
        ok = read_signature(peer, theirs);
        if (ok && !is_same(theirs, work().signature)) {
            report_mismatch(peer, work().signature, theirs);
            ok = false;
        }
    }
    return warp_all(ok);
}

// All threads call this in each collective, before it can end.
INLINE bool signatures_agree() { return !handles_signatures() || compare_signatures(); }
