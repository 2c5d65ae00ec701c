// The kernel: one launch carries out one communicator's part of a group.

#include "coll/direct.h"
#include "coll/direct_ll.h"
#include "coll/p2p.h"
#include "coll/plan.h"
#include "coll/zero_copy.h"
#include "poison.h"
#include "time_sliced.h"

INLINE u64 factor_in_every_element() {
    const u32 bits = element_bits(work().data_type);
    u64 factor = work().factor;
    if (work().scaling == Scaling::Indirect)
        factor = long_at(load_ragged((const u8*)factor, bits / 8), 0);
    factor &= ~0ull >> (64 - bits);
    ROLLED for (u32 filled = bits; filled < 64; filled *= 2) factor |= factor << filled;
    return factor;
}

INLINE bool run_bulk_direct() {
    const Verdict verdict = work().is_registered ? exchange_addrs() : Verdict::Declined;
    if (verdict == Verdict::Declined) return run_direct();
    return verdict == Verdict::Agreed && run_zero_copy();
}

INLINE bool run_work() {
    if (work().scaling != Scaling::None) {
        if (thread_index() == 0) cta().factor = factor_in_every_element();
        cta_sync();
    }
    if (work().path == Path::Plan) return run_plan();
    if (work().step == NONE || work().step == 0) post_signature();
    const bool ok = work().path <= Path::TwoShotLL ? run_direct_ll() : run_bulk_direct();
    if (thread_index() == 0 && work().ends_call) cta().counters.calls++;
    return ok;
}

INLINE bool is_followed(const KernelArgs& args) {
    if (!args.followed || cta_index() != 0) return false;
    const u64 run = load_relaxed(args.followed);
    return u32(args.launch_seq) - u32(run) < u32(run >> 32);
}

// Returns a bit for each work that this CTA did not finish.
INLINE u32 run_works(const KernelArgs& args) {
    const u32 count = args.works;
    ROLLED for (u32 i = 0; i < count; i++) {
        if (i > 0) cta_sync(), copy_words(&cta().work, (const DevWork*)args.items + i);
        cta_sync();
        // This reads host memory, so it is left to a warp that the smallest calls do not need.
        if (i == 0 && thread_index() == POSTER * WARP) cta().is_followed = is_followed(args);
        if (cta().is_aborted || comm().is_broken || (cta_index() < work().ctas && !run_work()))
            return (1u << count) - (1u << i);
        if (cta_index() == 0 && thread_index() == 0 && work().ends_call && !cta().is_followed)
            store_relaxed(&status().finished, work().signature.number);
    }
    return 0;
}

// The queues and the messages, which follow each other.
struct P2pItems {
    const u64* words;
    u32 queues;

    METHOD const Message* messages() const {
        return (const Message*)((const Queue*)words + queues);
    }
};

INLINE u32 run_messages(const KernelArgs& args, P2pItems items, u32 words) {
    if (!args.spilled) {
        copy_words(cta().items, items.words, words);
        items.words = cta().items;
    }
    cta_sync();
    const u32 index = cta_index() - args.work_ctas;
    if (cta().is_aborted || comm().is_broken ||
        !run_p2p((const Queue*)items.words, args.queues, index, args.p2p_ctas, args.self_copies,
                 args.suspends == Suspends::WhenBlocked, args.resumes))
        return MESSAGES_FAILED;
    if (index == 0 && thread_index() == 0) store_relaxed(&status().has_progressed, 1);
    return 0;
}

OUTLINED void record_timing(u64 group) {
    const u64 ended = read_timer();
    const u32 number = count_up(&comm_in_arena().timed_launches, 1);
    Timing& timing = ((Timings*)comm().timings)->slots[number % TIMING_SLOTS];
    store_relaxed(&timing.version, number);
    release_fence();
    store_relaxed(&timing.group, group);
    store_relaxed(&timing.started, cta().started);
    store_relaxed(&timing.ended, ended);
    store_release(&timing.version, 1ull << 32 | number);
}

