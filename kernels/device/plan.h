// Runs any plan.
//
// A block runs all lanes on its own passes with its own FIFOs, so dependencies and the barrier
// between passes never leave it. Its warps form *crews*, each with a slice of the pass. A crew
// deals the lanes to its warps, and a warp polls its lanes in turn and runs whichever step is
// ready.
//
// Steps move whole, aligned vectors only. A pass that needs more (an odd address or length, the
// other placement, scaling) is *staged*: copied into scratch, run there, and copied out.
#pragma once

#include "cells.h"

constexpr u32 PLACE_BITS = 30;

struct Tables {
    const Program* program;

    METHOD const u32* lane_starts() const { return (const u32*)(program + 1); }
    METHOD const Fifo* fifos() const { return (const Fifo*)(lane_starts() + program->lanes + 1); }
    METHOD const Step* steps() const { return (const Step*)(fifos() + program->fifos); }
    METHOD const Dependency* dependencies() const {
        return (const Dependency*)(steps() + lane_starts()[program->lanes]);
    }
};

// One crew's part of one pass.
struct Pass {
    Tables tables;
    u32 crew;
    // Counts this block's passes in the call.
    u32 index;
    u32 passes;
    u32 length;
    u64 offset;
    bool staged;

    METHOD u8* scratch() const {
        return part_of(team().areas.scratch, team().rank) +
               (crew * tables.program->scratch_chunks << work().slice_shift);
    }
};

// Consecutive chunks of a buffer or a message.
struct Chunks {
    u8* first;
    u64 stride;

    METHOD u8* at(u32 chunk, u32 within) const { return first + chunk * stride + within; }
};

INLINE Chunks chunks_at(const Pass& pass, u32 place) {
    if (place == NONE) return {nullptr, 0};
    const Work& w = work();
    const Program& program = *pass.tables.program;
    const u32 buffer = place >> PLACE_BITS, chunk = place % (1 << PLACE_BITS);
    if (buffer < 2 && !pass.staged) {
        return {(buffer ? w.output : (u8*)w.input) + chunk * w.chunk_bytes + pass.offset,
                w.chunk_bytes};
    }
    u32 first = buffer == 0 ? program.staged_input : buffer == 1 ? program.staged_output : 0;
    return {pass.scratch() + ((first + chunk) << w.slice_shift), 1u << w.slice_shift};
}

// One message of a FIFO, seen from either end. Each end has a flag that the other writes: the
// messages put in, at the receiver, and those taken out, at the sender. Counts go on from the last
// call's, so old flags and old packets are always smaller.
struct Slot {
    const Pass& pass;
    u32 index;
    u32 ordinal;

    METHOD const Fifo& fifo() const { return pass.tables.fifos()[index]; }
    METHOD u32 number() const { return pass.index * fifo().messages_per_pass + ordinal; }
    METHOD u64 count() const { return block().counters.messages + number() + 1; }
    METHOD u32 bytes() const { return fifo().width << work().slice_shift; }

    METHOD u64* flag(u32 rank, u32 at) const {
        return (u64*)part_of(team().areas.plan_flags, rank) +
               pass.crew * pass.tables.program->flags + at;
    }
    METHOD const u64* near_flag() const { return flag(team().rank, index); }
    METHOD u64* far_flag() const { return flag(fifo().peer, fifo().far_index); }

    METHOD u8* data(u32 receiver) const {
        const Program& program = *pass.tables.program;
        u32 chunk = pass.crew * program.slot_chunks + fifo().first_chunk +
                    number() % program.depth * fifo().width;
        Area area = program.packets ? team().areas.plan_packets : team().areas.plan_slots;
        return part_of(area, receiver) + (chunk << (work().slice_shift + program.packets));
    }

    // With packets the rest follows the first without the sender waiting for anything.
    METHOD bool has_arrived() const {
        if (pass.tables.program->packets) return load_packet(data(team().rank))[1] == u32(count());
        return load_acquire(near_flag()) >= count();
    }

