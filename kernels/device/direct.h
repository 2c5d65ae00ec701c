// The direct paths for bulk data, as a pipeline of rounds with one meeting each.
//
// In a round a block writes one half of its outbox, and reads the other half of its peers'. A
// one-shot call *publishes* a slice, and in the next round *folds* or *collects* it. A two-shot call
// cuts each slice into a share for every rank, folds its own share into the outbox, and collects the
// others' a round later. Outboxes are small and the caller's buffers are streamed, so staged data
// never leaves L2.
#pragma once

#include "signatures.h"

// One round's bytes of a call: a slot for each rank, `stride` apart in a buffer that has them all.
struct Slice {
    u64 offset;
    u64 stride;
    // Bytes in a slot; for a two-shot call, in all slots together.
    u32 length;
    // How much shorter each slot leaves `length` for the next.
    u32 taper;

    METHOD u32 bytes_at(u32 slot, u32 within) const { return bytes_before(length, slot * taper + within); }
};

INLINE u32 slot_bytes() { return 1u << work().slice_shift; }
INLINE u32 round_bytes() { return (work().path == Path::TwoShot ? team().ranks : 1) << work().slice_shift; }

INLINE Slice slice_of(u32 round) {
    u64 offset = (u64(round) * work().blocks + block_index()) * round_bytes();
    u32 length = smaller<u64>(work().bytes - offset, round_bytes());
    if (work().path == Path::TwoShot) return {offset, slot_bytes(), length, slot_bytes()};
    return {offset, work().bytes, length, 0};
}

INLINE u8* outbox(u32 rank, u32 half) {
    return part_of(team().areas.outbox, rank) + half * (team().areas.outbox.bytes_per_block / 2);
}

// Access to the caller's buffers: quick where every vector is whole and aligned.
struct Whole {
    static constexpr u32 WIDTH = IN_FLIGHT;
    INLINE Vector load(const u8* from, u32) { return load_streaming(from); }
    INLINE void store(u8* to, u32, Vector v) { store_streaming(to, v); }
};

struct Ragged {
    static constexpr u32 WIDTH = 1;
    INLINE Vector load(const u8* from, u32 bytes) { return load_ragged(from, bytes); }
    INLINE void store(u8* to, u32 bytes, Vector v) { store_ragged(to, bytes, v); }
};

// Calls `load` and then `store` for each vector of `slots` slots, leaving out slot `skipped`.
template <class Access, class Load, class Store>
INLINE void move_slots(Slice slice, u32 slots, u32 skipped, Load load, Store store) {
    const u32 shift = work().slice_shift, total = (slots - (skipped < slots)) << shift;
    const auto visit = [&](u32 at, auto action) {
        u32 slot = at >> shift, within = at - (slot << shift);
        slot += slot >= skipped;
        u32 bytes = slice.bytes_at(slot, within);
        if (at < total && bytes) action(slot, within, bytes);
    };
    ROLLED for (u32 at = thread_index() * VECTOR; at < total; at += Access::WIDTH * THREADS * VECTOR) {
        Vector v[Access::WIDTH] = {};
        UNROLL for (u32 i = 0; i < Access::WIDTH; i++) {
            visit(at + i * THREADS * VECTOR, [&](u32 slot, u32 within, u32 bytes) { v[i] = load(slot, within, bytes); });
        }
        UNROLL for (u32 i = 0; i < Access::WIDTH; i++) {
            visit(at + i * THREADS * VECTOR, [&](u32 slot, u32 within, u32 bytes) { store(slot, within, bytes, v[i]); });
        }
    }
}

// Puts the input where peers can read it. What this rank only copies to itself goes straight to
// the output, and what it folds stays where it is.
template <class Access>
OUTLINED void publish(u32 round, u32 half) {
    const Work& w = work();
    const Slice slice = slice_of(round);
    const u32 rank = team().rank, shift = w.slice_shift;
    const bool each = w.sends == Sends::Each, folds = w.takes == Takes::Fold || w.path == Path::TwoShot;
    const u32 own_slot = folds || w.takes == Takes::Nothing ? NONE : each ? rank : 0;
    const u8* input = w.input + slice.offset;
    u8* output = w.output + slice.offset + (w.takes == Takes::Each ? rank * slice.stride : 0);
    u8* staged = outbox(rank, half);
    move_slots<Access>(
        slice, each ? team().ranks : 1, each && folds ? rank : NONE,
        [&](u32 slot, u32 within, u32 bytes) { return Access::load(input + slot * slice.stride + within, bytes); },
        [&](u32 slot, u32 within, u32 bytes, Vector v) {
            if (slot == own_slot) Access::store(output + within, bytes, v);
            if (slot != own_slot || !each) store_cached(staged + (slot << shift) + within, scaled(v));
        });
}