// The last CTA to get here speaks for the launch.
INLINE void end_launch(const KernelArgs& args, const Message* messages, u32 failed_works) {
    // The count of ended CTAs carries these too, so that the last needs no further load.
    constexpr u32 FOLLOWED = 1 << 10, ABORTED = 1 << 11, FAILED = 1 << 21;
    const u32 ctas = args.work_ctas + args.p2p_ctas;
    const bool is_forked = args.task == Task::ForkedMessages;
    DevComm& shared = comm_in_arena();
    u32 tally = 1 + cta().is_followed * FOLLOWED + cta().is_aborted * ABORTED;
    tally += !!failed_works * FAILED;
    if (thread_index() == 0 && failed_works) set_bits(&shared.failed_works[is_forked], failed_works);
    if (thread_index() == 0 && ctas > 1) tally = count_up(&shared.ended_ctas[is_forked], tally);
    const bool is_last = thread_index() == 0 && tally % FOLLOWED == ctas;

    if (!cta_all(!is_last || tally < FAILED)) {
        // The stream must not go on before the error shows, or while the host holds it.
        while (is_last && !load_relaxed(&status().abort)) relax();
        // The host does not wait for a launch that began after the abort.
        const bool has_begun = !cta_all(!is_last || tally % FAILED / ABORTED == ctas);
        const u32 failed = has_begun ? set_bits(&shared.failed_works[is_forked], 0) : 0;
        ROLLED for (u32 i = 0; i < args.works; i++) {
            if (failed >> i & 1) poison(((const DevWork*)args.items)[i]);
        }
        ROLLED for (u32 i = 0; failed & MESSAGES_FAILED && i < args.messages; i++)
            poison(messages[i]);
        cta_sync();
        if (is_last) shared.failed_works[is_forked] = 0, fence();
    }
    if (!is_last) return;
    shared.ended_ctas[is_forked] = 0;
    if (comm().wait_flags && !is_forked)
        end_time_sliced_launch(args.suspends, messages, tally >= FAILED);
    if (args.ends_call && tally < FAILED) store_relaxed(&status().finished, args.ends_call);
    if (args.timed_group && tally < FAILED) record_timing(args.timed_group);
    add_to_pair(&shared.running_ctas, -u64(ctas));
    if (args.launch_seq && !(tally & FOLLOWED)) {
        release_in_gpu();
        store_relaxed(&status().launch_seq, args.launch_seq);
    }
}

KERNEL void rcx_kernel(IN_PLACE const KernelArgs args) {
    if (args.works) copy_words(&cta().work, (const DevWork*)args.items);
    if (thread_index() == 0) cta().is_followed = false;
    await_earlier_kernels();
    if (args.task == Task::Spill)
        return copy_words((u64*)args.spilled, args.items, args.item_words);
    if (args.task == Task::Probe) {
        ROLLED for (u32 i = 2 * thread_index(); i < args.item_words; i += 2 * THREADS)
            store_release((u64*)args.items[i], load_acquire((const u64*)args.items[i + 1]));
        return;
    }
    if (args.task == Task::TestLines)
        return test_lines((LineTest*)args.items[0], (LineTest*)args.items[1], (LineTest*)args.items[2]);

    DevComm* original = (DevComm*)args.comm;
    const bool runs_works = cta_index() < args.work_ctas;
    Counters* counters = (Counters*)args.counters + cta_index();
    if (thread_index() == THREADS / 2 - 1)
        cta().is_aborted = add_to_pair(&original->running_ctas, 1) >> 32;
    if (args.timed_group && thread_index() == 0) cta().started = read_timer();
    copy_words(&cta().comm, original);
    if (runs_works && thread_index() == THREADS - 1) cta().counters = *counters;

    const u32 work_words = args.works * sizeof(DevWork) / 8;
    const P2pItems items{args.spilled ? (const u64*)args.spilled : args.items + work_words,
                         args.queues};
    const u32 failed_works = runs_works ? run_works(args)
                                        : run_messages(args, items, args.item_words - work_words);
    cta_sync();
    if (runs_works && thread_index() == 0) *counters = cta().counters;
    end_launch(args, items.messages(), failed_works);
}
