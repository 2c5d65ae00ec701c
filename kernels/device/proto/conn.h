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

// Returns the last number that is known to have room, or to have arrived if that is `number`. Both
// kinds of end take one path, so that a warp's polls are in flight together.
//
// `ours` is given for the first message that a call receives. If the peer's differs, that is
// reported, and the message never arrives.
INLINE u64 poll_grant(const DevConn& conn, u64 number, const Signature* ours) {
    SlotHeader& header = header_of(conn, number);
    SignaturePackets packets{};
    if (ours) packets.load((const u8*)header.signature);
    const u64 drained = conn.is_send && conn.drained ? load_relaxed(conn.drained) : 0;
    const u64 word = load_acquire(conn.is_send ? conn.released : &header.bytes);
    if (conn.is_send) return (word > drained ? word : drained) + conn.depth;
    Signature theirs;
    if (u32(word >> 32) != u32(number) || (ours && !packets.unpack(number, theirs)))
        return number - 1;
    if (!ours || is_same(*ours, theirs)) return number;
    report_mismatch(conn.peer, *ours, theirs);
    return number - 1;
}

// Returns a number up to which the receiver has released all of this FIFO's messages.
INLINE u64 read_credit(const DevConn& conn) { return poll_grant(conn, 0, nullptr) - conn.depth; }

INLINE bool has_arrived(const DevConn& conn, u64 number, const Signature* ours) {
    return poll_grant(conn, number, ours) == number;
}

// It comes before the fence for the message, if there is one.
INLINE void sign(const DevConn& conn, u64 number, const Signature* call) {
    if (call) send_signature((u8*)header_of(conn, number).signature, number, *call);
}

INLINE u64 header_word(u64 number, u32 bytes) { return number << 32 | bytes; }

// Hands a slot to the receiver: with flags in the data before it is filled, and otherwise after the
// CTA has filled it, synchronised and fenced.
INLINE void post_header(const DevConn& conn, u64 number, u32 bytes) {
    store_relaxed(&header_of(conn, number).bytes, header_word(number, bytes));
}

INLINE void post(const DevConn& conn, u64 number, u32 bytes, const Signature* call) {
    sign(conn, number, call);
    release_fence();
    post_header(conn, number, bytes);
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
