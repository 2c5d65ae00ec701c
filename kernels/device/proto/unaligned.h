// Access to the caller's buffers, which may start and end anywhere.
#pragma once

#include "../cta.h"

INLINE bool is_aligned(const void* pointer) { return u64(pointer) % VECTOR == 0; }

// The bytes of the vector at `offset` that lie before `end`.
template <class Size>
INLINE u32 bytes_before(Size end, Size offset) {
    return offset < end ? smaller<Size>(end - offset, VECTOR) : 0;
}

template <class Unit>
INLINE Vector load_units(const u8* from, u32 bytes) {
    Vector v{};
    UNROLL for (u32 at = 0; at < VECTOR; at += sizeof(Unit)) {
        if (at < bytes) v[at / 4] |= u32(*(const Unit*)(from + at)) << at % 4 * 8;
    }
    return v;
}

template <class Unit>
INLINE void store_units(u8* to, u32 bytes, Vector v) {
    UNROLL for (u32 at = 0; at < VECTOR; at += sizeof(Unit)) {
        if (at < bytes) *(Unit*)(to + at) = v[at / 4] >> at % 4 * 8;
    }
}

// Reads up to a vector at any alignment. The rest of the result is zero.
OUTLINED Vector load_ragged(const u8* from, u32 bytes) {
    if (bytes == VECTOR && is_aligned(from)) return load_streaming(from);
    const u32 odd = u64(from) | bytes;
    return odd % 4 == 0   ? load_units<u32>(from, bytes)
           : odd % 2 == 0 ? load_units<u16>(from, bytes)
                          : load_units<u8>(from, bytes);
}

OUTLINED void store_ragged(u8* to, u32 bytes, Vector v) {
    if (bytes == VECTOR && is_aligned(to)) return store_streaming(to, v);
    const u32 odd = u64(to) | bytes;
    odd % 4 == 0   ? store_units<u32>(to, bytes, v)
    : odd % 2 == 0 ? store_units<u16>(to, bytes, v)
                   : store_units<u8>(to, bytes, v);
}

// These two spare the commonest case a call.
INLINE Vector load_any(const u8* from, u32 bytes) {
    return bytes == VECTOR && is_aligned(from) ? load_streaming(from) : load_ragged(from, bytes);
}
INLINE void store_any(u8* to, u32 bytes, Vector v) {
    if (bytes == VECTOR && is_aligned(to)) return store_streaming(to, v);
    store_ragged(to, bytes, v);
}
