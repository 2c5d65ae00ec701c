// What the host and the kernels share. kernels/src/gpu/layout.rs is its twin and says what each
// field means.
#pragma once

#include "platform.h"

constexpr u32 MAX_RANKS = 64;
constexpr u32 MAX_LANES = 1024;
constexpr u32 BATCH_WORDS = 508;
constexpr u32 NONE = ~0u;

enum class Type : u8 {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    BF16,
    E4M3,
    E5M2,
    E4M3Fnuz,
    E5M2Fnuz
};
enum class Operator : u8 { Sum, Prod, Max, Min };
enum class Path : u8 { Greeting, Packets, OneShot, TwoShot, Plan };
enum class Scaling : u8 { None, Immediate, Indirect };
enum class Sends : u8 { Nothing, Same, Each };
enum class Takes : u8 { Nothing, Fold, Each, Root };
enum class Awaits : u8 { Entry, Data, Sender, Receiver };

struct Signature {
    u64 number, count, fields;
};

struct Area {
    u32 offset;
    u32 bytes_per_block;
};

struct Areas {
    Area counters, arrivals, signatures, inbox, plan_flags, plan_packets, pair_flags;
    Area outbox, plan_slots, scratch, pair_slots;
};

struct Mismatch {
    u64 ready;
    u64 peer;
    Signature of_rank[MAX_RANKS];
};

struct Status {
    u64 abort;
    u64 finished;
    u64 messages_moved;
    Mismatch mismatch;
    Signature waits[4][MAX_RANKS];
};

struct Team {
    u8* arenas[MAX_RANKS];
    Status* status;
    u32 rank;
    u32 ranks;
    u32 broken;
    u32 pair_blocks;
    u32 pair_crews;
    u32 pair_slot_bytes;
    Areas areas;
};

struct Counters {
    u64 calls;
    u64 meetings;
    u64 exchanges;
    u64 messages;
    u64 wiped_at;
};

struct Fifo {
    u32 peer;
    u32 far_index;
    u32 first_chunk;
    u32 width;
    u32 messages_per_pass;
};

struct Step {
    u32 chunks;
    u32 source, operand, target;
    u32 from, from_ordinal;
    u32 to, to_ordinal;
    u32 after_lane, after_steps;
};

// Followed by `u32 lane_starts[lanes + 1]`, `Fifo[fifos]` and the steps.
struct Program {
    u32 words;
    u32 lanes;
    u32 fifos;
    u32 depth;
    u32 most_messages;
    u32 chunks_per_block;
    u32 input_chunks, output_chunks;
    u32 staged_input, staged_output;
    u32 preloads_output;
    u32 scratch_chunks, slot_chunks, flags;
    u32 packets;
};

struct Work {
    const u8* input;
    u8* output;
    const u8* bias;
    u64 factor;
    u64 bytes;
    Signature signature;
    const Program* program;
    u64 chunk_bytes;
    u64 unstaged_bytes;
    u32 blocks;
    u32 divisor;
    u16 root;
    u16 crews;
    u8 slice_shift;
    Path path;
    Sends sends;
    Takes takes;
    Type type;
    Operator op;
    Scaling scaling;
    u8 slot_each;
    u8 unused[4];
};

struct Message {
    u8* data;
    u64 bytes;
    Signature signature;
    u32 peer;
    u32 is_send;
};

// The works come first in `items`, then the messages.
struct Batch {
    Team* team;
    Counters* counters;
    u16 works;
    u16 messages;
    u32 work_blocks;
    u64 items[BATCH_WORDS];
};

static_assert(sizeof(Team) == 632 && sizeof(Status) == 7720 && sizeof(Counters) == 40);
static_assert(sizeof(Program) == 60 && sizeof(Fifo) == 20 && sizeof(Step) == 40);
static_assert(sizeof(Work) == 112 && sizeof(Message) == 48 && sizeof(Batch) == 4088);
