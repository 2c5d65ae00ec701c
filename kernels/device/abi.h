// Generated from kernels/src/gpu/abi, which explains every field, by
// UPDATE_ABI=1 cargo test -p rcx-kernels --test abi_header

#pragma once

#include "platform.h"

constexpr static const u32 VECTOR = 16;

constexpr static const u32 TILE_ROWS = 8;

constexpr static const u32 MAX_DIRECT_RANKS = 64;

constexpr static const u32 MAX_ZERO_COPY_RANKS = 8;

constexpr static const u32 DIRECT_LAG = 2;

constexpr static const u32 NONE = 4294967295;

constexpr static const u32 ITEM_WORDS = 500;

constexpr static const u32 MAILBOX_BYTES = 64;

constexpr static const u32 REG_ENTRIES = 256;

constexpr static const u32 MAX_P2P_FIFOS = 8;

constexpr static const u32 KEPT_CREDITS = 3;

constexpr static const u32 TICKET_BITS = 16;

constexpr static const u32 MAX_STAGES = 32;

constexpr static const u32 WINDOW = 4;

constexpr static const u32 INTERLEAVED = 2;

constexpr static const u32 BATCH_MOVES = 64;

constexpr static const u32 BATCH_OPERANDS = 128;

constexpr static const u32 CACHED_CONNS = 112;

constexpr static const u32 CONN_BYTES = 120;

constexpr static const u32 KIND_SHIFT = 29;

constexpr static const u32 LINE_LANES = 8;

constexpr static const u32 WAIT_SLOTS = 64;

constexpr static const u32 TIMING_SLOTS = 16384;

enum class DataType : u8 {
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
  F8E4M3,
  F8E5M2,
  F8E4M3Fnuz,
  F8E5M2Fnuz,
};

enum class Awaits : u8 {
  Entry,
  Data,
  Sender,
  Receiver,
};

enum class Protocol : u32 {
  Simple,
  LL,
  LL128,
};

enum class Path : u8 {
  OneShotLL,
  TwoShotLL,
  OneShot,
  TwoShot,
  Plan,
};

enum class SendPattern : u8 {
  Nothing,
  Same,
  Each,
};

enum class RecvPattern : u8 {
  Nothing,
  Reduce,
  Each,
  Root,
};

enum class Operator : u8 {
  Sum,
  Prod,
  Max,
  Min,
};

enum class Scaling : u8 {
  None,
  Immediate,
  Indirect,
};

enum class Task : u8 {
  Calls,
  ForkedMessages,
  Spill,
  Probe,
  TestLines,
};

enum class Suspends : u8 {
  Never,
  AtBarrier,
  WhenBlocked,
};

enum class Part : u8 {
  Whole,
  Announcement,
  Data,
};

enum class OperandKind : u32 {
  Input,
  ScaledInput,
  Output,
  Scratch,
  Fifo,
};

struct Span {
  u32 first;
  u32 count;
};

struct Batch {
  Span moves;
  Span operands;
};

struct ConnState {
  u64 count;
  u64 cleared_at;
  u64 credits[KEPT_CREDITS];
  u64 offset;
  u32 message;
  u32 layout;
  u64 zero_copy_bytes;
};

struct Counters {
  u64 calls;
  u64 barriers;
  u64 ll_calls;
};

struct Area {
  u32 offset;
  u32 bytes_per_cta;
};

struct Areas {
  Area counters;
  Area arrivals;
  Area signatures;
  Area reg_addrs;
  Area ll_buf;
  Area staging_buf;
};

struct DevComm {
  u32 running_ctas;
  u32 is_aborted;
  BytePtr arena;
  BytePtr arenas[MAX_DIRECT_RANKS];
  BytePtr status;
  BytePtr wait_flags;
  BytePtr reg_entries;
  BytePtr timings;
  u32 rank;
  u32 ranks;
  u32 is_broken;
  u32 ended_ctas[2];
  u32 failed_works[2];
  u32 timed_launches;
  u64 blocked_message;
  Areas areas;
  BytePtr peer_reg_addrs[MAX_ZERO_COPY_RANKS][2];
};

struct DevPlan {
  u32 stage_table;
  u32 op_table;
  u32 message_table;
  u32 batch_table;
  u32 move_table;
  u32 operand_table;
  u32 stages;
  u32 ops;
  u32 moves;
  u32 operands;
  u32 chunks_per_block;
  u32 scratch_chunks;
};

struct Signature {
  u64 number;
  u64 count;
  u64 fields;
};

