// The LL protocol. A vector travels as two *packets*, in which every word of data has a flag beside
// it. The receiver polls the data itself, so neither side needs a fence.
#pragma once

#include "../cta.h"

INLINE void send_packets(u8* to, u32 apart, u32 flag, Vector v) {
    store_packet(to, Vector{v[0], flag, v[1], flag});
    store_packet(to + apart, Vector{v[2], flag, v[3], flag});
}

// Returns whether all of the vector has arrived.
INLINE bool unpack(Vector low, Vector high, u32 flag, Vector& v) {
    v = Vector{low[0], low[2], high[0], high[2]};
    return ((low[1] ^ flag) | (low[3] ^ flag) | (high[1] ^ flag) | (high[3] ^ flag)) == 0;
}

// Gives every `step`th packet a flag that is past, so that none is taken for new after a wrap.
INLINE void clear_flags(u8* packets, u32 first, u32 step, u32 bytes, u32 flag) {
    ROLLED for (u32 at = first * VECTOR; at < bytes; at += step * VECTOR)
        store_packet(packets + at, Vector{0, flag, 0, flag});
}

// A signature takes three packets.
INLINE void send_signature(u8* to, u32 flag, const Signature& call) {
    store_packet(to, Vector{u32(call.number), flag, u32(call.number >> 32), flag});
    store_packet(to + VECTOR, Vector{u32(call.count), flag, u32(call.count >> 32), flag});
    store_packet(to + 2 * VECTOR, Vector{u32(call.fields), flag, u32(call.fields >> 32), flag});
}

struct SignaturePackets {
    Vector packets[3];

    METHOD void load(const u8* from) {
        UNROLL for (u32 i = 0; i < 3; i++) packets[i] = load_packet(from + i * VECTOR);
    }

    // Returns whether all of it has arrived.
    METHOD bool unpack(u32 flag, Signature& call) const {
        u64 words[3];
        bool has_arrived = true;
        UNROLL for (u32 i = 0; i < 3; i++) {
            words[i] = packets[i][0] | u64(packets[i][2]) << 32;
            has_arrived &= packets[i][1] == flag && packets[i][3] == flag;
        }
        call = {words[0], words[1], words[2]};
        return has_arrived;
    }
};
