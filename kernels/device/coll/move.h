// Runs one move of a plan: it receives or loads its sources, reduces them, and stores or sends the
// value. Send, receive, receive-reduce-send and their many-peer forms are all this one primitive.
//
// Whole, aligned vectors go in tiles, with eight loads in flight for each thread. The rest, and all
// that involves the LL protocol, goes a vector at a time, with several sources' loads in flight.
#pragma once

#include "../proto/conn.h"
#include "../reduce/reducers.h"

constexpr u32 SOURCES_IN_FLIGHT = 4;

// The plan's tables and the state of its FIFOs, wherever this CTA keeps them.
struct Tables {
    const DevPlan* plan;
    Conn* conns;

    template <class T>
    METHOD const T& entry(u32 table, u32 index) const {
        return ((const T*)((const u8*)plan + table))[index];
    }
    METHOD Span stage(u32 index) const { return entry<Span>(plan->stage_table, index); }
    METHOD const Op& op(u32 index) const { return entry<Op>(plan->op_table, index); }
    METHOD After after(u32 index) const { return entry<After>(plan->after_table, index); }
    METHOD OpMessage message(u32 index) const {
        return entry<OpMessage>(plan->message_table, index);
    }
    METHOD Move move(u32 index) const { return entry<Move>(plan->move_table, index); }
    METHOD u32 operand(u32 index) const { return entry<u32>(plan->operand_table, index); }
};

// One of this CTA's passes.
struct Pass {
    u32 index;

    // Where its slice starts in each chunk.
    METHOD u64 offset() const {
        return (u64(index) * work().ctas + cta_index()) * work().plan.slice_bytes;
    }
    METHOD u32 bytes() const {
        return smaller<u64>(work().plan.chunk_bytes - offset(), work().plan.slice_bytes);
    }
    // From one chunk to the next in a message.
    METHOD u32 padded_bytes() const { return (bytes() + VECTOR - 1) / VECTOR * VECTOR; }
};

INLINE OperandKind kind_of(u32 operand) { return OperandKind(operand >> KIND_SHIFT); }
INLINE u32 index_of(u32 operand) { return operand % (1 << KIND_SHIFT); }

OUTLINED Place locate_operand(Tables tables, ReadyMove ready, u32 index, u32 chunk);

// One move in one pass.
struct Mover {
    Tables tables;
    ReadyMove ready;
    Move move;
    u64 offset;
    u32 bytes, padded_bytes, scratch_copy;

    METHOD u32 source(u32 i) const { return tables.operand(move.first_operand + i); }
    METHOD u32 target(u32 i) const { return source(move.sources + i); }

    METHOD bool has_equal_chunks() const {
        return work().plan.chunk_bytes * tables.plan->chunks_per_block == work().bytes;
    }

    // The slice of a chunk. `room` gets its bytes, which the end of a block may cut short.
    METHOD u8* locate(u32 operand, u32 chunk, u32& room) const {
        const DevWork& w = work();
        const OperandKind kind = kind_of(operand);
        room = padded_bytes;
        if (kind == OperandKind::Fifo)
            return tables.conns[index_of(operand)].slot + chunk * padded_bytes;
        chunk += index_of(operand);
        if (kind == OperandKind::Scratch) {
            const u32 earlier = scratch_copy * tables.plan->scratch_chunks + chunk;
            return w.plan.scratch + u64(cta_index()) * w.plan.scratch_stride +
                   earlier * w.plan.slice_bytes;
        }
        u8* buffer = kind == OperandKind::Output ? w.output : w.input;
        const u32 chunks = tables.plan->chunks_per_block;
        room = bytes;
        if (has_equal_chunks()) return buffer + chunk * w.plan.chunk_bytes + offset;
        const u64 in_block = chunk % chunks * w.plan.chunk_bytes + offset;
        room = in_block < w.bytes ? smaller<u64>(w.bytes - in_block, bytes) : 0;
        return buffer + chunk / chunks * w.bytes + in_block;
    }

