// The kernel: one launch carries out one communicator's part of a group.

#include "direct.h"
#include "packets.h"
#include "pairs.h"
#include "plan.h"

// Copies with all threads of the block, a word each.
template <class T>
INLINE void copy_words(T* to, const T* from, u32 count = 1) {
    ROLLED for (u32 i = thread_index(); i < count * sizeof(T) / 8; i += THREADS)
        ((u64*)to)[i] = ((const u64*)from)[i];
}

INLINE u64 factor_in_every_element() {
    const u32 bits = element_bits(work().type);
    u64 factor = work().factor;
    if (work().scaling == Scaling::Indirect)
        factor = long_at(load_ragged((const u8*)factor, bits / 8), 0);
    factor &= ~0ull >> (64 - bits);
    ROLLED for (u32 filled = bits; filled < 64; filled *= 2) factor |= factor << filled;
    return factor;
}

INLINE bool run_work() {
    if (work().scaling != Scaling::None) {
        if (thread_index() == 0) block().factor = factor_in_every_element();
        block_sync();
    }
    post_signature();
    bool ok;
    switch (work().path) {
    case Path::Packets: ok = run_packets(); break;
    case Path::Greeting: ok = block_all(signatures_agree()); break;
    case Path::Plan: ok = run_plan(); break;
    default: ok = run_direct();
    }
    if (thread_index() == 0) block().counters.calls++;
    return ok;
}

KERNEL void rcx_batch(IN_PLACE const Batch batch) {
    const Work* works = (const Work*)batch.items;
    Counters* counters = batch.counters + block_index();
    copy_words(&block().team, batch.team);

    if (block_index() >= batch.work_blocks) {
        copy_words(block().messages, (const Message*)(works + batch.works), batch.messages);
        block_sync();
        if (!team().broken) run_pairs(block_index() - batch.work_blocks, batch.messages);
        block_sync();
        if (thread_index() == 0) store_relaxed(&team().status->messages_moved, 1);
        return;
    }

    if (thread_index() == THREADS - 1) block().counters = *counters;
    ROLLED for (u32 i = 0; i < batch.works; i++) {
        copy_words(&block().work, works + i);
        block_sync();
        if (team().broken || (block_index() < work().blocks && !run_work())) return;
        if (block_index() == 0 && thread_index() == 0)
            store_relaxed(&team().status->finished, work().signature.number);
        block_sync();
    }
    if (thread_index() == 0) *counters = block().counters;
}
