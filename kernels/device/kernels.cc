// The kernel: one launch carries out one communicator's part of a group.

#include "direct.h"
#include "ferry.h"
#include "gates.h"
#include "packets.h"
#include "pairs.h"
#include "plan.h"
#include "zero_copy.h"

INLINE u64 factor_in_every_element() {
    const u32 bits = element_bits(work().type);
    u64 factor = work().factor;
    if (work().scaling == Scaling::Indirect)
        factor = long_at(load_ragged((const u8*)factor, bits / 8), 0);
    factor &= ~0ull >> (64 - bits);
    ROLLED for (u32 filled = bits; filled < 64; filled *= 2) factor |= factor << filled;
    return factor;
}

INLINE bool run_rounds() {
    const Verdict verdict = work().offers ? exchange_offers() : Verdict::Declined;
    if (verdict == Verdict::Declined) return run_direct();
    return verdict == Verdict::Agreed && run_zero_copy();
}

// One that `parks` goes on in the next launch.
INLINE bool run_work(bool parks) {
    if (work().scaling != Scaling::None) {
        if (thread_index() == 0) block().factor = factor_in_every_element();
        block_sync();
    }
    if (work().round == NONE || work().round == 0) post_signature();
    bool ok;
    switch (work().path) {
    case Path::Packets: ok = run_packets(); break;
    case Path::Greeting: ok = block_all(parks || signatures_agree()); break;
    case Path::Plan: ok = run_plan(); break;
    default: ok = run_rounds();
    }
    if (thread_index() == 0 && !parks) block().counters.calls++;
    return ok;
}

INLINE void run_works(const Work* works, u32 count, bool parks) {
    ROLLED for (u32 i = 0; i < count; i++) {
        copy_words(&block().work, works + i);
        block_sync();
        if (team().broken || (block_index() < work().blocks && !run_work(parks))) return;
        if (block_index() == 0 && thread_index() == 0 && work().ends_call && !block().is_followed)
            store_relaxed(&team().status->finished, work().signature.number);
        block_sync();
    }
}

INLINE bool is_followed(const Batch& batch) {
    if (!batch.followed || block_index() != 0) return false;
    const u64 run = load_relaxed(batch.followed);
    return u32(batch.ticket) - u32(run) < u32(run >> 32);
}

// For one thread of each block. The last to get here speaks for the launch.
INLINE void end_launch(const Batch& batch, const Message* messages) {
    constexpr u32 FOLLOWED = 1 << 16;
    const u32 blocks = batch.work_blocks + batch.pair_blocks;
    u32* left = &team_in_arena().blocks_left;
    u32 tally = 1 + (block().is_followed ? FOLLOWED : 0);
    if (blocks > 1) {
        tally = count_up(left, tally);
        if (tally % FOLLOWED < blocks) return;
        *left = 0;
    }
    if (team().gates) tend_gates(batch.parks, messages);
    if (batch.ticket && tally < FOLLOWED) {
        release_in_gpu();
        store_relaxed(&team().status->ticket, batch.ticket);
    }
}

KERNEL void rcx_batch(IN_PLACE const Batch batch) {
    if (thread_index() == THREADS / 2) block().is_followed = is_followed(batch);
    await_earlier_kernels();
    const Work* works = (const Work*)batch.items;
    const Message* inline_messages = (const Message*)(works + batch.works);
    if (batch.task == Task::Stash)
        return copy_words((Message*)batch.address, inline_messages, batch.messages);

    const bool works_here = block_index() < batch.work_blocks;
    const Message* messages = batch.address ? (const Message*)batch.address : block().messages;
    Counters* counters = batch.counters + block_index();
    copy_words(&block().team, batch.team);
    if (works_here && thread_index() == THREADS - 1) block().counters = *counters;

    if (batch.task == Task::Ferry) {
        run_ferry((Dock*)batch.address, batch.job, batch.work_blocks);
    } else if (works_here) {
        run_works(works, batch.works, batch.parks == Parks::AtMeeting);
    } else {
        if (!batch.address) copy_words(block().messages, inline_messages, batch.messages);
        block_sync();
        if (!team().broken)
            run_pairs(block_index() - batch.work_blocks, messages, batch.messages,
                      batch.parks == Parks::WhenBlocked, batch.resumes);
        if (thread_index() == 0) store_relaxed(&team().status->messages_moved, 1);
    }

    block_sync();
    if (thread_index() != 0) return;
    if (works_here) *counters = block().counters;
    if (batch.ticket || team().gates) end_launch(batch, messages);
}