    METHOD bool has_room() const {
        u32 depth = pass.tables.program->depth;
        return number() < depth || load_acquire(near_flag()) >= count() - depth;
    }

    METHOD bool is_reused() const {
        return number() + pass.tables.program->depth < pass.passes * fifo().messages_per_pass;
    }
};

INLINE bool receive_packets(const u8* from, u32 apart, u32 stamp, u32 sender, Vector& v) {
    for (Spin spin; !unpack(load_packet(from), load_packet(from + apart), stamp, v);) {
        if (!spin.again(work().signature, Awaits::Data, sender)) return false;
    }
    return true;
}

// A short pass is packed, so that a message of many small chunks still fills the warp.
INLINE u32 packing_shift(const Pass& pass) {
    return pass.length <= VECTOR ? 4 : 32 - __builtin_clz(pass.length - 1);
}

// The operands load together, and fold in their order.
INLINE void fold_operands(const Pass& pass, const Step& step) {
    const Chunks operand = chunks_at(pass, step.operand), target = chunks_at(pass, step.target);
    const u32 shift = packing_shift(pass), total = step.chunks << shift;
    ROLLED for (u32 at = thread_index() % WARP * VECTOR; at < total; at += WARP * VECTOR) {
        const u32 chunk = at >> shift, within = at - (chunk << shift);
        if (within >= pass.length) continue;
        Vector sum = load_cached(target.at(chunk, within)), v[CELLS] = {};
        UNROLL for (u32 i = 0; i < CELLS; i++) {
            if (i < step.operands)
                v[i] = load_cached(operand.at(chunk + i * step.operand_stride, within));
        }
        UNROLL for (u32 i = 0; i < CELLS; i++) {
            if (i < step.operands) sum = fold(sum, v[i]);
        }
        store_cached(target.at(chunk, within), sum);
    }
}

// `PACKETS` says that the step's messages, if any, travel as packets.
template <bool PACKETS>
INLINE bool move_chunks(const Pass& pass, const Step& step) {
    constexpr u32 WIDTH = PACKETS ? 1 : IN_FLIGHT / 2;
    const bool receives = step.from != NONE, sends = step.to != NONE;
    const u32 slice_shift = work().slice_shift;
    const Slot in{pass, step.from, step.from_ordinal}, out{pass, step.to, step.to_ordinal};
    const Chunks source =
        receives ? Chunks{in.data(team().rank), 1u << slice_shift} : chunks_at(pass, step.source);
    const Chunks operand = chunks_at(pass, step.operand), target = chunks_at(pass, step.target);
    u8* outgoing = sends ? out.data(out.fifo().peer) : nullptr;
    // A wait, or a copy onto itself.
    if (source.first == target.first && !operand.first && !sends) return true;

    const u32 shift = packing_shift(pass), total = step.chunks << shift;
    const auto visit = [&](u32 at, auto action) {
        u32 chunk = at >> shift, within = at - (chunk << shift);
        if (at < total && within < pass.length) action(chunk, within);
    };
    const u32 in_bytes = receives ? in.bytes() : 0, in_stamp = receives ? in.count() : 0;
    const u32 out_bytes = sends ? out.bytes() : 0, out_stamp = sends ? out.count() : 0;
    bool ok = true;
    ROLLED for (u32 at = thread_index() % WARP * VECTOR; at < total; at += WIDTH * WARP * VECTOR) {
        Vector v[WIDTH] = {}, other[WIDTH] = {};
        UNROLL for (u32 i = 0; i < WIDTH; i++) {
            visit(at + i * WARP * VECTOR, [&](u32 chunk, u32 within) {
                const u8* from = source.at(chunk, within);
                if (operand.first) other[i] = load_cached(operand.at(chunk, within));
                if (PACKETS && receives)
                    ok = receive_packets(from, in_bytes, in_stamp, in.fifo().peer, v[i]);
                else
                    v[i] = load_cached(from);
            });
        }
        if (!ok) break;
        UNROLL for (u32 i = 0; i < WIDTH; i++) {
            visit(at + i * WARP * VECTOR, [&](u32 chunk, u32 within) {
                if (operand.first) v[i] = fold(v[i], other[i]);
                if (target.first) store_cached(target.at(chunk, within), v[i]);
                if (!sends) return;
                u8* to = outgoing + (chunk << slice_shift) + within;
                PACKETS ? send_packets(to, out_bytes, out_stamp, v[i]) : store_cached(to, v[i]);
            });
        }
    }
    return ok;
}

