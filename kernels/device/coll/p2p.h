// Sends and receives, on CTAs of their own so that they overlap a group's collectives.
//
// A CTA works in rounds: a thread polls each FIFO, all threads copy the
// pieces that were ready, and the pollers post them. So the warps go wherever there is data.
//
// The data of a message with a ticket never passes through the kernel, which only announces it to
// the proxy and waits for its end. runtime/src/proxy/large.rs has the rest.
#pragma once

#include "../proto/conn.h"
#include "../proto/unaligned.h"

// Copies every `shares`th tile with one warp.
OUTLINED void copy_piece(u8* to, const u8* from, u32 bytes, u32 share, u32 shares) {
    constexpr u32 TILE = TILE_ROWS * WARP_ROW;
    const u32 whole = is_aligned(to) && is_aligned(from) ? bytes / VECTOR * VECTOR : 0;
    const u32 own = lane_index() * VECTOR;
    ROLLED for (u32 at = share * TILE + own; at < whole; at += shares * TILE) {
        Vector v[TILE_ROWS] = {};
        UNROLL for (u32 i = 0; i < TILE_ROWS; i++) {
            if (at + i * WARP_ROW < whole) v[i] = load_shared(from + at + i * WARP_ROW);
        }
        UNROLL for (u32 i = 0; i < TILE_ROWS; i++) {
            if (at + i * WARP_ROW < whole) store_cached(to + at + i * WARP_ROW, v[i]);
        }
    }
    // Slots are aligned and padded, so only the caller's side is ever taken apart.
    ROLLED for (u32 at = whole + share * WARP_ROW + own; at < bytes; at += shares * WARP_ROW) {
        const u32 part = bytes_before(bytes, at);
        store_any(to + at, part, load_any(from + at, part));
    }
}

struct P2p {
    const Queue* queues;
    const Message* messages;
    u32 queue_count;
    // This CTA among those for messages.
    u32 index, ctas;

    // Calls `action(queue, fifo)` for the FIFOs that this thread polls, until it returns false.
    // Neighbouring ones go to different warps, whose polls do not wait for each other.
    template <class Action>
    METHOD void for_each_fifo(Action action) const {
        ROLLED for (u32 i = lane_index() * WARPS + warp_index(); i < queue_count * MAX_P2P_FIFOS;
                    i += THREADS) {
            const Queue& queue = queues[i % queue_count];
            const u32 fifo = i / queue_count;
            const bool is_own = fifo < queue.fifos && (queue.first_cta + fifo) % ctas == index;
            if (is_own && !action(queue, fifo)) return;
        }
    }

    // Points the state at the first message from `next` on that has a piece for this FIFO.
    METHOD void seek(ConnState& state, const Queue& queue, u32 fifo, u32 next) const {
        const auto start = [&] { return u64(fifo) * messages[next].piece_bytes; };
        while (next < queue.end_message && fifo > 0 && start() >= messages[next].bytes) next++;
        state.message = next;
        state.offset = next < queue.end_message ? start() : 0;
    }

    METHOD bool open() const {
        bool ok = true;
        for_each_fifo([&](const Queue& queue, u32 fifo) INLINED {
            const DevConn conn = fifo_of_cta(queue.conn, fifo);
            seek(state_of(conn), queue, fifo, queue.first_message);
            const bool claims = conn.is_send && conn.drained;
            return ok = !claims || claim_region(conn, messages[queue.first_message].signature);
        });
        return ok;
    }

    METHOD static const Signature* signature_if_first(const Message& message, u32 fifo,
                                                      u64 offset) {
        const bool is_first = offset == u64(fifo) * message.piece_bytes;
        return is_first && message.part != Part::Data ? &message.signature : nullptr;
    }

    METHOD static u64 bytes_in_queue(const Message& message) {
        return message.part == Part::Announcement ? 0 : message.bytes;
    }

    // Returns whether the FIFO can move its next piece, and describes that.
    METHOD static bool poll(const DevConn& conn, u32 fifo, const Message& message, Piece& piece) {
        ConnState& state = state_of(conn);
        const u64 number = state.count + 1, offset = state.offset;
        const u32 bytes = smaller<u64>(bytes_in_queue(message) - offset, message.piece_bytes);
        u8 *slot = slot_of(conn, number), *data = message.data + offset;
        piece = conn.is_send ? Piece{slot, data, bytes} : Piece{data, slot, bytes};
        if (!conn.is_send)
            return has_arrived(conn, number, signature_if_first(message, fifo, offset));
        if (state.credits[0] + conn.depth < number) state.credits[0] = read_credit(conn);
        return state.credits[0] + conn.depth >= number;
    }

