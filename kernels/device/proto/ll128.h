// The LL128 protocol. Neighbouring lanes store a *line* of 128 bytes with one instruction, and the
// last of them stores the flag in place of data, which leaves 112 bytes (NCCL packs 120) but keeps
// every vector in one thread. It needs no fence, as long as a line arrives whole. Only NVLink is
// known to do that, and init tests it.
#pragma once

#include "../cta.h"

constexpr u32 LINE = (WARP < LINE_LANES ? WARP : LINE_LANES) * VECTOR, LINE_DATA = LINE - VECTOR;

INLINE bool is_flag_lane() { return lane_index() * VECTOR % LINE == LINE_DATA; }

// What this many bytes of data take in a slot.
INLINE u32 bytes_in_lines(u32 bytes) { return (bytes + LINE_DATA - 1) / LINE_DATA * LINE; }

// The flag is the message's whole number, so it never repeats.
INLINE void send_line(u8* to, bool is_active, u64 number, Vector v) {
    const Vector flag{0, 0, u32(number), u32(number >> 32)};
    store_line(to, is_active, is_flag_lane() ? flag : v);
}

INLINE bool lacks_flag(Vector v, u64 number) {
    return is_flag_lane() && (v[2] | u64(v[3]) << 32) != number;
}

// Init's test. Each warp rewrites a line in the next rank's arena, and reads its own line, which
// the rank before rewrites, until both it and the next rank have seen enough changes. It then
// counts itself in `passed`, unless it has seen a line with parts of two stores, or has run out of
// time.
OUTLINED void test_lines(LineTest* own, LineTest* next, LineTest* previous) {
    constexpr u32 CHANGES = 64, MOST_ROUNDS = 32 * POLLS_PER_CHECK + 4096;
    const u32 warp = warp_index(), at = lane_index() * VECTOR;
    const bool is_active = at < LINE;
    u32 last = 0, changes = 0;
    bool is_whole = true;
    ROLLED for (u32 round = 1; round < MOST_ROUNDS; round++) {
        store_line(next->lines[warp] + at, is_active, Vector{round, round, round, round});
        Vector v{};
        load_line(own->lines[warp] + at, is_active, v);
        const u32 least = warp_min(is_active ? v[0] : NONE);
        is_whole &= warp_all(!is_active ||
                             (v[0] == least && v[1] == least && v[2] == least && v[3] == least));
        changes += least != last, last = least;
        if (changes == CHANGES && lane_index() == 0)
            store_relaxed(previous->is_next_done + warp, 1);
        if (warp_all(changes >= CHANGES && load_relaxed(own->is_next_done + warp))) break;
        relax();
    }
    if (is_whole && changes >= CHANGES && lane_index() == 0) count_up(&own->passed, 1);
}