INLINE bool run_step(const Pass& pass, const Step& step) {
    const bool receives = step.from != NONE, sends = step.to != NONE,
               packets = pass.tables.program->packets;
    const Slot in{pass, step.from, step.from_ordinal}, out{pass, step.to, step.to_ordinal};
    bool ok = true;
    if (step.operands > 1)
        fold_operands(pass, step);
    else if (packets && (receives || sends))
        ok = move_chunks<true>(pass, step);
    else
        ok = move_chunks<false>(pass, step);
    if (!warp_all(ok)) return false;
    if (thread_index() % WARP == 0) {
        // The warp has used all it loaded, so giving the slot back needs no fence.
        if (receives && in.is_reused()) store_relaxed(in.far_flag(), in.count());
        if (sends && !packets) store_release(out.far_flag(), out.count());
    }
    return true;
}

INLINE bool dependencies_hold(Tables tables, const Step& step, const u32* progress) {
    const Dependency* all = tables.dependencies() + step.first_dependency;
    bool hold = true;
    ROLLED for (u32 i = thread_index() % WARP; i < step.dependencies; i += WARP)
        hold &= load_in_block(progress + all[i].lane) >= all[i].steps;
    return warp_all(hold);
}

OUTLINED bool run_lanes(const Program* program, u32 index, u32 passes, u64 pass_offset,
                        bool staged) {
    const Work& w = work();
    const Tables tables{program};
    const u32 lanes = tables.program->lanes, crew_warps = WARPS / w.crews,
              warp = thread_index() / WARP;
    const u32 crew = warp / crew_warps;
    const u64 offset = pass_offset + (crew << w.slice_shift);
    if (offset >= w.chunk_bytes) return true;
    const u32 length = smaller<u64>(w.chunk_bytes - offset, 1u << w.slice_shift);
    const Pass pass{tables, crew, index, passes, length, offset, staged};
    u32* progress = block().progress + crew * lanes;

    for (Spin spin;;) {
        bool unfinished = false, moved = false;
        u32 awaited = team().rank;
        ROLLED for (u32 lane = warp % crew_warps; lane < lanes; lane += crew_warps) {
            const u32 first = tables.lane_starts()[lane],
                      steps = tables.lane_starts()[lane + 1] - first;
            u32 done = load_in_block(progress + lane);
            for (; done < steps; moved = true) {
                const Step& step = tables.steps()[first + done];
                const Slot in{pass, step.from, step.from_ordinal},
                    out{pass, step.to, step.to_ordinal};
                if (step.dependencies && !dependencies_hold(tables, step, progress)) break;
                bool ready = true;
                if (step.from != NONE && !(ready = in.has_arrived()))
                    awaited = in.fifo().peer;
                if (ready && step.to != NONE && !(ready = out.has_room()))
                    awaited = out.fifo().peer;
                if (!warp_all(ready)) break;
                if (!run_step(pass, step)) return false;
                done++;
                if (thread_index() % WARP == 0) store_in_block(progress + lane, done);
            }
            unfinished |= done < steps;
        }
        if (!unfinished) return true;
        if (!warp_all(moved || spin.again(w.signature, Awaits::Data, awaited))) return false;
    }
}