struct PlanWork {
  BytePtr tables;
  BytePtr scratch;
  u64 chunk_bytes;
  u64 aligned_bytes;
  u32 table_bytes;
  u32 fifos;
  u32 scratch_stride;
  u32 slice_bytes;
  u32 passes;
  Protocol protocol;
};

struct RegRef {
  u32 entry;
  u32 generation;
  u64 offset;
};

struct DevWork {
  BytePtr input;
  BytePtr output;
  BytePtr bias;
  u64 factor;
  u64 bytes;
  Signature signature;
  PlanWork plan;
  RegRef registered[2];
  u64 output_bytes;
  u32 kept_block;
  u32 ctas;
  u32 divisor;
  u32 step;
  u32 rounds;
  u32 part_bytes;
  float input_weight;
  float sum_divisor;
  u32 root;
  bool averages;
  Path path;
  SendPattern sends;
  RecvPattern receives;
  DataType data_type;
  Operator op;
  Scaling scaling;
  bool slot_each;
  bool is_registered;
  bool ends_call;
  u8 poison;
  u8 padding;
};

struct KernelArgs {
  BytePtr comm;
  BytePtr counters;
  u64 launch_seq;
  WordPtr followed;
  u64 ends_call;
  u64 timed_group;
  BytePtr spilled;
  u32 item_words;
  u32 queues;
  u32 messages;
  u32 self_copies;
  u16 works;
  u16 work_ctas;
  u16 p2p_ctas;
  Task task;
  Suspends suspends;
  u64 resumes;
  MaybeUninit<u64> items[ITEM_WORDS];
};

struct LineTest {
  u8 lines[16][128];
  u64 is_next_done[16];
  u32 passed;
};

struct Message {
  BytePtr data;
  u64 bytes;
  Signature signature;
  u32 piece_bytes;
  u8 poison;
  Part part;
  u16 ticket;
};

struct Move {
  float divisor;
  u32 first_operand;
  u16 chunks;
  u8 sources;
  u8 targets;
  bool is_flagged;
  bool scales;
  bool finishes;
  u8 padding;
};

struct Op {
  Span messages;
  Span batches;
};

struct OpMessage {
  u32 fifo;
  u32 ordinal;
  u32 chunks;
};

struct Operand {
  u32 kind_and_index;
  u32 chunk;
  u32 ordinal;
  float weight;
};

struct DevConn {
  BytePtr slots;
  BytePtr headers;
  WordPtr released;
  WordPtr drained;
  BytePtr state;
  WordPtr wake_flag;
  u32 stride;
  u32 peer;
  u32 slot_bytes;
  u32 depth;
  u32 layout;
  u32 flagged_bytes;
  u32 messages_per_pass;
  u32 region_messages_per_pass;
  u32 index;
  bool is_send;
  bool is_ll;
  bool is_proxied;
  u8 padding;
};

struct Queue {
  DevConn conn;
  u32 fifos;
  u32 first_cta;
  u32 first_message;
  u32 end_message;
};

struct RegAddrs {
  u64 barrier;
  u64 count;
  u64 fields;
  BytePtr input;
  BytePtr output;
  u64 lookup;
};

struct RegEntry {
  AtomicU64 addresses[MAX_ZERO_COPY_RANKS][2];
  AtomicU64 generation;
  u64 padding;
};

struct SlotHeader {
  AtomicU64 signature[6];
  AtomicU64 bytes;
  AtomicU64 announcement;
};

struct Wait {
  AtomicU64 call[3];
  AtomicU64 peer;
};

struct Mismatch {
  AtomicU64 is_ready;
  AtomicU64 peer;
  AtomicU64 ours[3];
  AtomicU64 theirs[3];
};

struct Status {
  AtomicU64 abort;
  AtomicU64 finished;
  AtomicU64 has_progressed;
  AtomicU64 launch_seq;
  AtomicU64 followed;
  AtomicU64 last_zero_copy;
  AtomicU64 suspend_reason;
  Wait suspended;
  Mismatch mismatch;
  Wait waits[4][WAIT_SLOTS];
};

struct StreamWaitFlags {
  AtomicU64 arrivals;
  AtomicU64 after_barrier;
  AtomicU64 after_messages;
};

struct Timing {
  AtomicU64 version;
  AtomicU64 group;
  AtomicU64 started;
  AtomicU64 ended;
};

struct Timings {
  Timing slots[TIMING_SLOTS];
};

constexpr static const DataType DataType_ALL[14] = { DataType::I8, DataType::U8, DataType::I32, DataType::U32, DataType::I64, DataType::U64, DataType::F16, DataType::F32, DataType::F64, DataType::BF16, DataType::F8E4M3, DataType::F8E5M2, DataType::F8E4M3Fnuz, DataType::F8E5M2Fnuz, };
