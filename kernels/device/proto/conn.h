// Both ends of a connection. Behind it lies a peer GPU's memory, pinned memory that a peer reads,
// or the proxy; the kernel does the same for each. No function here waits, except as a call begins
// or ends. One thread uses a connection at a time.
#pragma once

#include "ll.h"

INLINE DevConn fifo_of_cta(DevConn conn, u32 index) {
    const u64 offset = u64(index) * conn.stride;
    conn.slots += offset;
    conn.headers += offset;
    conn.released += offset / 8;
    if (conn.drained) conn.drained += offset / 8;
    conn.state += index * sizeof(ConnState);
    return conn;
}

INLINE ConnState& state_of(const DevConn& conn) { return *(ConnState*)conn.state; }

INLINE u8* slot_of(const DevConn& conn, u64 number) {
    return conn.slots + (u32(number) & (conn.depth - 1)) * conn.slot_bytes;
}

INLINE SlotHeader& header_of(const DevConn& conn, u64 number) {
    return ((SlotHeader*)conn.headers)[u32(number) & (conn.depth - 1)];
}

// For the sender of a region's first FIFO, as a call begins. It may divide the region in another
// way, or clear its flags, only once the receiver has ended all earlier calls.
INLINE bool claim_region(const DevConn& conn, const Signature& call) {
    ConnState& state = state_of(conn);
    const bool clears = state.count - state.cleared_at >= CLEAR_PERIOD;
    if (state.layout == conn.layout && !clears) return true;
    for (Spin spin; load_acquire(conn.drained) < state.count;) {
        if (!spin.again(call, Awaits::Receiver, conn.peer)) return false;
    }
    if (clears) {
        clear_flags(conn.headers, 0, 1, conn.flagged_bytes, state.count);
        state.cleared_at = state.count;
    }
    state.layout = conn.layout;
    return true;
}

// Returns a number up to which the receiver has released all of this FIFO's messages.
INLINE u64 read_credit(const DevConn& conn) {
    const u64 drained = conn.drained ? load_relaxed(conn.drained) : 0;
    const u64 released = load_acquire(conn.released);
    return released > drained ? released : drained;
}

// Returns whether the message has arrived. `ours` is given for the first message of a call; if the
// peer's differs, that is reported, and the message never arrives.
INLINE bool has_arrived(const DevConn& conn, u64 number, const Signature* ours) {
    SlotHeader& header = header_of(conn, number);
    SignaturePackets packets{};
    if (ours) packets.load((const u8*)header.signature);
    if (u32(load_acquire(&header.bytes) >> 32) != u32(number)) return false;
    if (!ours) return true;
    Signature theirs;
    if (!packets.unpack(number, theirs)) return false;
    if (is_same(*ours, theirs)) return true;
    report_mismatch(conn.peer, *ours, theirs);
    return false;
}

// Hands a slot to the receiver: with LL before it is filled, and otherwise after the CTA has filled
// it and synchronised.
INLINE void post(const DevConn& conn, u64 number, u32 bytes, const Signature* call) {
    SlotHeader& header = header_of(conn, number);
    if (call) send_signature((u8*)header.signature, number, *call);
    const u64 word = number << 32 | bytes;
    conn.is_ll ? store_relaxed(&header.bytes, word) : store_release(&header.bytes, word);
}

// The CTA has used all that it loaded from the slot, so this needs no fence.
INLINE void release(const DevConn& conn, u64 number) { store_relaxed(conn.released, number); }

// A program may exit as soon as its stream has finished, and its proxy with it. So a call ends only
// once the network has all of its messages.
INLINE bool await_proxy(const DevConn& conn, u64 number, const Signature& call) {
    for (Spin spin; load_relaxed(conn.released) < number;) {
        if (!spin.again(call, Awaits::Receiver, conn.peer)) return false;
    }
    return true;
}
