// What every path builds on: the block's shared memory, waiting, packets and meetings.
//
// Each rank has an *arena* of device memory that all its peers map. Every area of it has a part for
// each block, and block b only ever waits for a peer's block b. Counters never restart and live in
// the arena, so a launch can be replayed.
#pragma once

#include "arithmetic.h"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 VECTOR = sizeof(Vector);
// Loads that a thread starts before it uses the first.
constexpr u32 IN_FLIGHT = 8;
constexpr u32 INLINE_MESSAGES = BATCH_WORDS * 8 / sizeof(Message);
constexpr u32 CACHED_PROGRAM_WORDS = 24 * THREADS;

struct Cursor {
    u64 offset;
    u64 pieces;
    u32 message;
};

// The moves that a cell of a direct path can make in a round.
enum class Leg { Input, Publish, Operand, Result, Share, Collect, Output, Count };

// A leg is taken while its position, plus the thread's offset, lies inside a block of data.
struct alignas(16) Route {
    u8* base;
    u64 position;
};

struct Block {
    Team team;
    Counters counters;
    Work work;
    // The work's scale factor, in every element.
    u64 factor;
    // In block 0: a later launch will tell the host that this one has finished.
    bool is_followed;
    union {
        Route routes[u32(Leg::Count)][CELLS];
        struct {
            u32 progress[MAX_LANES];
            u32 program[CACHED_PROGRAM_WORDS];
        };
        struct {
            Cursor cursors[MAX_RANKS][2];
            Message messages[INLINE_MESSAGES];
        };
        Transfer transfer;
    };
};

PER_BLOCK(Block, block)

INLINE const Team& team() { return block().team; }
INLINE const Work& work() { return block().work; }
INLINE void block_sync() { block_all(true); }
INLINE void warp_sync() { warp_all(true); }
INLINE bool is_aligned(const void* pointer) { return u64(pointer) % VECTOR == 0; }

INLINE u8* part_of(Area area, u32 rank, u32 index = block_index()) {
    return team().arenas[rank] + area.offset + index * area.bytes_per_block;
}

// The original, of which each block has a copy.
INLINE Team& team_in_arena() { return *(Team*)team().arenas[team().rank]; }

// Stops this kernel and those after it. True for the first thread to do so.
INLINE bool break_team() { return claim(&team_in_arena().broken); }

// Copies with all threads of the block, a word each.
template <class T>
INLINE void copy_words(T* to, const T* from, u32 count = 1) {
    ROLLED for (u32 i = thread_index(); i < count * sizeof(T) / 8; i += THREADS)
        ((u64*)to)[i] = ((const u64*)from)[i];
}

OUTLINED bool still_wanted(const Signature& call, Awaits what, u32 peer) {
    Status* status = team().status;
    if (load_relaxed(&status->abort)) {
        break_team();
        return false;
    }
    Signature& wait = status->waits[u32(what)][peer];
    store_relaxed(&wait.count, call.count);
    store_relaxed(&wait.fields, call.fields);
    store_release(&wait.number, call.number);
    return true;
}

// Bounds a spin by the abort flag, and tells the host about long ones.
struct Spin {
    u32 polls = 0;

    METHOD bool again(const Signature& call, Awaits what, u32 peer) {
        relax();
        return ++polls % PATIENCE != 0 || still_wanted(call, what, peer);
    }
};

// Reads up to 16 bytes at any alignment; the rest of the result is zero.
OUTLINED Vector load_ragged(const u8* from, u32 bytes) {
    if (bytes == VECTOR && is_aligned(from)) return load_streaming(from);
    Vector v{};
    if ((u64(from) | bytes) % 4 == 0) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (4 * i < bytes) v[i] = ((const u32*)from)[i];
        }
    } else {
        UNROLL for (u32 i = 0; i < VECTOR; i++) {
            if (i < bytes) v[i / 4] |= u32(from[i]) << i % 4 * 8;
        }
    }
    return v;
}