// Reduces this rank's slot of all ranks, in the order of their numbers. `VECTORS * SOURCES` loads
// are in flight: few ranks have long slots, and many have short ones.
template <class Access, u32 VECTORS, u32 SOURCES>
OUTLINED void fold_slots(u32 round, u32 half) {
    const Work& w = work();
    const Slice slice = slice_of(round);
    const u32 rank = team().rank, ranks = team().ranks;
    const u32 slot = w.sends == Sends::Each ? rank : 0, staged_at = slot << w.slice_shift;
    // Input that every peer needs was published whole, and is cheaper to read there.
    const u32 unpublished = w.sends == Sends::Each ? rank : NONE;
    const u8* input = w.input + slice.offset + slot * slice.stride;
    const u64 output_at = slice.offset + slot * slice.taper;
    ROLLED for (u32 at = thread_index() * VECTOR; at < slot_bytes(); at += VECTORS * THREADS * VECTOR) {
        const auto within = [&](u32 i) { return at + i * THREADS * VECTOR; };
        const auto bytes = [&](u32 i) { return within(i) < slot_bytes() ? slice.bytes_at(slot, within(i)) : 0; };
        if (!bytes(0)) break;
        Vector sum[VECTORS] = {};
        ROLLED for (u32 first = 0; first < ranks; first += SOURCES) {
            Vector v[SOURCES][VECTORS] = {};
            UNROLL for (u32 s = 0; s < SOURCES; s++) {
                UNROLL for (u32 i = 0; i < VECTORS; i++) {
                    if (first + s >= ranks || !bytes(i)) continue;
                    v[s][i] = first + s == unpublished ? Access::load(input + within(i), bytes(i))
                                                       : load_cached(outbox(first + s, half) + staged_at + within(i));
                }
            }
            UNROLL for (u32 s = 0; s < SOURCES; s++) {
                UNROLL for (u32 i = 0; i < VECTORS; i++) {
                    if (first + s >= ranks) continue;
                    Vector value = first + s == unpublished ? scaled(v[s][i]) : v[s][i];
                    sum[i] = first + s == 0 ? value : fold(sum[i], value);
                }
            }
        }
        UNROLL for (u32 i = 0; i < VECTORS; i++) {
            if (!bytes(i)) continue;
            if (w.path == Path::TwoShot) store_cached(outbox(rank, half ^ 1) + staged_at + within(i), sum[i]);
            if (w.takes == Takes::Nothing) continue;
            Access::store(w.output + output_at + within(i), bytes(i), finished(sum[i], output_at + within(i), bytes(i)));
        }
    }
}

// Copies what the peers, or the root, hold for this rank.
template <class Access>
OUTLINED void collect(u32 round, u32 half) {
    const Work& w = work();
    const Slice slice = slice_of(round);
    const bool from_root = w.takes == Takes::Root;
    const u32 rank = team().rank, first_peer = from_root ? w.root : 0;
    // A two-shot share lies in its owner's slot; anything else in this rank's, or in the only one.
    const u32 staged_at = w.path != Path::TwoShot && w.slot_each ? rank << w.slice_shift : 0;
    move_slots<Access>(
        slice, from_root ? 1 : team().ranks, rank - first_peer,
        [&](u32 slot, u32 within, u32) {
            return load_cached(outbox(first_peer + slot, half) + staged_at + slot * slice.taper + within);
        },
        [&](u32 slot, u32 within, u32 bytes, Vector v) {
            u64 at = slice.offset + slot * slice.stride + within;
            Access::store(w.output + at, bytes, finished(v, at, bytes));
        });
}

// Keeps memory busy during the meeting, with the input that the next round reads.
INLINE void prefetch_input(u32 round, u32 rounds) {
    constexpr u32 LINE = 128;
    const Work& w = work();
    if (w.sends == Sends::Nothing) return;
    const u32 slots = w.sends == Sends::Each ? team().ranks : 1;
    const bool folds = w.sends == Sends::Each && (w.takes == Takes::Fold || w.path == Path::TwoShot);
    ROLLED for (u32 at = thread_index() * LINE; at < slots << w.slice_shift; at += THREADS * LINE) {
        u32 slot = at >> w.slice_shift, within = at & (slot_bytes() - 1);
        u32 wanted = folds && slot == team().rank ? round : round + 1;
        if (wanted >= rounds) continue;
        Slice slice = slice_of(wanted);
        if (slice.bytes_at(slot, within)) prefetch(w.input + slice.offset + slot * slice.stride + within);
    }
}

INLINE bool run_direct() {
    const Work& w = work();
    const bool two_shot = w.path == Path::TwoShot;
    const u32 slices = (w.bytes + round_bytes() - 1) / round_bytes();
    const u32 rounds = (slices - block_index() + w.blocks - 1) / w.blocks;
    const bool strided = !two_shot && (w.sends == Sends::Each || w.takes == Takes::Each);
    const bool aligned = is_aligned(w.input) && is_aligned(w.output) && (!strided || w.bytes % VECTOR == 0);
    const auto whole = [&](u32 round) { return aligned && (round + 1 < rounds || w.bytes % VECTOR == 0); };
    u64 meetings = block().counters.meetings;

    // A round before the first wraps around, and so fails the same test as one after the last.
    ROLLED for (u32 round = 0;; round++) {
        const u32 published = meetings % 2;
        if (round < rounds && w.sends != Sends::Nothing) {
            whole(round) ? publish<Whole>(round, published ^ 1) : publish<Ragged>(round, published ^ 1);
        }
        if (u32 earlier = round - 1; earlier < rounds && (two_shot || w.takes == Takes::Fold)) {
            if (!whole(earlier)) fold_slots<Ragged, 1, 2>(earlier, published);
            else if (team().ranks == 2) fold_slots<Whole, IN_FLIGHT / 2, 2>(earlier, published);
            else fold_slots<Whole, 2, IN_FLIGHT / 2>(earlier, published);
        }
        if (u32 earlier = round - 1 - two_shot; earlier < rounds && (w.takes == Takes::Each || w.takes == Takes::Root)) {
            whole(earlier) ? collect<Whole>(earlier, published) : collect<Ragged>(earlier, published);
        }
        if (round == rounds + two_shot) break;
        prefetch_input(round, rounds);
        if (!meet(++meetings, round > 0 || signatures_agree())) return false;
    }

    block_sync();
    if (thread_index() == 0) block().counters.meetings = meetings;
    return true;
}
