// What every path builds on: the CTA's shared memory, bounded waits and reports to the host.
#pragma once

#include "abi.h"

constexpr u32 WARPS = THREADS / WARP;
// What a CTA moves with one instruction, and what a warp does.
constexpr u32 ROW = THREADS * VECTOR, WARP_ROW = WARP * VECTOR;
// The pieces of sends and receives that a CTA copies between two polls, at most.
constexpr u32 MAX_READY = 128;
constexpr u32 CACHED_TABLE_BYTES = 7 << 10;
// The moves and places in a step of a direct path, at most.
constexpr u32 STEP_MOVES = 2 * MAX_DIRECT_RANKS, STEP_PLACES = 5 * MAX_DIRECT_RANKS;
// The sizes of the move queue's rings.
constexpr u32 QUEUED_MOVES = 128, QUEUED_PLACES = 512, QUEUED_JOBS = 8;
static_assert(BATCH_MOVES <= QUEUED_MOVES && BATCH_OPERANDS <= QUEUED_PLACES);
static_assert(STEP_MOVES <= QUEUED_MOVES && STEP_PLACES <= QUEUED_PLACES);

// One end of a FIFO while a plan runs.
struct Conn : DevConn {
    // The last number that earlier calls used.
    u64 base;
    // Messages up to this number are known to have arrived, or to have room.
    u64 granted;
    // The scheduler polls the FIFO until this number is granted, for this stage or for NONE.
    u64 wanted;
    u32 stage;
};
static_assert(sizeof(Conn) == CONN_BYTES);

// The plan's tables and the state of its FIFOs, wherever this CTA keeps them.
struct Plan {
    const DevPlan* header;
    const Span* stages;
    const Op* ops;
    const OpMessage* messages;
    const Batch* batches;
    const Move* moves;
    const Operand* operands;
    Conn* conns;
    // This CTA's.
    u32 passes;
};

enum class PlaceKind : u8 {
    // rcx's own memory, which is aligned and padded to whole vectors.
    Padded,
    // One of the caller's buffers.
    Caller,
    // The caller's input, times the call's factor.
    Scaled,
    // A slot with LL packets or LL128 lines.
    Flagged,
};

// Where an operand of a move has its slice of the first chunk.
struct alignas(16) Place {
    u8* data;
    // From one chunk to the next.
    u64 stride;
    union {
        // In a caller's buffer, nothing from this address on is touched.
        u64 end;
        // The number of an LL128 message.
        u64 number;
        struct {
            // The flag of an LL message, and the distance between a vector's two packets.
            u32 flag, apart;
        };
    };
    // What a source is multiplied by in a sum. Only an average has another than 1.
    float weight;
    PlaceKind kind;
    // Who sends a flagged source.
    u32 peer : 24;
};

// How the chunks of a move are cut into the units that warps take. `make_grid` explains it.
struct Grid {
    u32 units, length, units_per_chunk;
    u16 chunks;
    bool is_across;
    // The logarithm of the chunks in a row.
    u8 packing;
};

// What runs the whole, aligned vectors of a move.
enum class Loop : u8 { None, Copy, SumOf2, SumOf4, SumOf8, AnyCopy, Reduce, Packets, Lines };

// A move with its addresses worked out: it reduces its sources, and writes the value to its
// targets.
struct alignas(16) QueuedMove {
    // That of its loop.
    Grid grid;
    // Those of the grid, and then those of the ragged rest.
    u32 units;
    // The sources come first, and then the targets.
    u32 first_place;
    u8 sources, targets;
    Loop loop;
    // The logarithm of the rows in a unit of its loop.
    u8 height;
    bool is_ragged, ends_batch;
    bool is_flagged, scales;
    // In each chunk.
    u32 bytes;
    // What a sum is divided by.
    float divisor;
    // Whether the caller's buffer gets the call's integer divisor and bias.
    bool finishes;
};

// An operand and a move of a direct path, as they are in round 0.
struct alignas(16) StepPlace {
    u8* data;
    PlaceKind kind;
    u8 phase;
    // Whether it is in the staging slot that an earlier step wrote.
    bool is_read;
};

struct StepMove {
    QueuedMove move;
    // The offset in its block.
    u32 start;
    u32 phase;
};

struct PhaseStart {
    u32 move, place;
};

struct Steps {
    // Of each phase, and of what follows the last.
    PhaseStart starts[4];
    StepMove moves[STEP_MOVES];
    StepPlace places[STEP_PLACES];
};

// Moves whose end the poster announces to peers: an op in one pass, or a step of a direct path.
struct Job {
    struct OfPlan {
        u32 stage, op, pass;
    };
    struct OfStep {
        u64 barrier;
        bool has_moves;
    };

    u32 end_move;
    union {
        OfPlan plan;
        OfStep step;
    };
};

// All counts only rise. One warp writes each.
struct QueueCounts {
    u32 moves, jobs, posted_jobs;
    // The moves that each worker has done its part of.
    u32 done[WARPS];
};

// What a stage of a plan runs next.
struct StageState {
    u32 op, pass;
    // How many of the op's messages are not granted yet.
    u32 missing;
    // The op is due once that stage has ended that many jobs.
    u32 after_stage, after_jobs;
    // The poster's count of the stage's own jobs that have ended.
    u32 ended;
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
    // In a timed launch: the timer at this CTA's start.
    u64 started;
    // In CTA 0: a later launch will tell the host that this one has ended.
    bool is_followed;
    bool is_aborted;
    // The entries in `pieces`. The two counts alternate, so that one can be cleared.
    u32 ready[2];
    union {
        struct {
            QueuedMove moves[QUEUED_MOVES];
            Place places[QUEUED_PLACES];
            Job jobs[QUEUED_JOBS];
            QueueCounts counts;
            union {
                Steps steps;
                struct {
                    Plan plan;
                    StageState stages[MAX_STAGES];
                    Conn conns[CACHED_CONNS];
                    u64 tables[CACHED_TABLE_BYTES / 8];
                };
            };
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
INLINE void warp_sync() { warp_all(true); }

// The original, of which each CTA has a copy.
INLINE DevComm& comm_in_arena() { return *(DevComm*)comm().arena; }

// Stops this kernel and those after it. Returns true for the first thread to do so.
INLINE bool break_comm() { return claim(&comm_in_arena().is_broken); }

template <class T>
INLINE T smaller(T a, T b) {
    return a < b ? a : b;
}

INLINE u32 whole_vectors(u32 bytes) { return bytes / VECTOR * VECTOR; }
INLINE u32 padded(u32 bytes) { return whole_vectors(bytes + VECTOR - 1); }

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

// The same for a CTA or a warp that polls many FIFOs in rounds.
struct IdleRounds {
    static constexpr u32 PERIOD = POLLS_PER_CHECK / 4;
    u32 count = 0;

    METHOD bool is_time_to_report() const { return count % PERIOD == PERIOD - 1; }

    METHOD void end_round(bool has_moved) {
        // Otherwise a slow call that waits for one peer again and again would look like a stall.
        if (has_moved && count >= PERIOD && lane_index() == 0)
            store_relaxed(&status().has_progressed, 1);
        count = has_moved ? 0 : count + 1;
        if (!has_moved) relax();
    }
};