OUTLINED void store_ragged(u8* to, u32 bytes, Vector v) {
    if (bytes == VECTOR && is_aligned(to)) return store_streaming(to, v);
    if ((u64(to) | bytes) % 4 == 0) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (4 * i < bytes) ((u32*)to)[i] = v[i];
        }
    } else {
        UNROLL for (u32 i = 0; i < VECTOR; i++) {
            if (i < bytes) to[i] = v[i / 4] >> i % 4 * 8;
        }
    }
}

// Spares the commonest case a call.
INLINE Vector load_any(const u8* from, u32 bytes) {
    return bytes == VECTOR && is_aligned(from) ? load_streaming(from) : load_ragged(from, bytes);
}
INLINE void store_any(u8* to, u32 bytes, Vector v) {
    if (bytes == VECTOR && is_aligned(to)) return store_streaming(to, v);
    store_ragged(to, bytes, v);
}

// The bytes of the vector at `offset` that lie before `end`.
template <class Size>
INLINE u32 bytes_before(Size end, Size offset) {
    return offset < end ? smaller<Size>(end - offset, VECTOR) : 0;
}

INLINE Vector fold(Vector a, Vector b) { return combine(work().type, work().op, a, b); }

// What an input becomes before it is reduced.
INLINE Vector scaled(Vector v) {
    if (work().scaling == Scaling::None) return v;
    return combine(work().type, Operator::Prod, v, of_longs(block().factor, block().factor));
}

OUTLINED Vector divided_and_biased(Vector v, u64 offset, u32 bytes) {
    const Work& w = work();
    if (w.divisor)
        v = of_longs(divide(w.type, long_at(v, 0), w.divisor),
                     divide(w.type, long_at(v, 1), w.divisor));
    return w.bias ? fold(v, load_ragged(w.bias + offset, bytes)) : v;
}

// What a reduced value becomes at `offset` of this rank's output.
INLINE Vector finished(Vector v, u64 offset, u32 bytes) {
    return work().divisor || work().bias ? divided_and_biased(v, offset, bytes) : v;
}

// A vector travels as two packets, `apart` bytes apart, in which every word of data has a stamp
// beside it. The receiver polls the data itself, so neither side needs a fence.
INLINE void send_packets(u8* to, u32 apart, u32 stamp, Vector v) {
    store_packet(to, Vector{v[0], stamp, v[1], stamp});
    store_packet(to + apart, Vector{v[2], stamp, v[3], stamp});
}

INLINE bool unpack(Vector low, Vector high, u32 stamp, Vector& v) {
    v = Vector{low[0], low[2], high[0], high[2]};
    return ((low[1] ^ stamp) | (low[3] ^ stamp) | (high[1] ^ stamp) | (high[3] ^ stamp)) == 0;
}

// Gives all of this block's packets a stamp that is past. Peers may write only after a meeting.
INLINE void wipe(Area area, u32 stamp) {
    u8* packets = part_of(area, team().rank);
    ROLLED for (u32 at = thread_index() * VECTOR; at < area.bytes_per_block;
                at += THREADS * VECTOR) {
        store_packet(packets + at, Vector{0, stamp, 0, stamp});
    }
}

// A *meeting* of this block of every rank has two halves, with room for work between them. What a
// rank wrote before it arrived is visible to those that have awaited it.
INLINE void arrive(u64 meeting, bool has_written = true) {
    const Team& t = team();
    block_sync();
    ROLLED for (u32 peer = thread_index(); peer < t.ranks; peer += THREADS) {
        u64* arrival = (u64*)part_of(t.areas.arrivals, peer) + t.rank;
        if (peer == t.rank) continue;
        has_written ? store_release(arrival, meeting) : store_relaxed(arrival, meeting);
    }
}

INLINE bool await_peers(u64 meeting, bool ok) {
    const Team& t = team();
    ROLLED for (u32 peer = thread_index(); peer < t.ranks; peer += THREADS) {
        const u64* arrival = (const u64*)part_of(t.areas.arrivals, t.rank) + peer;
        for (Spin spin; ok && peer != t.rank && load_acquire(arrival) < meeting;) {
            ok = spin.again(work().signature, Awaits::Data, peer);
        }
    }
    return block_all(ok);
}
