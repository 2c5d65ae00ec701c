// What every path builds on: the CTA's shared memory, bounded waits and reports to the host.
#pragma once

#include "abi.h"

constexpr u32 WARPS = THREADS / WARP;
// What a CTA moves with one instruction, and what a warp does.
constexpr u32 ROW = THREADS * VECTOR, WARP_ROW = WARP * VECTOR;
// The moves or pieces that a CTA runs between two polls, at most.
constexpr u32 MAX_READY = 128;
constexpr u32 CACHED_TABLE_BYTES = 22 << 10;
constexpr u32 CACHED_PLACES = 12;

// What a row of a direct path's tile can be read from or written to in a round.
enum class Access { Input, Publish, Operand, Result, Share, Collect, Output, Count };

// It is accessed while its position, plus the thread's offset, lies inside a block.
struct alignas(16) AddrEntry {
    u8* base;
    u64 position;
};

// One end of a FIFO while a plan runs.
struct Conn : DevConn {
    // The last number that earlier calls used.
    u64 base;
    // Messages up to this number are known to have arrived, or to have room.
    u64 granted;
    // The message of the op that uses the FIFO next, and its slot.
    u64 number;
    u8* slot;
};
static_assert(sizeof(Conn) == CONN_BYTES);

struct ReadyMove {
    u32 index, pass;
};

// Where an operand of a move has its slice of a chunk.
struct alignas(16) Place {
    u8* data;
    // The bytes there, or NONE for a slot with LL packets.
    u32 room;
    u32 operand;
};

struct Piece {
    u8* to;
    const u8* from;
    u32 bytes;
};

struct Cta {
    DevComm comm;
    Counters counters;
    DevWork work;
    // The work's scale factor, in every element.
    u64 factor;
    // In CTA 0: a later launch will tell the host that this one has ended.
    bool is_followed;
    bool is_aborted;
    // The entries in `moves` or `pieces`. The two counts alternate, so that one can be cleared.
    u32 ready[2];
    union {
        AddrEntry addr_table[u32(Access::Count)][TILE_ROWS];
        struct {
            // The ops that each stage has started, and whether the last of them is running.
            u32 progress[MAX_STAGES];
            bool is_running[MAX_STAGES];
            ReadyMove moves[MAX_READY];
            // The first operands of the move that each warp runs, in its first chunk.
            Place places[WARPS][CACHED_PLACES];
            Conn conns[CACHED_CONNS];
            u64 tables[CACHED_TABLE_BYTES / 8];
        };
        struct {
            Piece pieces[MAX_READY];
            u64 items[ITEM_WORDS];
        };
    };
};

PER_CTA(Cta, cta)

INLINE const DevComm& comm() { return cta().comm; }
INLINE const DevWork& work() { return cta().work; }
INLINE Status& status() { return *(Status*)comm().status; }
INLINE u32 lane_index() { return thread_index() % WARP; }
INLINE u32 warp_index() { return thread_index() / WARP; }
INLINE void cta_sync() { cta_all(true); }

// The original, of which each CTA has a copy.
INLINE DevComm& comm_in_arena() { return *(DevComm*)comm().arena; }

// Stops this kernel and those after it. Returns true for the first thread to do so.
INLINE bool break_comm() { return claim(&comm_in_arena().is_broken); }

template <class T>
INLINE T smaller(T a, T b) {
    return a < b ? a : b;
}

// Copies with all threads of the CTA, a word each.
template <class T>
INLINE void copy_words(T* to, const T* from, u32 count = 1) {
    ROLLED for (u32 i = thread_index(); i < count * sizeof(T) / 8; i += THREADS)
        ((u64*)to)[i] = ((const u64*)from)[i];
}

INLINE bool is_same(Signature a, Signature b) {
    return a.number == b.number && a.count == b.count && a.fields == b.fields;
}

// The host reads the number first, so it is written last.
INLINE void store_signature(u64 (&to)[3], const Signature& call) {
    store_relaxed(to + 1, call.count);
    store_relaxed(to + 2, call.fields);
    store_release(to, call.number);
}

// Tells the host whom this thread waits for. Returns false if the host says to give up.
OUTLINED bool report_wait(const Signature& call, Awaits what, u32 peer) {
    if (load_relaxed(&status().abort)) {
        break_comm();
        return false;
    }
    Wait& wait = status().waits[u32(what)][peer % WAIT_SLOTS];
    store_relaxed(&wait.peer, peer);
    store_signature(wait.call, call);
    return true;
}

INLINE void report_mismatch(u32 peer, const Signature& ours, const Signature& theirs) {
    if (break_comm()) {
        Mismatch& mismatch = status().mismatch;
        store_relaxed(&mismatch.peer, peer);
        store_signature(mismatch.ours, ours);
        store_signature(mismatch.theirs, theirs);
        store_release(&mismatch.is_ready, 1);
    }
}

// Bounds a spin by the abort flag, and tells the host about long ones.
struct Spin {
    u32 polls = 0;

    METHOD bool again(const Signature& call, Awaits what, u32 peer) {
        relax();
        return ++polls % POLLS_PER_CHECK != 0 || report_wait(call, what, peer);
    }
};

// The same for a CTA that polls many FIFOs in rounds.
struct IdleRounds {
    static constexpr u32 PERIOD = POLLS_PER_CHECK / 4;
    u32 count = 0;

    METHOD bool is_time_to_report() const { return count % PERIOD == PERIOD - 1; }

    METHOD void end_round(bool has_moved) {
        // Otherwise a slow call that waits for one peer again and again would look like a stall.
        if (has_moved && count >= PERIOD && thread_index() == 0)
            store_relaxed(&status().has_progressed, 1);
        count = has_moved ? 0 : count + 1;
        if (!has_moved) relax();
    }
};
