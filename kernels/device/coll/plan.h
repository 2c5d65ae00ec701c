// Runs the pipeline of any plan. Each CTA runs all of it on its own passes, over FIFOs of its own.
#pragma once

#include "plan_in_order.h"
#include "plan_pipelined.h"

INLINE bool open_conn(Conn& conn, const DevConn& first) {
    static_cast<DevConn&>(conn) = fifo_of_cta(first, cta_index());
    const ConnState& state = state_of(conn);
    conn.base = conn.granted = state.count, conn.wanted = 0;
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

// `tables` is where the CTA will read them.
INLINE Plan find_tables(const u8* tables, Conn* conns) {
    const PlanWork& w = work().plan;
    const DevPlan at = *(const DevPlan*)w.tables;
    return {.header = (const DevPlan*)tables,
            .stages = (const Span*)(tables + at.stage_table),
            .ops = (const Op*)(tables + at.op_table),
            .messages = (const OpMessage*)(tables + at.message_table),
            .batches = (const Batch*)(tables + at.batch_table),
            .moves = (const Move*)(tables + at.move_table),
            .operands = (const Operand*)(tables + at.operand_table),
            .conns = conns,
            .passes = (w.passes - cta_index() + work().ctas - 1) / work().ctas};
}

OUTLINED bool run_plan() {
    const PlanWork& w = work().plan;
    const bool is_cached = w.table_bytes <= CACHED_TABLE_BYTES;
    Conn* conns = w.fifos <= CACHED_CONNS
                      ? cta().conns
                      : (Conn*)(w.scratch + u64(cta_index() + 1) * w.scratch_stride) - w.fifos;
    // Different threads take these three, so that their loads are in flight together.
    if (thread_index() == THREADS * 3 / 4)
        cta().plan = find_tables(is_cached ? (const u8*)cta().tables : w.tables, conns);
    bool ok = true;
    ROLLED for (u32 i = THREADS - 1 - thread_index(); ok && i < w.fifos; i += THREADS)
        ok = open_conn(conns[i], ((const DevConn*)(w.tables + w.table_bytes))[i]);
    if (is_cached) copy_words(cta().tables, (const u64*)w.tables, w.table_bytes / 8);
    if (!cta_all(ok)) return false;

    if (!cta_all(w.protocol == Protocol::Simple ? run_pipelined() : run_in_order())) return false;
    ROLLED for (u32 i = thread_index(); ok && i < work().plan.fifos; i += THREADS)
        ok = close_conn(plan().conns[i], plan().passes);
    return cta_all(ok);
}
