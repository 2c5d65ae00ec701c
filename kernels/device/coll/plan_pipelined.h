// Runs a plan with the Simple protocol, through the move queue.
//
// The scheduler polls every FIFO that a stage needs next, and queues the ops that are ready. No op
// blocks, so a stage that waits for the network holds up no other.
#pragma once

#include "plan_ops.h"

// Whether only messages could keep the stage's next op from running.
INLINE bool is_due(const StageState& state) {
    return load_in_cta(&cta().stages[state.after_stage].ended) >= state.after_jobs;
}

// Makes this the stage's next op, and has its FIFOs polled.
INLINE void set_next(u32 stage, u32 op, u32 pass_index) {
    StageState& state = cta().stages[stage];
    warp_sync();
    if (pass_index >= plan().passes) {
        if (lane_index() == 0) state.after_jobs = NONE;
        return;
    }
    const Pass pass(pass_index);
    for_each_message(plan().stages[stage].first + op, [&](Conn& conn, OpMessage message) INLINED {
        conn.wanted = pass.number(conn, message.ordinal), conn.stage = stage;
        if (conn.granted < conn.wanted) add_in_cta(&state.missing, 1);
    });
    if (lane_index() != 0) return;
    // The first op of all waits for a copy of the scratch buffer, which the last op frees.
    const bool is_first = stage == 0 && op == 0;
    const u32 before = op > 0 ? stage : (is_first ? plan().header->stages : stage) - 1;
    const u32 ops = plan().stages[before].count;
    u32 jobs = pass.position(ops, (op > 0 ? op : ops) - 1) + 1;
    if (is_first && plan().header->scratch_chunks && pass_index >= WINDOW)
        jobs = Pass(pass_index - WINDOW).position(ops, ops - 1) + 1;
    else if (is_first)
        jobs = 0;
    state.op = op;
    state.pass = pass_index;
    state.after_stage = before;
    state.after_jobs = jobs;
}

// Returns false after an abort.
INLINE bool poll_fifos(bool reports) {
    bool ok = true;
    ROLLED for (u32 i = lane_index(); i < work().plan.fifos; i += WARP) {
        Conn& conn = plan().conns[i];
        if (conn.granted >= conn.wanted) continue;
        poll(conn, conn.wanted);
        if (conn.stage == NONE) continue;
        if (conn.granted >= conn.wanted)
            add_in_cta(&cta().stages[conn.stage].missing, -1);
        else if (reports && is_due(cta().stages[conn.stage]))
            ok &= report_wait(work().signature, Awaits::Data, conn.peer);
    }
    return warp_all(ok);
}

struct Choice {
    u32 stage;
    bool is_ready;
};

// Returns the last stage that is ready, since it frees slots for the others. Failing that it
// returns the one that is likeliest to be next: the last that is due, or else any that has not
// finished.
INLINE Choice choose_stage() {
    u32 best = NONE;
    warp_sync();
    ROLLED for (u32 stage = lane_index(); stage < plan().header->stages; stage += WARP) {
        const StageState& state = cta().stages[stage];
        if (state.after_jobs == NONE) continue;
        const u32 rank = !is_due(state) ? 2 * MAX_STAGES + stage
                                        : (state.missing ? MAX_STAGES : 0) + MAX_STAGES - 1 - stage;
        best = smaller(best, rank);
    }
    best = warp_min(best);
    if (best == NONE) return {NONE, false};
    return {best < 2 * MAX_STAGES ? MAX_STAGES - 1 - best % MAX_STAGES : best % MAX_STAGES,
            best < MAX_STAGES};
}

struct PlanQueue : MoveQueue {
    // The stage whose next op has its first batch written, but not published.
    u32 written = NONE;

    METHOD static const Op& next_op(u32 stage) {
        return plan().ops[plan().stages[stage].first + cta().stages[stage].op];
    }

