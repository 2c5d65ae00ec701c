// The direct paths for small calls: each thread pushes its vectors to every peer as packets, and
// polls for theirs. Such an *exchange* costs one crossing of the link, and twice the bytes. A
// two-shot call makes two: a reduce-scatter, and an allgather of the results.
//
// Two buffers alternate. That is safe because every exchange hears from every rank: where there is
// no data, thread 0 still sends and awaits its packets.
#pragma once

#include "../reduce/reducers.h"
#include "signatures.h"

// The ranks whose loads a thread has in flight at once.
constexpr u32 LL_BATCH = 8;

OUTLINED bool clear_ll_buf(u64 ll_call) {
    const u64 barrier = cta().counters.barriers + 1;
    const Area area = comm().areas.ll_buf;
    clear_flags(part_of(area, comm().rank), thread_index(), THREADS, area.bytes_per_cta,
                ll_call - 1);
    arrive(barrier);
    if (thread_index() == 0) cta().counters.barriers = barrier;
    return await_peers(barrier, signatures_agree());
}

INLINE bool is_two_shot_ll() { return work().path == Path::TwoShotLL; }

// One of a thread's vectors in each part. A part is a block, or in two shots a rank's share of one.
struct LlRow {
    u32 flag, offset;
    // Where each arena has its packets from rank 0.
    u32 packets;

    METHOD LlRow(u32 row, u32 exchange) : flag(cta().counters.ll_calls + 1 + exchange) {
        const Area area = comm().areas.ll_buf;
        offset = (row * work().ctas + cta_index()) * ROW + thread_index() * VECTOR;
        packets = area.offset + cta_index() * area.bytes_per_cta +
                  (2 * row + flag % 2) * comm().ranks * 2 * ROW + thread_index() * VECTOR;
    }

    METHOD u8* slot(u32 receiver, u32 sender) const {
        return comm().arenas[receiver] + (packets + sender * 2 * ROW);
    }

    METHOD u32 at(u32 part) const { return part * work().part_bytes + offset; }
    METHOD u32 bytes(u32 part) const {
        return bytes_before(u32(work().bytes), is_two_shot_ll() ? at(part) : offset);
    }

    METHOD Vector input_for(u32 rank) const {
        const u32 part = work().sends == SendPattern::Each ? rank : 0;
        const Vector v = load_any(work().input + at(part), bytes(part));
        return work().scaling == Scaling::None ? v : times_factor(v);
    }

    METHOD void store(u32 part, Vector v) const {
        u8* to = work().output + at(part);
        bytes(part) == VECTOR&& is_aligned(to) && !has_finishing()
            ? store_streaming(to, v)
            : store_finished(to, bytes(part), v);
    }

    METHOD void send_to(Span ranks, Vector v) const {
        const u32 rank = comm().rank;
        ROLLED for (u32 peer = ranks.first; peer < ranks.first + ranks.count; peer++) {
            if (peer != rank) send_packets(slot(peer, rank), ROW, flag, v);
        }
    }
};

// Data flows from the root, to the root, or without one between all.
INLINE Span ll_targets() {
    if (work().sends == SendPattern::Nothing) return {0, 0};
    return work().root == NONE || work().receives == RecvPattern::Root ? Span{0, comm().ranks}
                                                                       : Span{work().root, 1};
}

INLINE Span ll_sources() {
    if (work().receives == RecvPattern::Nothing) return {0, 0};
    return work().receives == RecvPattern::Root ? Span{work().root, 1} : Span{0, comm().ranks};
}

// For thread 0 of a call with a root.
OUTLINED bool exchange_empty_packets() {
    const LlRow row(0, 0);
    const Span targets = ll_targets(), sources = ll_sources();
    const u32 rank = comm().rank;
    ROLLED for (u32 peer = 0; peer < comm().ranks; peer++) {
        if (peer != rank && peer - targets.first >= targets.count)
            send_packets(row.slot(peer, rank), ROW, row.flag, Vector{});
    }
    ROLLED for (u32 peer = 0; peer < comm().ranks; peer++) {
        if (peer == rank || peer - sources.first < sources.count) continue;
        const u8* from = row.slot(rank, peer);
        Vector unused;
        for (Spin spin; !unpack(load_packet(from), load_packet(from + ROW), row.flag, unused);) {
            if (!spin.again(work().signature, Awaits::Data, peer)) return false;
        }
    }
    return true;
}