    METHOD u8* locate(u32 operand, u32 chunk) const {
        u32 room;
        return locate(operand, chunk, room);
    }

    // `index` counts the sources and then the targets.
    METHOD Place find_place(u32 index, u32 chunk) const {
        Place it{nullptr, 0, source(index)};
        it.data = locate(it.operand, chunk, it.room);
        if (kind_of(it.operand) == OperandKind::Fifo && conn_of(it).is_ll) it.room = NONE;
        return it;
    }

    // Finding a place takes about a hundred instructions, which would be most of a short move's time
    // if each thread found all. So the lanes of a warp find one each.
    METHOD void cache_places() const {
        const u32 count = smaller<u32>(move.sources + move.targets, CACHED_PLACES);
        ROLLED for (u32 i = lane_index(); i < count; i += WARP)
            cta().places[warp_index()][i] = find_place(i, 0);
        warp_all(true);
    }

    METHOD Place place(u32 index, u32 chunk) const {
        const PlanWork& w = work().plan;
        if (index >= CACHED_PLACES || (chunk && !has_equal_chunks()))
            return locate_operand(tables, ready, index, chunk);
        Place it = cta().places[warp_index()][index];
        if (chunk == 0) return it;
        const OperandKind kind = kind_of(it.operand);
        it.data += chunk * (kind == OperandKind::Fifo      ? padded_bytes
                            : kind == OperandKind::Scratch ? w.slice_bytes
                                                           : w.chunk_bytes);
        return it;
    }

    METHOD const Conn& conn_of(const Place& it) const { return tables.conns[index_of(it.operand)]; }

    // `end` and `at`, the thread's first vector, count from the start of the slice.
    template <u32 ROWS>
    METHOD void load_tile(Vector (&v)[ROWS], u32 operand, u32 chunk, u32 at, u32 end) const {
        const u8* from = locate(operand, chunk) + at;
        UNROLL for (u32 i = 0; i < ROWS; i++) {
            v[i] = at + i * WARP_ROW < end ? load_shared(from + i * WARP_ROW) : Vector{};
        }
    }

    template <u32 ROWS>
    METHOD void store_tile(const Vector (&v)[ROWS], u32 chunk, u32 at, u32 end) const {
        ROLLED for (u32 t = 0; t < move.targets; t++) {
            u8* to = locate(target(t), chunk) + at;
            UNROLL for (u32 i = 0; i < ROWS; i++) {
                if (at + i * WARP_ROW < end) store_cached(to + i * WARP_ROW, v[i]);
            }
        }
    }

    // Calls `action(chunk, at)` for this warp's tiles in the first `end` bytes of each chunk.
    template <u32 ROWS, class Action>
    METHOD void for_each_tile(u32 share, u32 end, Action action) const {
        const u32 tiles = (end + ROWS * WARP_ROW - 1) / (ROWS * WARP_ROW);
        ROLLED for (u32 i = share; i < tiles * move.chunks; i += work().plan.warps_per_move) {
            const u32 chunk = move.chunks == 1 ? 0 : i / tiles;
            action(chunk, (i - chunk * tiles) * ROWS * WARP_ROW + lane_index() * VECTOR);
        }
    }

    METHOD void copy_tiles(u32 share, u32 end) const {
        for_each_tile<TILE_ROWS>(share, end, [&](u32 chunk, u32 at) INLINED {
            Vector v[TILE_ROWS];
            load_tile(v, source(0), chunk, at, end);
            store_tile(v, chunk, at, end);
        });
    }

    // Adds source `index`, whose value is `v`.
    template <class R>
    METHOD void accumulate(typename R::Partial& partial, u32 index, Vector v, bool is_scaled) const {
        if (is_scaled) v = R::scale(v);
        if (index > 1 && tables.plan->rounds_each) partial = R::widen(R::narrow(partial));
        partial = index == 0 ? R::widen(v) : R::combine(partial, R::widen(v));
    }

