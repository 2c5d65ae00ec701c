// The loop for whole, aligned vectors of which some travel as LL packets or LL128 lines. It polls
// them as it reads them, and returns NONE after an abort.
#pragma once

#include "../proto/ll.h"
#include "../proto/ll128.h"
#include "units.h"

constexpr u32 FLAGGED_SOURCES = 8;

constexpr u32 flagged_rows(bool copies, bool has_lines) {
    return (copies ? 2 : 1) * (has_lines ? 2 : 1);
}

// A thread's vector in one row. With lines, threads are laid out as in a flagged slot.
struct Cell {
    u32 chunk;
    // The offset in a flagged slot's chunk, and in any other place's.
    u32 in_slot, at;
    // A flag lane is inside, but has no data.
    bool is_inside, has_data;

    METHOD void locate(const Unit& unit, u32 row, bool has_lines, u32 bytes) {
        chunk = unit.chunk + row * unit.chunk_step, in_slot = unit.at + row * unit.at_step;
        at = has_lines ? in_slot - in_slot / LINE * VECTOR : in_slot;
        is_inside = int(row) < unit.rows;
        has_data = is_inside && (!has_lines || (at < bytes && !is_flag_lane()));
    }

    METHOD u8* in(const Place& place) const {
        return place.data + chunk * place.stride +
               (place.kind == PlaceKind::Flagged ? in_slot : at);
    }
};

template <class R, bool LINES>
OUTLINED u32 move_flagged(u32 index, u32 next) {
    constexpr u32 SOURCES = R::COPIES ? 1 : FLAGGED_SOURCES, ROWS = flagged_rows(R::COPIES, LINES);
    const QueuedMove move = move_at(index);
    const u32 sources = R::COPIES ? 1 : move.sources;
    ROLLED for (; next < move.grid.units; next += WORKERS) {
        const Unit unit = unit_of<ROWS>(move.grid, next);
        Cell cells[ROWS];
        UNROLL for (u32 i = 0; i < ROWS; i++) cells[i].locate(unit, i, LINES, move.bytes);

        typename R::Partial sum[ROWS];
        for (Spin spin;;) {
            Vector v[SOURCES][ROWS] = {}, high[SOURCES][ROWS] = {};
            UNROLL for (u32 s = 0; s < SOURCES; s++) {
                if (s == sources) break;
                const Place place = place_at(move.first_place + s);
                const bool is_flagged = place.kind == PlaceKind::Flagged;
                UNROLL for (u32 i = 0; i < ROWS; i++) {
                    const u8* from = cells[i].in(place);
                    if (LINES && is_flagged) load_line(from, cells[i].is_inside, v[s][i]);
                    if (LINES && !is_flagged && cells[i].has_data) v[s][i] = load_shared(from);
                    if (!LINES && cells[i].is_inside) v[s][i] = load_packet(from);
                    if (!LINES && cells[i].is_inside && is_flagged)
                        high[s][i] = load_packet(from + place.apart);
                }
            }
            u32 awaited = NONE;
            UNROLL for (u32 i = 0; i < ROWS; i++) sum[i] = R::empty();
            UNROLL for (u32 s = 0; s < SOURCES; s++) {
                if (s == sources) break;
                const Place& place = place_at(move.first_place + s);
                const bool is_flagged = place.kind == PlaceKind::Flagged;
                UNROLL for (u32 i = 0; i < ROWS; i++) {
                    Vector data = v[s][i];
                    const bool is_missing = LINES ? lacks_flag(data, place.number)
                                                  : !unpack(v[s][i], high[s][i], place.flag, data);
                    if (is_flagged && is_missing && cells[i].is_inside) awaited = place.peer;
                    R::add(sum[i], is_flagged ? data : v[s][i], place.weight, s == 0);
                }
            }
            if ((awaited = warp_min(awaited)) == NONE) break;
            if (!warp_all(lane_index() != 0 || spin.again(work().signature, Awaits::Data, awaited)))
                return NONE;
        }

        Vector v[ROWS];
        UNROLL for (u32 i = 0; i < ROWS; i++) v[i] = R::narrow(sum[i], 1);
        ROLLED for (u32 t = 0; t < move.targets; t++) {
            const Place place = place_at(move.first_place + sources + t);
            UNROLL for (u32 i = 0; i < ROWS; i++) {
                u8* to = cells[i].in(place);
                if (place.kind != PlaceKind::Flagged) {
                    if (cells[i].has_data) store_cached(to, v[i]);
                } else if (LINES) {
                    send_line(to, cells[i].is_inside, place.number, v[i]);
                } else if (cells[i].is_inside) {
                    send_packets(to, place.apart, place.flag, v[i]);
                }
            }
        }
    }
    return next - move.grid.units;
}