    METHOD void end_piece(const Queue& queue, u32 fifo, u32 bytes) const {
        const DevConn conn = fifo_of_cta(queue.conn, fifo);
        ConnState& state = state_of(conn);
        const u32 current = state.message;
        const Message& message = messages[current];
        const u64 number = ++state.count, offset = state.offset;
        state.offset = offset + u64(queue.fifos) * message.piece_bytes;
        if (state.offset >= bytes_in_queue(message)) seek(state, queue, fifo, current + 1);
        if (message.part == Part::Announcement) {
            store_relaxed(&header_of(conn, number).announcement,
                          message.bytes << TICKET_BITS | message.ticket);
            if (message.ticket) state.zero_copy_bytes += message.bytes;
        }
        if (conn.is_send) {
            post(conn, number, bytes, signature_if_first(message, fifo, offset));
        } else if (message.part == Part::Announcement) {
            store_release(conn.released, number);
        } else {
            release(conn, number);
            if (conn.drained) store_relaxed(conn.drained, number);
        }
        if (conn.wake_flag) store_release(conn.wake_flag, 1);
    }

    // Returns false after an abort. One that `suspends` ends instead of waiting.
    METHOD bool run_rounds(bool suspends) const {
        IdleRounds idle;
        for (u32 round = 0;; round++) {
            u32& listed = cta().ready[round % 2];
            bool ok = true, has_finished = true;
            const Queue* running = nullptr;
            u32 running_fifo = 0;
            u64 blocked = 0;
            Piece piece{};
            for_each_fifo([&](const Queue& queue, u32 fifo) INLINED {
                const DevConn conn = fifo_of_cta(queue.conn, fifo);
                const u32 current = state_of(conn).message;
                if (current == queue.end_message) return true;
                has_finished = false;
                if (!poll(conn, fifo, messages[current], piece)) {
                    const Awaits what = conn.is_send ? Awaits::Receiver : Awaits::Sender;
                    if (idle.is_time_to_report())
                        ok &= report_wait(messages[current].signature, what, conn.peer);
                    blocked = u64(conn.peer) << 32 | (current + 1);
                    return true;
                }
                const u32 entry = add_in_cta(&listed, 1);
                if (entry < MAX_READY)
                    cta().pieces[entry] = piece, running = &queue, running_fifo = fifo;
                return false;
            });
            if (cta_all(has_finished)) return true;

            const u32 pieces = smaller(listed, MAX_READY);
            if (thread_index() == 0) cta().ready[1 - round % 2] = 0;
            if (!pieces && suspends) {
                if (blocked) store_relaxed(&comm_in_arena().blocked_message, blocked);
                return true;
            }
            ROLLED for (u32 i = 0; i < pieces; i++) {
                const Piece it = cta().pieces[i];
                const u32 share = (warp_index() + i) % WARPS;
                if (share * WARP_ROW < it.bytes) copy_piece(it.to, it.from, it.bytes, share, WARPS);
            }
            if (!cta_all(ok)) return false;
            if (running) end_piece(*running, running_fifo, piece.bytes);
            idle.end_round(pieces);
        }
    }

    // The stream must not go on while an adapter uses the program's buffers.
    METHOD bool await_zero_copies(const Queue& queue) const {
        const Message* last = nullptr;
        ROLLED for (u32 i = queue.first_message; i < queue.end_message; i++) {
            if (messages[i].ticket) last = messages + i;
        }
        const DevConn& conn = queue.conn;
        const Awaits what = conn.is_send ? Awaits::Receiver : Awaits::Sender;
        for (Spin spin; last && load_acquire(conn.released + 1) < state_of(conn).zero_copy_bytes;) {
            if (!spin.again(last->signature, what, conn.peer)) return false;
        }
        return true;
    }

    METHOD bool close() const {
        bool ok = true;
        for_each_fifo([&](const Queue& queue, u32 fifo) INLINED {
            if (!queue.conn.is_proxied) return true;
            if (!await_zero_copies(queue)) return ok = false;
            if (!queue.conn.is_send) return true;
            const DevConn conn = fifo_of_cta(queue.conn, fifo);
            ConnState& state = state_of(conn);
            if (state.credits[0] == state.count) return true;
            state.credits[0] = state.count;
            return ok = await_proxy(conn, state.count, messages[queue.end_message - 1].signature);
        });
        return ok;
    }

    METHOD void copy_within_rank(u32 pairs) const {
        constexpr u32 PIECE = 4 * TILE_ROWS * ROW;
        ROLLED for (const Message* pair = messages; pair < messages + 2 * pairs; pair += 2) {
            ROLLED for (u64 at = u64(index) * PIECE; at < pair->bytes; at += u64(ctas) * PIECE) {
                const u32 bytes = smaller<u64>(pair->bytes - at, PIECE);
                copy_piece(pair[0].data + at, pair[1].data + at, bytes, warp_index(), WARPS);
            }
        }
    }
};

// One that `resumes` goes on where the launch before it was suspended.
OUTLINED bool run_p2p(const Queue* queues, u32 count, u32 index, u32 ctas, u32 self_copies,
                      bool suspends, bool resumes) {
    const P2p p2p{queues, (const Message*)(queues + count), count, index, ctas};
    if (thread_index() == 0) cta().ready[0] = 0;
    if (!cta_all(resumes || p2p.open())) return false;
    if (!resumes) p2p.copy_within_rank(self_copies);
    return p2p.run_rounds(suspends) && cta_all(p2p.close());
}