    template <class R>
    METHOD void reduce_tiles(u32 share, u32 end) const {
        constexpr u32 ROWS = TILE_ROWS / 2;
        for_each_tile<ROWS>(share, end, [&](u32 chunk, u32 at) INLINED {
            typename R::Partial partial[ROWS] = {};
            Vector v[ROWS], next[ROWS];
            load_tile(next, source(0), chunk, at, end);
            ROLLED for (u32 s = 0; s < move.sources; s++) {
                UNROLL for (u32 i = 0; i < ROWS; i++) v[i] = next[i];
                if (s + 1 < move.sources) load_tile(next, source(s + 1), chunk, at, end);
                const bool is_scaled = kind_of(source(s)) == OperandKind::ScaledInput;
                UNROLL for (u32 i = 0; i < ROWS; i++) accumulate<R>(partial[i], s, v[i], is_scaled);
            }
            UNROLL for (u32 i = 0; i < ROWS; i++) v[i] = R::narrow(partial[i]);
            store_tile(v, chunk, at, end);
        });
    }

    // Loads the sources from `first` on, as many as fit, and sets a bit of `scaled` for each that is
    // to be scaled. Returns false after an abort.
    METHOD bool load_vectors(Vector (&v)[SOURCES_IN_FLIGHT], u32& scaled, u32 first, u32 chunk,
                             u32 at) const {
        Vector high[SOURCES_IN_FLIGHT] = {};
        u32 in_packets = 0;
        UNROLL for (u32 i = 0; i < SOURCES_IN_FLIGHT; i++) {
            if (first + i >= move.sources) break;
            const Place it = place(first + i, chunk);
            const u8* from = it.data + at;
            scaled |= u32(kind_of(it.operand) == OperandKind::ScaledInput) << i;
            if (it.room == NONE) {
                v[i] = load_packet(from), high[i] = load_packet(from + conn_of(it).slot_bytes / 2);
                in_packets |= 1 << i;
            } else {
                const u32 room = bytes_before(it.room, at);
                const bool is_whole = room == VECTOR && is_aligned(from);
                v[i] = is_whole ? load_shared(from) : load_ragged(from, room);
            }
        }
        bool ok = true;
        UNROLL for (u32 i = 0; i < SOURCES_IN_FLIGHT; i++) {
            if (!(in_packets >> i & 1)) continue;
            static_assert(CACHED_PLACES >= MAX_SOURCES);
            const Conn& conn = conn_of(cta().places[warp_index()][first + i]);
            // The header came first, so the sender is writing the rest and waits for nothing.
            for (Spin spin; ok && !unpack(v[i], high[i], conn.number, v[i]);) {
                ok = spin.again(work().signature, Awaits::Data, conn.peer);
                const u8* from = conn.slot + chunk * padded_bytes + at;
                v[i] = load_packet(from), high[i] = load_packet(from + conn.slot_bytes / 2);
            }
        }
        return ok;
    }

    METHOD void store_vector(Vector v, u32 chunk, u32 at) const {
        ROLLED for (u32 t = 0; t < move.targets; t++) {
            const Place it = place(move.sources + t, chunk);
            u8* to = it.data + at;
            const u32 room = bytes_before(it.room, at);
            if (it.room == NONE) {
                send_packets(to, conn_of(it).slot_bytes / 2, conn_of(it).number, v);
            } else if (move.finishes) {
                store_ragged(to, room, finished(v, to - work().output, room));
            } else {
                room == VECTOR && is_aligned(to) ? store_cached(to, v) : store_ragged(to, room, v);
            }
        }
    }

    METHOD bool only_copies() const {
        return move.sources == 1 && kind_of(source(0)) != OperandKind::ScaledInput;
    }

