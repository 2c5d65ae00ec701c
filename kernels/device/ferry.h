// For ranks that cannot map each other's memory: a thread on the host does the exchange, and this
// copies between the GPU and pinned memory as that thread commands.
//
// The thread could not use the driver for that. A program that frees memory holds the driver's lock
// while it waits for this very stream.
#pragma once

#include "block.h"

INLINE void run_transfer(const Transfer& transfer, u32 blocks) {
    constexpr u32 WIDTH = IN_FLIGHT / 2;
    const bool to_host = transfer.direction == Direction::ToHost;
    const u32 per_row = (transfer.bytes + VECTOR - 1) / VECTOR, total = per_row * transfer.rows;
    const auto visit = [&](u32 index, bool on_host, auto action) {
        if (index >= total) return;
        const u32 row = index / per_row, at = index % per_row * VECTOR;
        u8* start = on_host ? transfer.host + row * transfer.bytes
                            : transfer.device + row * transfer.stride;
        action(start + at, bytes_before(transfer.bytes, at));
    };
    ROLLED for (u32 first = block_index() * WIDTH * THREADS + thread_index(); first < total;
                first += blocks * WIDTH * THREADS) {
        Vector v[WIDTH] = {};
        UNROLL for (u32 i = 0; i < WIDTH; i++)
            visit(first + i * THREADS, !to_host,
                  [&](u8* from, u32 bytes) { v[i] = load_any(from, bytes); });
        UNROLL for (u32 i = 0; i < WIDTH; i++)
            visit(first + i * THREADS, to_host,
                  [&](u8* to, u32 bytes) { store_any(to, bytes, v[i]); });
    }
}

// The host knows whom it waits for, so this only looks for an abort.
INLINE bool await_transfer(const Dock* dock, u64 done) {
    while (load_acquire(&dock->posted) == done) {
        relax();
        if (load_relaxed(&team().status->abort)) return break_team(), false;
    }
    return true;
}

OUTLINED void run_ferry(Dock* dock, u64 job, u32 blocks) {
    block_sync();
    if (team().broken) return;
    const bool leads = thread_index() == 0;
    if (leads && block_index() == 0) store_release(&dock->job, job);
    for (u64 done = block().counters.transfers;;) {
        if (!block_all(!leads || await_transfer(dock, done))) return;
        copy_words(&block().transfer, dock->transfers + done % DOCK_DEPTH);
        block_sync();
        const Transfer transfer = block().transfer;
        run_transfer(transfer, blocks);
        block_sync();
        done++;
        if (leads) store_release(dock->done + block_index(), block().counters.transfers = done);
        if (transfer.direction == Direction::End) return;
    }
}