    METHOD void write(u32 stage, u32 batch_in_op) {
        const Batch batch = plan().batches[next_op(stage).batches.first + batch_in_op];
        const Pass pass(cta().stages[stage].pass);
        reserve(batch.moves.count, batch.operands.count);
        pass.queue_places(batch, places, lane_index(), WARP);
        pass.queue_moves(batch, moves, places, lane_index(), WARP);
        written = stage;
    }

    // Ends the job of a stage's next op, and moves the stage on.
    METHOD void advance(u32 stage) {
        const Span ops = plan().stages[stage];
        const u32 op = cta().stages[stage].op;
        const Pass pass(cta().stages[stage].pass);
        end_job({.end_move = 0, .plan = {stage, ops.first + op, pass.index}});
        written = NONE;

        const bool ends_group = pass.index + 1 == pass.group_start + pass.group_size;
        const bool has_more_ops = op + 1 < ops.count;
        const u32 next_pass = ends_group && has_more_ops ? pass.group_start : pass.index + 1;
        set_next(stage, !ends_group ? op : has_more_ops ? op + 1 : 0, next_pass);
        if (next_pass < plan().passes) return;
        // The call must see that the proxy has sent its last messages, which costs a read over PCIe
        // unless it happens while other stages wait.
        for_each_message(ops.first + op, [&](Conn& conn, OpMessage) INLINED {
            if (conn.is_send && conn.is_proxied) conn.wanted += conn.depth, conn.stage = NONE;
        });
    }
};

OUTLINED bool schedule_plan() {
    PlanQueue queue;
    bool ok = true;
    for (IdleRounds idle; ok;) {
        const auto [stage, is_ready] = choose_stage();
        if (stage == NONE) break;
        // Once a poll has brought nothing, it writes the op that is likely to come next.
        const u32 batches = is_ready ? queue.next_op(stage).batches.count : idle.count > 0;
        ROLLED for (u32 batch = 0; batch < batches; batch++) {
            if (batch > 0 || queue.written != stage) queue.write(stage, batch);
            const Batch& it = plan().batches[queue.next_op(stage).batches.first + batch];
            if (is_ready) queue.publish(it.moves.count, it.operands.count);
        }
        idle.end_round(is_ready);
        if (is_ready)
            queue.advance(stage);
        else
            ok = poll_fifos(idle.is_time_to_report());
    }
    queue.close();
    return ok;
}

// A flag that ends a message.
struct Signal {
    u64* flag;
    u64 value;
    bool is_send;
};

INLINE Signal signal_of(const Pass& pass, u32 message_index) {
    const OpMessage message = plan().messages[message_index];
    const Conn& conn = plan().conns[message.fifo];
    const u64 number = pass.number(conn, message.ordinal);
    if (!conn.is_send) return {conn.released, number, false};
    sign(conn, number, signature_if_first(conn, number));
    return {&header_of(conn, number).bytes, header_word(number, pass.message_bytes(message)), true};
}

OUTLINED void post_plan() {
    run_poster([](const Job& job) INLINED {
        const Pass pass(job.plan.pass);
        const Span messages = plan().ops[job.plan.op].messages;
        ROLLED for (u32 first = 0; first == 0 || first < messages.count; first += WARP) {
            const u32 i = first + lane_index();
            const Signal signal =
                i < messages.count ? signal_of(pass, messages.first + i) : Signal{};
            await_moves(job);
            u32& ended = cta().stages[job.plan.stage].ended;
            if (i == 0) store_in_cta(&ended, ended + 1);
            // The CTA has used all that it loaded from a slot, so only a send needs the fence.
            if (signal.flag && !signal.is_send) store_relaxed(signal.flag, signal.value);
            if (signal.is_send) release_fence(), store_relaxed(signal.flag, signal.value);
        }
    });
}

INLINE bool run_pipelined() {
    ROLLED for (u32 stage = warp_index(); stage < plan().header->stages; stage += WARPS) {
        if (lane_index() == 0) cta().stages[stage] = {};
        set_next(stage, 0, 0);
    }
    return run_with_queue([]() INLINED { return schedule_plan(); }, []() INLINED { post_plan(); });
}