    // Moves this warp's share of what lies from `start` on in each chunk. Short chunks are packed,
    // so that a message of many still fills the warp.
    template <class R>
    METHOD bool move_vectors(u32 share, u32 start) const {
        const u32 length = padded_bytes - start;
        const u32 shift = length <= VECTOR ? 4 : 32 - __builtin_clz(length - 1);
        if (share * WARP_ROW >= move.chunks << shift) return true;
        cache_places();
        bool ok = true;
        ROLLED for (u32 i = share * WARP_ROW + lane_index() * VECTOR; ok && i < move.chunks << shift;
                    i += work().plan.warps_per_move * WARP_ROW) {
            const u32 chunk = i >> shift, at = start + i - (chunk << shift);
            if (at >= padded_bytes) continue;
            typename R::Partial partial{};
            ROLLED for (u32 first = 0; ok && first < move.sources; first += SOURCES_IN_FLIGHT) {
                Vector v[SOURCES_IN_FLIGHT] = {};
                u32 scaled = 0;
                ok = load_vectors(v, scaled, first, chunk, at);
                const u32 end = smaller<u32>(first + SOURCES_IN_FLIGHT, move.sources);
                ROLLED for (u32 s = first; s < end; s++, scaled >>= 1) {
                    accumulate<R>(partial, s, v[0], scaled & 1);
                    UNROLL for (u32 k = 1; k < SOURCES_IN_FLIGHT; k++) v[k - 1] = v[k];
                }
            }
            if (ok) store_vector(R::narrow(partial), chunk, at);
        }
        // No lane may cache the next move's places while another still reads these.
        return warp_all(ok);
    }
};

INLINE Mover mover_of(Tables tables, ReadyMove ready) {
    const Pass pass{ready.pass};
    const Move move = tables.move(ready.index);
    return {tables, ready, move, pass.offset(), pass.bytes(), pass.padded_bytes(), pass.index % WINDOW};
}

OUTLINED Place locate_operand(Tables tables, ReadyMove ready, u32 index, u32 chunk) {
    return mover_of(tables, ready).find_place(index, chunk);
}

// Each loop is a function of its own, so that it has all registers to itself.
OUTLINED void copy_tiles(Tables tables, ReadyMove ready, u32 share, u32 end) {
    mover_of(tables, ready).copy_tiles(share, end);
}

template <class R>
OUTLINED void reduce_tiles(Tables tables, ReadyMove ready, u32 share, u32 end) {
    mover_of(tables, ready).reduce_tiles<R>(share, end);
}

template <class R>
OUTLINED bool move_vectors(Tables tables, ReadyMove ready, u32 share, u32 start) {
    return mover_of(tables, ready).move_vectors<R>(share, start);
}

// Runs one warp's share of a move. Returns false after an abort.
OUTLINED bool run_move(Tables tables, ReadyMove ready, u32 share) {
    const Mover mover = mover_of(tables, ready);
    const u64 aligned = work().plan.aligned_bytes;
    u32 tiled = aligned > mover.offset ? smaller<u64>(aligned - mover.offset, mover.bytes) : 0;
    // Where each thread has two vectors at most, tiles would only leave warps idle.
    const bool is_short = tiled * mover.move.chunks <= 2 * WARP_ROW * work().plan.warps_per_move;
    if (is_short || tiled < WARP_ROW || mover.move.has_ll || mover.move.finishes) {
        tiled = 0;
    } else if (mover.only_copies()) {
        copy_tiles(tables, ready, share, tiled);
    } else {
        with_reducer([&]<class R>(R) INLINED { reduce_tiles<R>(tables, ready, share, tiled); });
    }
    if (tiled == mover.bytes) return true;
    // A copy must keep every bit, which widening and narrowing would not do for NaN.
    if (mover.only_copies()) return move_vectors<AnyReducer>(tables, ready, share, tiled);
    return with_reducer(
        [&]<class R>(R) INLINED { return move_vectors<R>(tables, ready, share, tiled); });
}
