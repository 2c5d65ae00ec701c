// What the host and the kernels share. kernels/src/gpu/layout.rs is its twin and says what each
// field means.
#pragma once

#include "platform.h"

constexpr u32 MAX_RANKS = 64;
constexpr u32 MAX_LANES = 1024;
constexpr u32 CELLS = 8;
constexpr u32 BATCH_WORDS = 503;
constexpr u32 FERRY_BLOCKS = 8;
constexpr u32 DOCK_DEPTH = 32;
constexpr u32 LISTINGS = 256;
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
enum class Task : u8 { Calls, Stash, Ferry };
enum class Parks : u8 { Never, AtMeeting, WhenBlocked };
enum class Direction : u64 { ToHost, ToDevice, End };
enum class Awaits : u8 { Entry, Data, Sender, Receiver };

struct Signature {
    u64 number, count, fields;
};

struct Area {
    u32 offset;
    u32 bytes_per_block;
};

struct Areas {
    Area counters, arrivals, signatures, offers, inbox, plan_flags, plan_packets, pair_flags;
    Area outbox, plan_slots, scratch, pair_slots;
};

struct Mismatch {
    u64 ready;
    u64 peer;
    Signature of_rank[MAX_RANKS];
};

struct Parked {
    u64 reason;
    u64 peer;
    Signature call;
};

struct Status {
    u64 abort;
    u64 finished;
    u64 messages_moved;
    u64 ticket;
    u64 followed;
    u64 last_zero_copy;
    Parked parked;
    Mismatch mismatch;
    Signature waits[4][MAX_RANKS];
};

struct Gate {
    u64 arrivals;
    u64 to_meeting, to_messages;
};

struct alignas(16) Listing {
    u64 addresses[CELLS][2];
    u64 stamp, start, handle[8];
};

struct Team {
    u8* arenas[MAX_RANKS];
    Status* status;
    Gate* gates;
    const Listing* listings;
    u32 rank;
    u32 ranks;
    u32 broken;
    u32 blocks_left;
    u32 blocked_message;
    u32 pair_blocks;
    u32 pair_crews;
    u32 pair_slot_bytes;
    Areas areas;
    u8* lent[CELLS][2];
};

struct Counters {
    u64 calls;
    u64 meetings;
    u64 exchanges;
    u64 messages;
    u64 wiped_at;
    u64 transfers;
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
    u32 first_dependency, dependencies;
    u32 operands, operand_stride;
};

struct Dependency {
    u32 lane, steps;
};

// Followed by `u32 lane_starts[lanes + 1]`, `Fifo[fifos]`, the steps and the dependencies.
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

struct Listed {
    u32 listing;
    u32 stamp;
    u64 offset;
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
    Listed listed[2];
    u32 blocks;
    u32 divisor;
    u32 round;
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
    u8 offers;
    u8 ends_call;
    u8 unused[6];
};

struct Message {
    u8* data;
    u64 bytes;
    Signature signature;
    u32 peer;
    u32 is_send;
};

struct Transfer {
    u8* device;
    u8* host;
    u64 stride;
    u32 bytes;
    u32 rows;
    Direction direction;
};

struct Dock {
    u64 job;
    u64 done[FERRY_BLOCKS];
    alignas(128) u64 posted;
    Transfer transfers[DOCK_DEPTH];
};

// The works come first in `items`, then the messages.
struct Batch {
    Team* team;
    Counters* counters;
    u64 ticket;
    const u64* followed;
    void* address;
    u64 job;
    u32 messages;
    u16 works;
    u16 work_blocks;
    u16 pair_blocks;
    Task task;
    Parks parks;
    u32 resumes;
    u64 items[BATCH_WORDS];
};

static_assert(sizeof(Team) == 792 && sizeof(Status) == 7784 && sizeof(Counters) == 48);
static_assert(sizeof(Program) == 60 && sizeof(Fifo) == 20 && sizeof(Step) == 48);
static_assert(sizeof(Work) == 152 && sizeof(Message) == 48 && sizeof(Batch) == 4088);
static_assert(sizeof(Gate) == 24 && sizeof(Listing) == 208 && sizeof(Dock) == 1536);
