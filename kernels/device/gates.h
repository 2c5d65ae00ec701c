// For processes that take turns on a GPU, where a kernel that spins wastes its whole time slice.
//
// There a kernel *parks*: it ends where it would wait, and its stream waits at a *gate*, a word of
// host memory, before the next launch goes on. The stream shuts the gate before each launch. Gates
// only save time: one that opens early lets a kernel spin, which still waits for what it needs.
#pragma once

#include "block.h"

// The last rank to arrive lets all through.
INLINE void arrive_at_gate() {
    Gate* gates = team().gates;
    const u64 arrivals = load_relaxed(&gates[team().rank].arrivals) + 1;
    store_release(&gates[team().rank].arrivals, arrivals);
    fence();
    ROLLED for (u32 rank = 0; rank < team().ranks; rank++) {
        if (load_relaxed(&gates[rank].arrivals) < arrivals) return;
    }
    ROLLED for (u32 rank = 0; rank < team().ranks; rank++)
        store_relaxed(&gates[rank].to_meeting, 1);
}

// For the last thread of a launch.
OUTLINED void tend_gates(Parks parks, const Message* messages) {
    Gate& gate = team().gates[team().rank];
    Parked& parked = team().status->parked;
    const u32 blocked = team_in_arena().blocked_message;
    team_in_arena().blocked_message = 0;
    if (parks == Parks::AtMeeting) {
        parked.call = work().signature;
        arrive_at_gate();
    } else if (blocked) {
        parked.call = messages[blocked - 1].signature;
        parked.peer = messages[blocked - 1].peer;
    } else if (parks == Parks::WhenBlocked) {
        store_relaxed(&gate.to_messages, 1);
        parks = Parks::Never;
    }
    store_release(&parked.reason, u64(parks));

    // The host opens the gates as it aborts, but the stream may have shut them since.
    if (load_relaxed(&team().status->abort)) {
        break_team();
        store_relaxed(&gate.to_meeting, 1);
        store_relaxed(&gate.to_messages, 1);
    }
}
