// Runs the pipeline of any plan.
//
// Each CTA runs all stages on its own passes, over FIFOs of its own. It works in rounds: the warps
// poll the stages, all threads run the moves of the ops that were ready, and the warps post those
// ops' messages. No op blocks, so a stage that waits for the network holds up no other.
#pragma once

#include "move.h"

// Most stages have one op, and a division is slow.
INLINE u32 pass_of(u32 started, Span stage) {
    return stage.count == 1 ? started : started / stage.count;
}

struct PlanRunner {
    Tables tables;
    // This CTA's.
    u32 passes;

    METHOD bool holds(After after, u32 pass) const {
        if (pass < after.lag) return true;
        const u32 needed = (pass - after.lag) * tables.stage(after.stage).count + after.ops;
        return cta().progress[after.stage] >= needed;
    }

    METHOD const Signature* signature_if_first(const Conn& conn) const {
        return conn.number == conn.base + 1 ? &work().signature : nullptr;
    }

    // Returns whether the message has arrived, or has room.
    METHOD bool poll(Conn& conn, u32 pass, u32 ordinal) const {
        const u64 number = conn.base + u64(pass) * conn.messages_per_pass + ordinal + 1;
        conn.number = number;
        conn.slot = slot_of(conn, number);
        if (conn.granted >= number) return true;
        if (conn.is_send) {
            conn.granted = read_credit(conn) + conn.depth;
        } else if (has_arrived(conn, number, signature_if_first(conn))) {
            conn.granted = number;
        }
        return conn.granted >= number;
    }

    // For a whole warp. Lists the moves of the stage's next op if it is ready. It clears `ok` after
    // an abort.
    METHOD void poll_stage(u32 index, Span stage, u32& listed, bool reports, bool& ok) const {
        const u32 started = cta().progress[index], pass = pass_of(started, stage);
        const Op& op = tables.op(stage.first + started - pass * stage.count);
        bool is_ready = true;
        ROLLED for (u32 i = lane_index(); i < op.after.count; i += WARP)
            is_ready &= holds(tables.after(op.after.first + i), pass);
        if (!warp_all(is_ready)) return;
        ROLLED for (u32 i = lane_index(); i < op.messages.count; i += WARP) {
            const OpMessage message = tables.message(op.messages.first + i);
            Conn& conn = tables.conns[message.fifo];
            if (poll(conn, pass, message.ordinal)) continue;
            is_ready = false;
            if (reports) ok &= report_wait(work().signature, Awaits::Data, conn.peer);
        }
        if (!warp_all(is_ready) || lane_index() != 0) return;

        // An op without moves takes an entry too, which shows that the round was not idle.
        const u32 entries = op.moves.count ? op.moves.count : 1;
        const u32 first = add_in_cta(&listed, entries);
        const bool fits = first + entries <= MAX_READY;
        ROLLED for (u32 i = 0; i < entries && first + i < MAX_READY; i++)
            cta().moves[first + i] = {fits && op.moves.count ? op.moves.first + i : NONE, pass};
        cta().is_running[index] = fits;
    }

    // Calls `action(conn, bytes)` for each message of the ops that this warp found ready, before
    // their moves or after them.
    template <class Action>
    METHOD void for_each_running(bool has_run, Action action) const {
        ROLLED for (u32 index = warp_index(); index < work().plan.stages; index += WARPS) {
            if (!cta().is_running[index]) continue;
            const Span stage = tables.stage(index);
            const u32 started = cta().progress[index] - has_run, pass = pass_of(started, stage);
            const Span messages = tables.op(stage.first + started - pass * stage.count).messages;
            ROLLED for (u32 i = lane_index(); i < messages.count; i += WARP) {
                const OpMessage message = tables.message(messages.first + i);
                action(tables.conns[message.fifo], message.chunks * Pass{pass}.padded_bytes());
            }
            warp_all(true);
            if (lane_index() != 0) continue;
            // No warp polls until the moves have ended, so the count may rise before they start.
            has_run ? void(cta().is_running[index] = false) : void(cta().progress[index]++);
        }
    }

    // For a finished stage. The call must see that the proxy has sent its last messages, which costs
    // a read over PCIe unless it happens while other stages wait.
    METHOD void poll_proxy(Span stage) const {
        const Span messages = tables.op(stage.first + stage.count - 1).messages;
        ROLLED for (u32 i = lane_index(); i < messages.count; i += WARP) {
            Conn& conn = tables.conns[tables.message(messages.first + i).fifo];
            if (conn.is_send && conn.is_proxied && conn.granted < conn.number + conn.depth)
                conn.granted = read_credit(conn) + conn.depth;
        }
    }
};

enum class Polled : u32 { Finished, Unfinished, Aborted };

