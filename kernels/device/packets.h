// The direct path for small calls: each thread pushes one vector to every peer as packets, and
// polls for theirs. It costs one crossing of the link, and twice the bytes.
#pragma once

#include "signatures.h"

constexpr u32 PACKETS_APART = THREADS * VECTOR;

// Two inboxes take turns. That is safe because every exchange hears from every rank: where there is
// no data, thread 0 still sends and awaits its packets.
INLINE u8* inbox(u32 owner, u32 sender, u64 exchange) {
    u32 slot = u32(exchange % 2) * team().ranks + sender;
    return part_of(team().areas.inbox, owner) + slot * 2 * PACKETS_APART + thread_index() * VECTOR;
}

// Data flows from the root, to the root, or without one between all ranks.
INLINE bool takes_data(u32 peer) { return work().takes == Takes::Root || work().root == peer || work().root == u16(NONE); }

INLINE bool run_packets() {
    const Team& t = team();
    const Work& w = work();
    const u64 exchange = block().counters.exchanges + 1;
    u64 meetings = block().counters.meetings;
    bool ok = true;
    if (exchange % WIPE_PERIOD == 0) {
        wipe(t.areas.inbox, exchange - 1);
        if (!meet(++meetings, signatures_agree())) return false;
    }

    const u32 stride = w.bytes, offset = (block_index() * THREADS + thread_index()) * VECTOR;
    const u32 bytes = bytes_before(stride, offset);
    Vector own{};
    if (bytes && w.sends != Sends::Nothing) {
        own = scaled(load_ragged(w.input + (w.sends == Sends::Each ? t.rank * stride : 0) + offset, bytes));
    }
    ROLLED for (u32 peer = t.rank; (peer = peer + 1 == t.ranks ? 0 : peer + 1) != t.rank;) {
        bool has_data = bytes && w.sends != Sends::Nothing && takes_data(peer);
        Vector v = own;
        if (has_data && w.sends == Sends::Each) v = scaled(load_ragged(w.input + peer * stride + offset, bytes));
        if (has_data || thread_index() == 0) send_packets(inbox(peer, t.rank, exchange), PACKETS_APART, exchange, v);
    }

    ok = signatures_agree();
    Vector result = own;
    ROLLED for (u32 peer = 0; ok && peer < t.ranks; peer++) {
        bool has_data = bytes && w.takes != Takes::Nothing && (w.takes != Takes::Root || peer == w.root);
        Vector v = own;
        if (peer != t.rank && (has_data || thread_index() == 0)) {
            ok = receive_packets(inbox(t.rank, peer, exchange), PACKETS_APART, exchange, Awaits::Data, peer, v);
        }
        if (!ok || !has_data) continue;
        if (w.takes == Takes::Each) store_ragged(w.output + peer * stride + offset, bytes, v);
        else result = w.takes == Takes::Fold && peer > 0 ? fold(result, v) : v;
    }
    if (ok && bytes && (w.takes == Takes::Fold || w.takes == Takes::Root)) {
        store_ragged(w.output + offset, bytes, finished(result, offset, bytes));
    }

    ok = block_all(ok);
    if (thread_index() == 0) {
        block().counters.exchanges = exchange;
        block().counters.meetings = meetings;
    }
    return ok;
}
