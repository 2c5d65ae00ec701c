// Where the rows of a direct path's tile lie. Every instruction's latency shows there, so the
// addresses are worked out once for a call.
#pragma once

#include "../reduce/tile.h"
#include "signatures.h"

constexpr u64 NOWHERE = 1ull << 62;

INLINE AddrEntry& addr_entry(Access access, u32 index) { return cta().addr_table[u32(access)][index]; }

// The bytes of a block that one CTA covers in a round.
INLINE u32 round_bytes() {
    return (work().path == Path::TwoShot ? comm().ranks : 1) << work().slot_shift;
}
INLINE bool reduces_here() { return work().receives == RecvPattern::Reduce || work().path == Path::TwoShot; }

// Calls `action(index, base, position)` for each of the first `count` rows that lies before `end`.
template <class Action>
INLINE void for_each_row(Access access, u32 count, u64 offset, u64 end, Action action) {
    UNROLL for (u32 i = 0; i < count; i++) {
        const AddrEntry entry = addr_entry(access, i);
        if (entry.position + offset < end) action(i, entry.base, entry.position + offset);
    }
}