// Calls `action(offset in the caller's buffer, bytes, place in scratch)` for each vector of a pass.
template <class Action>
INLINE void for_staged(const Program& program, u64 pass_offset, u32 chunks, u32 first,
                       Action action) {
    const Work& w = work();
    const u32 length = smaller<u64>(w.chunk_bytes - pass_offset, u32(w.crews) << w.slice_shift);
    const u32 vectors = (length + VECTOR - 1) / VECTOR;
    u8* scratch = part_of(team().areas.scratch, team().rank);
    ROLLED for (u32 i = thread_index(); i < chunks * vectors; i += THREADS) {
        const u32 chunk = i / vectors, at = i % vectors * VECTOR, crew = at >> w.slice_shift;
        const u64 in_block = chunk % program.chunks_per_block * w.chunk_bytes + pass_offset + at;
        const u32 bytes = smaller(bytes_before(length, at), bytes_before(w.bytes, in_block));
        u8* place = scratch +
                    ((crew * program.scratch_chunks + first + chunk - crew) << w.slice_shift) + at;
        action(chunk / program.chunks_per_block * w.bytes + in_block, bytes, place);
    }
}

OUTLINED void stage_in(const Program& program, u64 pass_offset, const u8* buffer, u32 chunks,
                       u32 first, bool scales) {
    for_staged(program, pass_offset, chunks, first, [&](u64 at, u32 bytes, u8* place) {
        Vector v = load_ragged(buffer + at, bytes);
        store_cached(place, scales ? scaled(v) : v);
    });
}

OUTLINED void stage_out(const Program& program, u64 pass_offset) {
    for_staged(program, pass_offset, program.output_chunks, program.staged_output,
               [&](u64 at, u32 bytes, u8* place) {
                   store_ragged(work().output + at, bytes, finished(load_cached(place), at, bytes));
               });
}

OUTLINED bool run_plan() {
    const Work& w = work();
    const u32 words = w.program->words;
    const bool cached = words <= CACHED_PROGRAM_WORDS;
    ROLLED for (u32 i = thread_index(); cached && i < words; i += THREADS)
        block().program[i] = ((const u32*)w.program)[i];
    const Program& program = cached ? *(const Program*)block().program : *w.program;

    // Plans lay their FIFOs out differently, so none may start while a peer is in the one before.
    const u64 meetings = block().counters.meetings + 1, messages = block().counters.messages;
    const bool wipes = messages - block().counters.wiped_at >= WIPE_PERIOD;
    if (wipes) wipe(team().areas.plan_packets, messages);
    arrive(meetings, wipes);
    if (!await_peers(meetings, signatures_agree())) return false;

    const u32 pass_bytes = u32(w.crews) << w.slice_shift;
    const u32 passes =
        ((w.chunk_bytes + pass_bytes - 1) / pass_bytes - block_index() + w.blocks - 1) / w.blocks;
    ROLLED for (u32 index = 0; index < passes; index++) {
        const u64 offset = (u64(index) * w.blocks + block_index()) * pass_bytes;
        const bool staged = smaller(offset + pass_bytes, w.chunk_bytes) > w.unstaged_bytes;
        ROLLED for (u32 i = thread_index(); i < w.crews * program.lanes; i += THREADS)
            block().progress[i] = 0;
        if (staged && program.preloads_output) {
            stage_in(program, offset, w.output, program.output_chunks, program.staged_output,
                     false);
            block_sync();
        }
        if (staged)
            stage_in(program, offset, w.input, program.input_chunks, program.staged_input, true);
        block_sync();
        if (!block_all(run_lanes(&program, index, passes, offset, staged))) return false;
        if (staged) stage_out(program, offset);
        block_sync();
    }

    if (thread_index() == 0) {
        block().counters.meetings = meetings;
        block().counters.messages = messages + u64(passes) * program.most_messages;
        if (wipes) block().counters.wiped_at = messages;
    }
    return true;
}
