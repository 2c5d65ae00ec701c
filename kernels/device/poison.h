// Fills the float outputs of failed calls with NaN, so that nothing takes them for results.
//
// The last CTA of the launch does it, when no other can write a partial result over it any more.
#pragma once

#include "proto/unaligned.h"

// The bit for a launch's messages among those for its works.
constexpr u32 MESSAGES_FAILED = 1u << 31;

OUTLINED void fill(u8* to, u64 bytes, u32 byte) {
    const u32 word = byte * 0x01010101;
    ROLLED for (u64 at = thread_index() * VECTOR; byte && at < bytes; at += ROW)
        store_any(to + at, bytes_before(bytes, at), Vector{word, word, word, word});
}

INLINE void poison(const DevWork& work) {
    if (!work.ends_call) return;
    const u64 kept = work.kept_block == NONE ? work.output_bytes : work.kept_block * work.bytes;
    const u64 rest = smaller(kept + work.bytes, work.output_bytes);
    fill(work.output, kept, work.poison);
    fill(work.output + rest, work.output_bytes - rest, work.poison);
}

INLINE void poison(const Message& message) { fill(message.data, message.bytes, message.poison); }
