// For processes that are time-sliced on a GPU, where a kernel that spins wastes its whole slice.
//
// There a launch is *suspended*: it ends where it would wait, and its stream waits for a flag in
// host memory before the next launch goes on. The stream clears the flag before each launch. The
// flags only save time: if one is set early, the next launch still waits for what it needs.
#pragma once

#include "cta.h"

INLINE StreamWaitFlags& wait_flags(u32 rank) { return ((StreamWaitFlags*)comm().wait_flags)[rank]; }

// The last rank to arrive lets all streams go on.
INLINE void arrive_from_stream() {
    const u64 arrivals = load_relaxed(&wait_flags(comm().rank).arrivals) + 1;
    store_release(&wait_flags(comm().rank).arrivals, arrivals);
    fence();
    ROLLED for (u32 rank = 0; rank < comm().ranks; rank++) {
        if (load_relaxed(&wait_flags(rank).arrivals) < arrivals) return;
    }
    ROLLED for (u32 rank = 0; rank < comm().ranks; rank++)
        store_relaxed(&wait_flags(rank).after_barrier, 1);
}

// For the last thread of a launch. `has_failed` also covers a launch that did not start its calls.
OUTLINED void end_time_sliced_launch(Suspends reason, const Message* messages, bool has_failed) {
    StreamWaitFlags& own = wait_flags(comm().rank);
    const u64 blocked = load_relaxed(&comm_in_arena().blocked_message);
    store_relaxed(&comm_in_arena().blocked_message, 0);
    if (has_failed) {
        reason = Suspends::Never;
    } else if (reason == Suspends::AtBarrier) {
        store_signature(status().suspended.call, work().signature);
        arrive_from_stream();
    } else if (blocked) {
        store_relaxed(&status().suspended.peer, blocked >> 32);
        store_signature(status().suspended.call, messages[u32(blocked) - 1].signature);
    } else if (reason == Suspends::WhenBlocked) {
        store_relaxed(&own.after_messages, 1);
        reason = Suspends::Never;
    }
    store_release(&status().suspend_reason, u64(reason));

    // The host sets the flags as it aborts, but the stream may have cleared them since.
    if (load_relaxed(&status().abort)) {
        break_comm();
        store_relaxed(&own.after_barrier, 1);
        store_relaxed(&own.after_messages, 1);
    }
}
