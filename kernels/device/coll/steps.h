// Queues the steps of a direct path, which all have the same moves at other addresses.
//
// A CTA covers its share of the buffers in *rounds*. A step has up to three *phases*, each of which
// is `lag` rounds behind the one before. All threads describe the phases once, as round 0 has them.
#pragma once

#include "../move/queue.h"
#include "barrier.h"

INLINE bool is_two_shot() { return work().path == Path::TwoShot; }

// Time-sliced ranks run one step in a launch, and so have nothing to overlap.
INLINE u32 lag() { return comm().wait_flags ? 1 : DIRECT_LAG; }

// What a CTA covers of a block in a round. In two shots, each rank reduces one part of it.
INLINE u32 round_bytes() { return (is_two_shot() ? comm().ranks : 1) * work().part_bytes; }

// Where a rank's part of the CTA's first round starts in a block.
INLINE u32 part_start(u32 rank) {
    return cta_index() * round_bytes() + (is_two_shot() ? rank * work().part_bytes : 0);
}

// Starting from the next rank keeps all ranks from addressing the same peer.
INLINE u32 rank_after(u32 distance) {
    const u32 peer = comm().rank + distance;
    return peer < comm().ranks ? peer : peer - comm().ranks;
}

// One phase's moves, or none. Its places follow each other as they will in the queue.
struct Phase {
    u32 index;
    u32 first_move, first_place;

    METHOD Phase next(u32 moves, u32 places) const {
        const Phase it{index + 1, first_move + moves, first_place + places};
        if (thread_index() == THREADS - 1)
            cta().steps.starts[it.index] = {it.first_move, it.first_place};
        return it;
    }

    METHOD StepPlace in_caller(u8* data, bool is_scaled = false) const {
        return {data, is_scaled ? PlaceKind::Scaled : PlaceKind::Caller, u8(index), false};
    }

    METHOD StepPlace in_staging(u32 owner, u32 part, bool is_read) const {
        return {part_of(comm().areas.staging_buf, owner) + part * work().part_bytes,
                PlaceKind::Padded, u8(index), is_read};
    }

    METHOD void set_move(u32 move, u32 place, u32 sources, u32 targets, u32 start, bool scales,
                         bool finishes) const {
        QueuedMove it{};
        it.grid.chunks = 1;
        it.first_place = first_place + place;
        it.sources = sources;
        it.targets = targets;
        it.divisor = sources > 1 ? work().sum_divisor : 1;
        it.scales = scales;
        it.finishes = finishes;
        choose_loop(it);
        cta().steps.moves[first_move + move] = {it, start, index};
    }

    // Adds `count` copies. `describe(i, from, to)` sets the places of one, and returns where it
    // starts in its block. The threads from `first_thread` on take them, so that phases are
    // described at once.
    template <class Describe>
    METHOD Phase add_copies(u32 first_thread, u32 count, bool finishes, Describe describe) const {
        ROLLED for (u32 i = (thread_index() + THREADS - first_thread) % THREADS; i < count;
                    i += THREADS) {
            StepPlace from, to;
            const u32 start = describe(i, from, to);
            cta().steps.places[first_place + 2 * i] = from;
            cta().steps.places[first_place + 2 * i + 1] = to;
            set_move(i, 2 * i, 1, 1, start, from.kind == PlaceKind::Scaled, finishes);
        }
        return next(count, 2 * count);
    }

    // Adds one move, which reduces each `source(i)` below `sources` into each `target(i)` below
    // `targets`.
    template <class Source, class Target>
    METHOD Phase add_move(u32 sources, Source source, u32 targets, Target target) const {
        ROLLED for (u32 i = (thread_index() + THREADS / 2) % THREADS; i < sources + targets;
                    i += THREADS)
            cta().steps.places[first_place + i] = i < sources ? source(i) : target(i - sources);
        if (thread_index() == THREADS / 2 - 1)
            set_move(0, 0, sources, targets, part_start(comm().rank),
                     work().scaling != Scaling::None, has_finishing());
        return next(1, sources + targets);
    }
};

INLINE Phase first_phase() { return Phase{NONE, 0, 0}.next(0, 0); }

struct StepQueue : MoveQueue {
    u32 lag_shift = __builtin_ctz(lag());
    u32 rounds = (work().rounds - cta_index() + work().ctas - 1) / work().ctas;
    u32 phases;
    u64 round_stride = u64(work().ctas) * round_bytes();
    // The written step, which is not published yet.
    u32 step_moves = 0, step_places = 0;

    METHOD explicit StepQueue(u32 phases) : phases(phases) {}

    // Writes a step, which stages into the slot of barrier `number`. `is_aligned` says that the
    // caller's blocks all start at whole vectors.
    METHOD void write(u32 step, u32 number, bool is_aligned) {
        const u32 end = smaller((step >> lag_shift) + 1, phases);
        const u32 first = smaller(step < rounds ? 0 : ((step - rounds) >> lag_shift) + 1, end);
        const PhaseStart from = cta().steps.starts[first], to = cta().steps.starts[end];
        step_moves = to.move - from.move, step_places = to.place - from.place;
        reserve(step_moves, step_places);

        const auto offset_of = [&](u32 phase)
                                   INLINED { return (step - (phase << lag_shift)) * round_stride; };
        const u32 slot_bytes = comm().areas.staging_buf.bytes_per_cta >> (lag_shift + 1);
        const float weight = work().input_weight;
        ROLLED for (u32 i = lane_index(); i < step_places; i += WARP) {
            const StepPlace it = cta().steps.places[from.place + i];
            const u32 slot = (number - (it.is_read << lag_shift)) & ((2 << lag_shift) - 1);
            Place place = place_of(
                it.kind,
                it.data + (it.kind == PlaceKind::Padded ? slot * slot_bytes : offset_of(it.phase)));
            place.weight = weight;
            place_at(places + i) = place;
        }
        ROLLED for (u32 i = lane_index(); i < step_moves; i += WARP) {
            StepMove it = cta().steps.moves[from.move + i];
            const u64 start = it.start + offset_of(it.phase);
            const u32 bytes =
                start < work().bytes ? smaller<u64>(work().bytes - start, work().part_bytes) : 0;
            it.move.first_place += places - from.place, it.move.ends_batch = i == step_moves - 1;
            put_move(moves + i, it.move, bytes, is_aligned ? whole_vectors(bytes) : 0);
        }
    }

    METHOD void publish() { MoveQueue::publish(step_moves, step_places); }
};
