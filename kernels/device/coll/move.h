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

// One move in one pass.
struct Mover {
    Tables tables;
    Move move;
    u64 offset;
    u32 bytes, padded_bytes, scratch_copy;

    METHOD u32 source(u32 i) const { return tables.operand(move.first_operand + i); }
    METHOD u32 target(u32 i) const { return source(move.sources + i); }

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
        if (w.plan.chunk_bytes * chunks == w.bytes)
            return buffer + chunk * w.plan.chunk_bytes + offset;
        const u64 in_block = chunk % chunks * w.plan.chunk_bytes + offset;
        room = in_block < w.bytes ? smaller<u64>(w.bytes - in_block, bytes) : 0;
        return buffer + chunk / chunks * w.bytes + in_block;
    }

    METHOD u8* locate(u32 operand, u32 chunk) const {
        u32 room;
        return locate(operand, chunk, room);
    }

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
    METHOD void accumulate(typename R::Partial& partial, u32 index, Vector v) const {
        if (kind_of(source(index)) == OperandKind::ScaledInput) v = R::scale(v);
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
                UNROLL for (u32 i = 0; i < ROWS; i++) accumulate<R>(partial[i], s, v[i]);
            }
            UNROLL for (u32 i = 0; i < ROWS; i++) v[i] = R::narrow(partial[i]);
            store_tile(v, chunk, at, end);
        });
    }

    // The connection, if the operand is a FIFO with the LL protocol.
    METHOD const Conn* ll_conn(u32 operand) const {
        if (!move.has_ll || kind_of(operand) != OperandKind::Fifo) return nullptr;
        const Conn* conn = tables.conns + index_of(operand);
        return conn->is_ll ? conn : nullptr;
    }

    // Loads the sources from `first` on, as many as fit. Returns false after an abort.
    METHOD bool load_vectors(Vector (&v)[SOURCES_IN_FLIGHT], u32 first, u32 chunk, u32 at) const {
        Vector high[SOURCES_IN_FLIGHT] = {};
        UNROLL for (u32 i = 0; i < SOURCES_IN_FLIGHT; i++) {
            if (first + i >= move.sources) break;
            u32 room;
            const u8* from = locate(source(first + i), chunk, room) + at;
            if (const Conn* conn = ll_conn(source(first + i))) {
                v[i] = load_packet(from), high[i] = load_packet(from + conn->slot_bytes / 2);
            } else {
                room = bytes_before(room, at);
                const bool is_whole = room == VECTOR && is_aligned(from);
                v[i] = is_whole ? load_shared(from) : load_ragged(from, room);
            }
        }
        bool ok = true;
        UNROLL for (u32 i = 0; i < SOURCES_IN_FLIGHT; i++) {
            if (!move.has_ll || first + i >= move.sources) break;
            const Conn* conn = ll_conn(source(first + i));
            if (!conn) continue;
            const u8* from = conn->slot + chunk * padded_bytes + at;
            // The header came first, so the sender is writing the rest and waits for nothing.
            for (Spin spin; ok && !unpack(v[i], high[i], conn->number, v[i]);) {
                ok = spin.again(work().signature, Awaits::Data, conn->peer);
                v[i] = load_packet(from), high[i] = load_packet(from + conn->slot_bytes / 2);
            }
        }
        return ok;
    }

    METHOD void store_vector(Vector v, u32 chunk, u32 at) const {
        ROLLED for (u32 t = 0; t < move.targets; t++) {
            u32 room;
            u8* to = locate(target(t), chunk, room) + at;
            room = bytes_before(room, at);
            if (const Conn* conn = ll_conn(target(t))) {
                send_packets(to, conn->slot_bytes / 2, conn->number, v);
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
        ROLLED for (u32 i = share * WARP_ROW + lane_index() * VECTOR; i < move.chunks << shift;
                    i += work().plan.warps_per_move * WARP_ROW) {
            const u32 chunk = i >> shift, at = start + i - (chunk << shift);
            if (at >= padded_bytes) continue;
            typename R::Partial partial{};
            ROLLED for (u32 first = 0; first < move.sources; first += SOURCES_IN_FLIGHT) {
                Vector v[SOURCES_IN_FLIGHT] = {};
                if (!load_vectors(v, first, chunk, at)) return false;
                const u32 end = smaller<u32>(first + SOURCES_IN_FLIGHT, move.sources);
                ROLLED for (u32 s = first; s < end; s++) {
                    accumulate<R>(partial, s, v[0]);
                    UNROLL for (u32 k = 1; k < SOURCES_IN_FLIGHT; k++) v[k - 1] = v[k];
                }
            }
            store_vector(R::narrow(partial), chunk, at);
        }
        return true;
    }
};

INLINE Mover mover_of(Tables tables, ReadyMove ready) {
    const Pass pass{ready.pass};
    return {tables,       tables.move(ready.index), pass.offset(),
            pass.bytes(), pass.padded_bytes(),      pass.index % WINDOW};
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
INLINE bool run_move(Tables tables, ReadyMove ready, u32 share) {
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
