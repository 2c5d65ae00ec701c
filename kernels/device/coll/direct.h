// The direct paths for bulk data, as a pipeline of steps with one barrier each.
//
// In one step a CTA stages a round's data, and `lag` steps later it reduces or collects what its
// peers have staged. In a two-shot call that result is staged again, and collected after another
// `lag` steps. Data that is for one peer is pushed into that peer's staging buffer. Data that is
// for all is written once, into the rank's own, since a multiprocessor reads twice as fast as it
// writes.
//
// A step starts when all ranks have ended the one `lag` before it, so a flag travels while the step
// between runs. Each step writes the next of `2 * lag` slots. A call's last `lag` steps write none,
// and so need no barrier: the next call's first steps take their place.
#pragma once

#include "signatures.h"
#include "steps.h"

static_assert(SCHEDULER == WARPS - 1, "the warp that posts the signature also compares it");

INLINE bool pushes() { return is_two_shot() || work().slot_each; }

INLINE StepPlace input_for(const Phase& phase, u32 rank) {
    const DevWork& w = work();
    return phase.in_caller(w.input + (w.slot_each ? rank * w.bytes : 0) + part_start(rank),
                           w.scaling != Scaling::None);
}

INLINE StepPlace staged_by(const Phase& phase, u32 peer) {
    return pushes() ? phase.in_staging(comm().rank, peer, true) : phase.in_staging(peer, 0, true);
}

INLINE u8* output_from(u32 rank) {
    const bool has_blocks = !is_two_shot() && work().receives == RecvPattern::Each;
    return work().output + (has_blocks ? rank * work().bytes : 0) + part_start(rank);
}

INLINE Phase add_staging(const Phase& phase) {
    const DevWork& w = work();
    const u32 rank = comm().rank, peers = comm().ranks - 1;
    const bool is_read_by_peers = w.root != rank || w.receives == RecvPattern::Root;
    const u32 staged = pushes() ? peers : peers && is_read_by_peers;
    const bool keeps = !is_two_shot() && w.receives >= RecvPattern::Each &&
                       output_from(rank) != input_for(phase, rank).data;
    return phase.add_copies(0, w.sends == SendPattern::Nothing ? 0 : staged + keeps, false,
                            [&](u32 i, StepPlace& from, StepPlace& to) INLINED {
                                const u32 peer = pushes() && i < staged ? rank_after(i + 1) : rank;
                                from = input_for(phase, peer);
                                to = i == staged
                                         ? phase.in_caller(output_from(rank))
                                         : phase.in_staging(peer, pushes() ? rank : 0, false);
                                return part_start(peer);
                            });
}

INLINE Phase add_reduction(const Phase& phase) {
    const u32 rank = comm().rank;
    return phase.add_move(
        comm().ranks,
        [&](u32 i) INLINED { return i == rank ? input_for(phase, rank) : staged_by(phase, i); },
        is_two_shot() + (work().receives != RecvPattern::Nothing),
        [&](u32 i) INLINED {
            return i < is_two_shot() ? phase.in_staging(rank, rank, false)
                                     : phase.in_caller(output_from(rank));
        });
}

INLINE Phase add_collection(const Phase& phase) {
    const DevWork& w = work();
    const bool from_root = w.receives == RecvPattern::Root;
    const u32 count = from_root                         ? w.root != comm().rank
                      : w.receives == RecvPattern::Each ? comm().ranks - 1
                                                        : 0;
    return phase.add_copies(
        THREADS / 4, count, has_finishing(), [&](u32 i, StepPlace& from, StepPlace& to) INLINED {
            const u32 peer = from_root ? w.root : rank_after(i + 1);
            from = is_two_shot() ? phase.in_staging(peer, peer, true) : staged_by(phase, peer);
            to = phase.in_caller(output_from(peer));
            return part_start(peer);
        });
}

// Queues all steps, or the one that the work names.
OUTLINED bool schedule_direct() {
    const DevWork& w = work();
    StepQueue queue(is_two_shot() ? 3 : 2);
    const u32 lag = 1 << queue.lag_shift, staging_steps = queue.rounds + (queue.phases - 2) * lag;
    const u32 first = w.step == NONE ? 0 : w.step;
    const u32 end = smaller(w.step == NONE ? NONE : first + 1, staging_steps + lag);
    const bool has_blocks = !is_two_shot() && (w.slot_each || w.receives == RecvPattern::Each);
    const bool aligned =
        is_aligned(w.input) && is_aligned(w.output) && (!has_blocks || w.bytes % VECTOR == 0);
    u64 barrier = cta().counters.barriers;
    bool ok = true;
    ROLLED for (u32 step = first; step < end; step++) {
        const u64 number = barrier + 1 + (step > staging_steps ? step - staging_steps : 0);
        queue.write(step, number, aligned);
        if (step == lag) ok = signatures_agree();
        if (step >= lag) ok = warp_all(ok && await_ranks(number - lag, lane_index(), WARP));
        if (!ok) break;
        queue.publish();
        if (step < staging_steps) {
            queue.end_job({.end_move = 0, .step = {number, queue.step_moves > 0}});
            barrier++;
        }
    }
    if (lane_index() == 0) cta().counters.barriers = barrier;
    queue.close();
    return ok;
}

OUTLINED void post_direct() {
    run_poster([](const Job& job) INLINED {
        const u32 rank = comm().rank, ranks = comm().ranks;
        u64* flag = arrival(smaller(lane_index(), ranks - 1), rank);
        await_moves(job);
        if (job.step.has_moves) release_fence();
        ROLLED for (u32 peer = lane_index(); peer < ranks; peer += WARP) {
            if (peer >= WARP) flag = arrival(peer, rank);
            store_relaxed(flag, job.step.barrier);
        }
    });
}

OUTLINED bool run_direct() {
    Phase phase = add_staging(first_phase());
    if (is_two_shot() || work().receives == RecvPattern::Reduce) phase = add_reduction(phase);
    if (work().receives != RecvPattern::Reduce) add_collection(phase);
    return run_with_queue([]() INLINED { return schedule_direct(); },
                          []() INLINED { post_direct(); });
}
