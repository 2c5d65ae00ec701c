// The loop for all that the others leave: vectors that are short or unaligned or need finishing,
// and the rarer moves with flags. It returns NONE after an abort.
#pragma once

#include "flagged.h"

constexpr u32 RAGGED_ROWS = 2;

INLINE bool has_lines(const QueuedMove& move) {
    return move.is_flagged && work().plan.protocol == Protocol::LL128;
}

// Covers what follows the move's own grid in each chunk.
INLINE Grid ragged_grid(const QueuedMove& move) {
    const u32 length =
        has_lines(move) ? bytes_in_lines(move.bytes) : padded(move.bytes) - move.grid.length;
    return make_grid(move.grid.chunks, length, __builtin_ctz(RAGGED_ROWS));
}

// The bytes of the cell's vector that a place without flags has.
INLINE u32 room_of(const Cell& cell, const Place& place, u32 bytes) {
    const u32 in_move = cell.has_data ? bytes_before(bytes, cell.at) : 0;
    if (place.kind == PlaceKind::Padded) return in_move ? VECTOR : 0;
    return smaller(in_move, bytes_before(place.end, u64(cell.in(place))));
}

// Returns false after an abort.
INLINE bool poll_cell(const Cell& cell, const Place& place, bool is_line, Vector& v) {
    const u8* from = cell.in(place);
    for (Spin spin;;) {
        if (is_line) load_line(from, cell.is_inside, v);
        const bool has_arrived =
            !cell.is_inside ||
            (is_line ? !lacks_flag(v, place.number)
                     : unpack(load_packet(from), load_packet(from + place.apart), place.flag, v));
        if (warp_all(has_arrived)) return true;
        if (!warp_all(lane_index() != 0 || spin.again(work().signature, Awaits::Data, place.peer)))
            return false;
    }
}

template <class R>
OUTLINED u32 move_ragged(u32 index, u32 next) {
    constexpr u32 ROWS = RAGGED_ROWS;
    const QueuedMove& move = move_at(index);
    const Grid grid = ragged_grid(move);
    const bool is_line = has_lines(move);
    ROLLED for (; next < grid.units; next += WORKERS) {
        const Unit unit = unit_of<ROWS>(grid, next);
        Cell cells[ROWS];
        typename R::Partial sum[ROWS];
        UNROLL for (u32 i = 0; i < ROWS; i++)
            cells[i].locate(unit, i, is_line, move.bytes), cells[i].at += move.grid.length,
                sum[i] = R::empty();

        ROLLED for (u32 s = 0; s < move.sources; s++) {
            const Place& place = place_at(move.first_place + s);
            Vector v[ROWS] = {};
            UNROLL for (u32 i = 0; i < ROWS; i++) {
                if (place.kind == PlaceKind::Flagged) {
                    if (!poll_cell(cells[i], place, is_line, v[i])) return NONE;
                } else if (const u32 room = room_of(cells[i], place, move.bytes)) {
                    const u8* from = cells[i].in(place);
                    v[i] = room == VECTOR && is_aligned(from) ? load_shared(from)
                                                              : load_ragged(from, room);
                }
            }
            UNROLL for (u32 i = 0; i < ROWS; i++)
                R::add(sum[i], place.kind == PlaceKind::Scaled ? times_factor(v[i]) : v[i],
                       place.weight, s == 0);
        }

        Vector v[ROWS];
        UNROLL for (u32 i = 0; i < ROWS; i++) v[i] = R::narrow(sum[i], move.divisor);
        ROLLED for (u32 t = 0; t < move.targets; t++) {
            const Place& place = place_at(move.first_place + move.sources + t);
            UNROLL for (u32 i = 0; i < ROWS; i++) {
                u8* to = cells[i].in(place);
                if (place.kind == PlaceKind::Flagged && is_line) {
                    send_line(to, cells[i].is_inside, place.number, v[i]);
                } else if (place.kind == PlaceKind::Flagged) {
                    if (cells[i].is_inside) send_packets(to, place.apart, place.flag, v[i]);
                } else if (const u32 room = room_of(cells[i], place, move.bytes)) {
                    const bool finishes = move.finishes && place.kind == PlaceKind::Caller;
                    finishes ? store_finished(to, room, v[i]) : store_any(to, room, v[i]);
                }
            }
        }
    }
    return next - grid.units;
}
