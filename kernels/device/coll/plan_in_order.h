// Runs a plan with the LL or LL128 protocol: op after op and pass after pass, with a barrier of the
// CTA between two ops.
//
// The workers poll the data itself, so a hop costs one crossing of the link, with no header and no
// fence. Only a call's first message on each FIFO has a header, for its signature. While they run
// an op, the scheduler's warp begins the next one's messages, and the poster's ends the last one's.
#pragma once

#include "plan_ops.h"

// Returns false after an abort, or if it would have to wait and may not.
INLINE bool await_grant(Conn& conn, u64 number, bool waits) {
    for (Spin spin; conn.granted < number;) {
        poll(conn, number);
        if (conn.granted < number &&
            !(waits && spin.again(work().signature, Awaits::Data, conn.peer)))
            return false;
    }
    return true;
}

// Returns whether the op can start. It may be repeated.
OUTLINED bool begin_messages(u32 op, u32 pass_index, bool waits) {
    const Pass pass(pass_index);
    bool ok = true;
    for_each_message(op, [&](Conn& conn, OpMessage message) INLINED {
        const u64 number = pass.number(conn, message.ordinal);
        if (conn.is_send || !conn.is_ll) ok = ok && await_grant(conn, number, waits);
        // LL has no fence, so the proxy waits for a signature with every message.
        if (ok && conn.is_send && conn.is_ll && (conn.is_proxied || number == conn.base + 1))
            sign(conn, number, &work().signature),
                post_header(conn, number, pass.message_bytes(message));
    });
    return ok;
}

// It runs beside the moves, whose data would never arrive after a mismatch.
OUTLINED bool compare_first_messages(u32 op) {
    bool ok = true;
    for_each_message(op, [&](Conn& conn, OpMessage message) INLINED {
        if (message.ordinal == 0) ok = ok && await_grant(conn, conn.base + 1, true);
    });
    return warp_all(ok);
}

OUTLINED void end_messages(u32 op, u32 pass_index) {
    const Pass pass(pass_index);
    for_each_message(op, [&](Conn& conn, OpMessage message) INLINED {
        const u64 number = pass.number(conn, message.ordinal);
        if (!conn.is_send)
            release(conn, number);
        else if (!conn.is_ll)
            post(conn, number, pass.message_bytes(message), signature_if_first(conn, number));
    });
}

// For the workers, which write it to the start of the queue.
OUTLINED void queue_batch(Batch batch, u32 pass_index) {
    constexpr u32 STEP = WORKERS * WARP;
    const Pass pass(pass_index);
    pass.queue_places(batch, 0, thread_index(), STEP);
    pass.queue_moves(batch, 0, 0, STEP - 1 - thread_index(), STEP);
}

OUTLINED bool run_moves(u32 first, u32 end) {
    u32 unit = warp_index();
    ROLLED for (u32 i = first; i < end && unit != NONE; i++) unit = run_move(i, unit);
    return unit != NONE;
}

// Most plans fit the queue whole, and have all of a pass's addresses worked out at once.
INLINE bool fits_queue() {
    return plan().header->moves <= QUEUED_MOVES && plan().header->operands <= QUEUED_PLACES;
}

// `has_begun` says whether the op's messages have begun, and afterwards whether the next op's have.
INLINE bool run_op(u32 op, u32 pass, bool& has_begun) {
    const u32 warp = warp_index();
    if (!has_begun && !cta_all(warp != SCHEDULER || begin_messages(op, pass, true))) return false;
    ROLLED for (u32 index = 0; index < plan().ops[op].batches.count; index++) {
        const Batch& batch = plan().batches[plan().ops[op].batches.first + index];
        const u32 first = fits_queue() ? batch.moves.first : 0;
        if (!fits_queue()) {
            if (warp < WORKERS) queue_batch(batch, pass);
            cta_sync();
        }
        bool ok = true, can_go_on = true;
        if (warp < WORKERS) {
            ok = run_moves(first, first + batch.moves.count);
        } else if (warp == SCHEDULER) {
            can_go_on = op + 1 < plan().header->ops && begin_messages(op + 1, pass, false);
            warp_sync();
            ok = pass > 0 || compare_first_messages(op);
        }
        has_begun = cta_all(ok && can_go_on);
        if (!has_begun && !cta_all(ok)) return false;
    }
    if (warp == POSTER) end_messages(op, pass);
    return true;
}

OUTLINED bool run_in_order() {
    ROLLED for (u32 pass = 0; pass < plan().passes; pass++) {
        if (fits_queue() && warp_index() < WORKERS)
            queue_batch({{0, plan().header->moves}, {0, plan().header->operands}}, pass);
        bool has_begun = false;
        ROLLED for (u32 op = 0; op < plan().header->ops; op++) {
            if (!run_op(op, pass, has_begun)) return false;
        }
    }
    return true;
}
