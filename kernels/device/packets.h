// The direct path for small calls: each thread pushes one vector to every peer as packets, and
// polls for theirs. It costs one crossing of the link, and twice the bytes. A cell is a rank.
#pragma once

#include "cells.h"

OUTLINED bool wipe_inbox(u64 exchange) {
    const u64 meeting = block().counters.meetings + 1;
    wipe(team().areas.inbox, exchange - 1);
    arrive(meeting);
    if (thread_index() == 0) block().counters.meetings = meeting;
    return await_peers(meeting, signatures_agree());
}

// Two inboxes take turns. That is safe because every exchange hears from every rank: where there is
// no data, thread 0 still sends and awaits its packets.
OUTLINED bool run_packets() {
    const Work& w = work();
    const u64 exchange = block().counters.exchanges + 1;
    if (exchange % WIPE_PERIOD == 0 && !wipe_inbox(exchange)) return false;

    const u32 rank = team().rank, ranks = team().ranks, stamp = exchange;
    const u32 stride = w.bytes, offset = block_index() * ROW + thread_index() * VECTOR,
              bytes = bytes_before(stride, offset);
    const Area area = team().areas.inbox;
    const u32 inbox = area.offset + block_index() * area.bytes_per_block +
                      stamp % 2 * ranks * 2 * ROW + thread_index() * VECTOR;
    const Sends sends = w.sends;
    const Takes takes = w.takes;

    // Sets of ranks. Data flows from the root, to the root, or without one between all.
    const u32 all = (1u << ranks) - 1, root = w.root < ranks ? 1u << w.root : all, own = 1u << rank;
    const u32 targets = !bytes || sends == Sends::Nothing ? 0 : takes == Takes::Root ? all : root;
    const u32 sources = !bytes || takes == Takes::Nothing ? 0 : takes == Takes::Root ? root : all;
    const u32 tokens = thread_index() == 0 ? all : 0;

    const auto load = [&](u32 at) { return scaled(load_any(w.input + at, bytes)); };
    Vector v[CELLS] = {};
    if (targets && sends == Sends::Same) {
        const Vector same = load(offset);
        UNROLL for (u32 i = 0; i < CELLS; i++) v[i] = same;
    }
    UNROLL for (u32 i = 0; i < CELLS; i++) {
        if (sends == Sends::Each && targets >> i & 1) v[i] = load(i * stride + offset);
    }
    UNROLL for (u32 i = 0; i < CELLS; i++) {
        if (((targets | tokens) & ~own) >> i & 1)
            send_packets(team().arenas[i] + inbox + rank * 2 * ROW, ROW, stamp, v[i]);
    }

    bool ok = signatures_agree();
    const u8* arrivals = team().arenas[rank] + inbox;
    Spin spin;
    for (u32 missing = (sources | tokens) & ~own; ok && missing;) {
        Vector low[CELLS] = {}, high[CELLS] = {};
        UNROLL for (u32 i = 0; i < CELLS; i++) {
            if (!(missing >> i & 1)) continue;
            low[i] = load_packet(arrivals + i * 2 * ROW);
            high[i] = load_packet(arrivals + i * 2 * ROW + ROW);
        }
        UNROLL for (u32 i = 0; i < CELLS; i++) {
            if (missing >> i & 1 && unpack(low[i], high[i], stamp, v[i])) missing ^= 1u << i;
        }
        if (missing) ok = spin.again(w.signature, Awaits::Data, __builtin_ctz(missing));
    }

    if (ok && sources && takes == Takes::Fold) {
        fold_cells(v, ranks, 1);
        store_any(w.output + offset, bytes, finished(v[0], offset, bytes));
    } else if (ok && sources) {
        UNROLL for (u32 i = 0; i < CELLS; i++) {
            if (sources >> i & 1)
                store_ragged(w.output + (takes == Takes::Each ? i * stride : 0) + offset, bytes,
                             v[i]);
        }
    }
    ok = block_all(ok);
    if (thread_index() == 0) block().counters.exchanges = exchange;
    return ok;
}