INLINE void send_ll(const LlRow& row) {
    const Span targets = ll_targets();
    const u32 rank = comm().rank, end = targets.first + targets.count;
    if (!targets.count) return;
    if (work().sends == SendPattern::Same) return row.send_to(targets, row.input_for(rank));
    ROLLED for (u32 first = 0; first < end; first += LL_BATCH / 2) {
        Vector v[LL_BATCH / 2] = {};
        UNROLL for (u32 i = 0; i < LL_BATCH / 2; i++) {
            if (first + i < end && first + i != rank) v[i] = row.input_for(first + i);
        }
        UNROLL for (u32 i = 0; i < LL_BATCH / 2; i++) {
            if (first + i < end && first + i != rank)
                send_packets(row.slot(first + i, rank), ROW, row.flag, v[i]);
        }
    }
}

// Returns false after an abort.
template <class R>
OUTLINED bool receive_ll(u32 row_index) {
    const DevWork& w = work();
    // In two shots, the second exchange copies, and its own part is in the output already.
    const bool is_second = R::COPIES && is_two_shot_ll();
    const LlRow row(row_index, is_second);
    const Span sources = ll_sources();
    const u32 rank = comm().rank, end = sources.first + sources.count;
    const float weight = w.input_weight;
    Vector own{};
    if (rank - sources.first < sources.count && !is_second) own = row.input_for(rank);
    typename R::Partial sum = R::empty();
    ROLLED for (u32 first = sources.first; first < end; first += LL_BATCH) {
        const u8* from = row.slot(rank, first);
        const u32 count = end - first;
        Vector v[LL_BATCH] = {}, high[LL_BATCH] = {};
        for (Spin spin;;) {
            UNROLL for (u32 i = 0; i < LL_BATCH; i++) {
                if (i == count) break;
                v[i] = load_packet(from + i * 2 * ROW),
                high[i] = load_packet(from + i * 2 * ROW + ROW);
            }
            u32 awaited = NONE;
            UNROLL for (u32 i = 0; i < LL_BATCH; i++) {
                if (i == count) break;
                if (!unpack(v[i], high[i], row.flag, v[i]) && first + i != rank)
                    awaited = first + i;
            }
            if (awaited == NONE) break;
            if (!spin.again(w.signature, Awaits::Data, awaited)) return false;
        }
        UNROLL for (u32 i = 0; i < LL_BATCH; i++) {
            if (i == count) break;
            const Vector it = first + i == rank ? own : v[i];
            if (!R::COPIES)
                R::add(sum, it, weight, first + i == 0);
            else if (first + i != rank || !is_second)
                row.store(first + i - sources.first, it);
        }
    }
    if (!R::COPIES) {
        const Vector result = end == 1 ? own : R::narrow(sum, w.sum_divisor);
        if (is_two_shot_ll()) LlRow(row_index, 1).send_to(sources, result);
        row.store(is_two_shot_ll() ? rank : 0, result);
    }
    return true;
}

OUTLINED bool run_direct_ll() {
    const u64 ll_call = cta().counters.ll_calls + 1;
    if (ll_call % CLEAR_PERIOD < 2 && ll_call >= CLEAR_PERIOD && !clear_ll_buf(ll_call))
        return false;
    u32 rows = 0;
    ROLLED for (;; rows++) {
        const LlRow row(rows, 0);
        if (row.offset >= work().part_bytes) break;
        send_ll(row);
    }
    bool ok = signatures_agree();
    if (thread_index() == 0 && work().root != NONE) ok = ok && exchange_empty_packets();
    const bool reduces = work().receives == RecvPattern::Reduce;
    ROLLED for (u32 row = 0; ok && reduces && row < rows; row++)
        ok = with_reducer([=]<class R>(R) INLINED { return receive_ll<R>(row); });
    ROLLED for (u32 row = 0; ok && (!reduces || is_two_shot_ll()) && row < rows; row++)
        ok = receive_ll<Copier>(row);
    ok = cta_all(ok);
    if (thread_index() == 0) cta().counters.ll_calls += 1 + is_two_shot_ll();
    return ok;
}
