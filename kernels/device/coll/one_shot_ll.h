// The direct path for small calls: each thread pushes one vector to every peer as packets, and
// polls for theirs. It costs one crossing of the link, and twice the bytes. Row i is rank i's.
#pragma once

#include "../reduce/tile.h"
#include "signatures.h"

OUTLINED bool clear_ll_buf(u64 ll_call) {
    const u64 barrier = cta().counters.barriers + 1;
    const Area area = comm().areas.ll_buf;
    clear_flags(part_of(area, comm().rank), thread_index(), THREADS, area.bytes_per_cta, ll_call - 1);
    arrive(barrier);
    if (thread_index() == 0) cta().counters.barriers = barrier;
    return await_peers(barrier, signatures_agree());
}

// Two buffers alternate. That is safe because every call hears from every rank: where there is
// no data, thread 0 still sends and awaits its packets.
OUTLINED bool run_one_shot_ll() {
    const DevWork& w = work();
    const u64 ll_call = cta().counters.ll_calls + 1;
    if (ll_call % CLEAR_PERIOD == 0 && !clear_ll_buf(ll_call)) return false;

    const u32 rank = comm().rank, ranks = comm().ranks, flag = ll_call;
    const u32 stride = w.bytes, offset = cta_index() * ROW + thread_index() * VECTOR,
              bytes = bytes_before(stride, offset);
    const Area area = comm().areas.ll_buf;
    const u32 ll_buf = area.offset + cta_index() * area.bytes_per_cta +
                      flag % 2 * ranks * 2 * ROW + thread_index() * VECTOR;
    const SendPattern sends = w.sends;
    const RecvPattern receives = w.receives;

    // Sets of ranks. Data flows from the root, to the root, or without one between all.
    const u32 all = (1u << ranks) - 1, root = w.root < ranks ? 1u << w.root : all, own = 1u << rank;
    const u32 targets = !bytes || sends == SendPattern::Nothing ? 0 : receives == RecvPattern::Root ? all : root;
    const u32 sources = !bytes || receives == RecvPattern::Nothing ? 0 : receives == RecvPattern::Root ? root : all;
    const u32 tokens = thread_index() == 0 ? all : 0;

    const auto load = [&](u32 at) { return scaled(load_any(w.input + at, bytes)); };
    Vector v[TILE_ROWS] = {};
    if (targets && sends == SendPattern::Same) {
        const Vector same = load(offset);
        UNROLL for (u32 i = 0; i < TILE_ROWS; i++) v[i] = same;
    }
    UNROLL for (u32 i = 0; i < TILE_ROWS; i++) {
        if (sends == SendPattern::Each && targets >> i & 1) v[i] = load(i * stride + offset);
    }
    UNROLL for (u32 i = 0; i < TILE_ROWS; i++) {
        if (((targets | tokens) & ~own) >> i & 1)
            send_packets(comm().arenas[i] + ll_buf + rank * 2 * ROW, ROW, flag, v[i]);
    }

    bool ok = signatures_agree();
    const u8* arrivals = comm().arenas[rank] + ll_buf;
    Spin spin;
    for (u32 missing = (sources | tokens) & ~own; ok && missing;) {
        Vector low[TILE_ROWS] = {}, high[TILE_ROWS] = {};
        UNROLL for (u32 i = 0; i < TILE_ROWS; i++) {
            if (!(missing >> i & 1)) continue;
            low[i] = load_packet(arrivals + i * 2 * ROW);
            high[i] = load_packet(arrivals + i * 2 * ROW + ROW);
        }
        UNROLL for (u32 i = 0; i < TILE_ROWS; i++) {
            if (missing >> i & 1 && unpack(low[i], high[i], flag, v[i])) missing ^= 1u << i;
        }
        if (missing) ok = spin.again(w.signature, Awaits::Data, __builtin_ctz(missing));
    }

    if (ok && sources && receives == RecvPattern::Reduce) {
        reduce_tile(v, ranks, 1);
        store_any(w.output + offset, bytes, finished(v[0], offset, bytes));
    } else if (ok && sources) {
        UNROLL for (u32 i = 0; i < TILE_ROWS; i++) {
            if (sources >> i & 1)
                store_ragged(w.output + (receives == RecvPattern::Each ? i * stride : 0) + offset, bytes,
                             v[i]);
        }
    }
    ok = cta_all(ok);
    if (thread_index() == 0) cta().counters.ll_calls = ll_call;
    return ok;
}