// The three parts of a round are functions of their own, so that little stays in registers across
// the moves. What is spilled comes back from L2, since each acquire empties L1.
OUTLINED Polled poll_stages(PlanRunner runner, u32 round, bool reports) {
    bool ok = true, has_finished = true;
    ROLLED for (u32 index = warp_index(); index < work().plan.stages; index += WARPS) {
        const Span stage = runner.tables.stage(index);
        if (cta().progress[index] == runner.passes * stage.count) {
            runner.poll_proxy(stage);
        } else {
            has_finished = false;
            runner.poll_stage(index, stage, cta().ready[round % 2], reports, ok);
        }
    }
    return !warp_all(ok) ? Polled::Aborted : has_finished ? Polled::Finished : Polled::Unfinished;
}

OUTLINED void post_before_moves(PlanRunner runner) {
    runner.for_each_running(false, [&](const Conn& conn, u32 bytes) INLINED {
        if (!conn.is_send || !conn.is_ll) return;
        // LL has no fence, so the proxy waits for a signature with every message.
        post(conn, conn.number, bytes,
             conn.is_proxied ? &work().signature : runner.signature_if_first(conn));
    });
}

OUTLINED void post_after_moves(PlanRunner runner) {
    runner.for_each_running(true, [&](const Conn& conn, u32 bytes) INLINED {
        if (!conn.is_send)
            release(conn, conn.number);
        else if (!conn.is_ll)
            post(conn, conn.number, bytes, runner.signature_if_first(conn));
    });
}

INLINE bool run_rounds(PlanRunner runner) {
    IdleRounds idle;
    for (u32 round = 0;; round++) {
        const Polled polled = poll_stages(runner, round, idle.is_time_to_report());
        if (cta_all(polled == Polled::Finished)) return true;

        const u32 moves = smaller(cta().ready[round % 2], MAX_READY);
        if (thread_index() == 0) cta().ready[1 - round % 2] = 0;
        if (moves) post_before_moves(runner);
        bool ok = polled != Polled::Aborted;
        ROLLED for (u32 i = warp_index(); ok && i < moves * work().plan.warps_per_move; i += WARPS) {
            const u32 shares = work().plan.warps_per_move, entry = i >> __builtin_ctz(shares);
            const ReadyMove move = cta().moves[entry];
            // Turning the shares evens out moves whose tiles do not divide among the warps.
            if (move.index != NONE) ok = run_move(runner.tables, move, (i + entry) & (shares - 1));
        }
        if (!cta_all(ok)) return false;

        if (moves) post_after_moves(runner);
        idle.end_round(moves);
    }
}

INLINE bool open_conn(Conn& conn, const DevConn& first) {
    static_cast<DevConn&>(conn) = fifo_of_cta(first, cta_index());
    const ConnState& state = state_of(conn);
    conn.base = conn.granted = state.count;
    if (!conn.is_send) return true;
    conn.granted = (conn.index < KEPT_CREDITS ? state.credits[conn.index] : 0) + conn.depth;
    return !conn.drained || conn.index != 0 || claim_region(conn, work().signature);
}

INLINE bool close_conn(const Conn& conn, u32 passes) {
    ConnState& state = state_of(conn);
    const u64 count = conn.base + u64(passes) * conn.region_messages_per_pass;
    if (conn.is_send && conn.index < KEPT_CREDITS)
        state.credits[conn.index] = conn.granted - conn.depth;
    if (conn.index != 0) return true;
    state.count = count;
    if (!conn.is_send && conn.drained) store_relaxed(conn.drained, count);
    if (!conn.is_send || !conn.is_proxied) return true;
    state.credits[0] = count;
    return conn.granted >= count + conn.depth || await_proxy(conn, count, work().signature);
}

OUTLINED bool run_plan() {
    const PlanWork& w = work().plan;
    Tables tables{(const DevPlan*)w.tables, cta().conns};
    if (w.table_bytes <= CACHED_TABLE_BYTES) {
        copy_words(cta().tables, (const u64*)w.tables, w.table_bytes / 8);
        tables.plan = (const DevPlan*)cta().tables;
    }
    if (w.fifos > CACHED_CONNS)
        tables.conns = (Conn*)(w.scratch + u64(cta_index() + 1) * w.scratch_stride) - w.fifos;
    bool ok = true;
    // The first threads have the tables to load.
    ROLLED for (u32 i = THREADS - 1 - thread_index(); ok && i < w.fifos; i += THREADS)
        ok = open_conn(tables.conns[i], ((const DevConn*)(w.tables + w.table_bytes))[i]);
    ROLLED for (u32 i = thread_index(); i < w.stages; i += THREADS)
        cta().progress[i] = 0, cta().is_running[i] = false;
    if (thread_index() == 0) cta().ready[0] = 0;
    if (!cta_all(ok)) return false;

    const u32 passes = (w.passes - cta_index() + work().ctas - 1) / work().ctas;
    if (!run_rounds({tables, passes})) return false;
    ROLLED for (u32 i = thread_index(); ok && i < w.fifos; i += THREADS)
        ok = close_conn(tables.conns[i], passes);
    return cta_all(ok);
}
