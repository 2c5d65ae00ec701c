// The barrier of the direct paths, and their areas of the arenas.
//
// CTA b only ever waits for a peer's CTA b. A barrier has two halves, with room for work between
// them. What a rank wrote before it arrived is visible to those that have awaited it.
#pragma once

#include "../cta.h"

INLINE u8* part_of(Area area, u32 rank, u32 index = cta_index()) {
    return comm().arenas[rank] + area.offset + index * area.bytes_per_cta;
}

INLINE u64* arrival(u32 receiver, u32 sender) {
    return (u64*)part_of(comm().areas.arrivals, receiver) + sender;
}

INLINE void arrive(u64 barrier, bool has_written = true) {
    cta_sync();
    ROLLED for (u32 peer = thread_index(); peer < comm().ranks; peer += THREADS) {
        u64* flag = arrival(peer, comm().rank);
        has_written ? store_release(flag, barrier) : store_relaxed(flag, barrier);
    }
}

// Awaits every `step`th rank from `first` on. Returns false after an abort.
INLINE bool await_ranks(u64 barrier, u32 first, u32 step) {
    ROLLED for (u32 peer = first; peer < comm().ranks; peer += step) {
        for (Spin spin; load_acquire(arrival(comm().rank, peer)) < barrier;) {
            if (!spin.again(work().signature, Awaits::Data, peer)) return false;
        }
    }
    return true;
}

INLINE bool await_peers(u64 barrier, bool ok) {
    return cta_all(ok && await_ranks(barrier, thread_index(), THREADS));
}
