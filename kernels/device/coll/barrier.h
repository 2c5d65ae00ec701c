// The barrier of the direct paths, and their areas of the arenas.
//
// CTA b only ever waits for a peer's CTA b. A barrier has two halves, with room for work between
// them. What a rank wrote before it arrived is visible to those that have awaited it.
#pragma once

#include "../cta.h"

INLINE u8* part_of(Area area, u32 rank, u32 index = cta_index()) {
    return comm().arenas[rank] + area.offset + index * area.bytes_per_cta;
}

INLINE void arrive(u64 barrier, bool has_written = true) {
    const DevComm& c = comm();
    const u32 peer = thread_index();
    cta_sync();
    if (peer >= c.ranks || peer == c.rank) return;
    u64* arrival = (u64*)part_of(c.areas.arrivals, peer) + c.rank;
    has_written ? store_release(arrival, barrier) : store_relaxed(arrival, barrier);
}

INLINE bool await_peers(u64 barrier, bool ok) {
    const DevComm& c = comm();
    const u32 peer = thread_index();
    if (peer < c.ranks && peer != c.rank) {
        const u64* arrival = (const u64*)part_of(c.areas.arrivals, c.rank) + peer;
        for (Spin spin; ok && load_acquire(arrival) < barrier;)
            ok = spin.again(work().signature, Awaits::Data, peer);
    }
    return cta_all(ok);
}
