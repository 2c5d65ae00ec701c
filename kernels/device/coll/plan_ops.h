// Reads a plan's tables, and works out an op's message numbers and addresses in one pass.
#pragma once

#include "../move/queue.h"
#include "../proto/conn.h"

INLINE const Plan& plan() { return cta().plan; }

// Calls `action(conn, message)` for each message of an op, with the lanes of a warp.
template <class Action>
INLINE void for_each_message(u32 op, Action action) {
    const Span messages = plan().ops[op].messages;
    ROLLED for (u32 i = lane_index(); i < messages.count; i += WARP) {
        const OpMessage message = plan().messages[messages.first + i];
        action(plan().conns[message.fifo], message);
    }
}

INLINE const Signature* signature_if_first(const Conn& conn, u64 number) {
    return number == conn.base + 1 ? &work().signature : nullptr;
}

INLINE void poll(Conn& conn, u64 number) {
    conn.granted =
        poll_grant(conn, number, conn.is_send ? nullptr : signature_if_first(conn, number));
}

// One of a CTA's passes.
struct Pass {
    u32 index;
    // The first of the passes that are interleaved with it, and their count.
    u32 group_start, group_size;
    // Where its slice starts in each chunk.
    u64 offset;
    u32 bytes;

    METHOD Pass(u32 index) : index(index) {
        const PlanWork& w = work().plan;
        const u32 interleaved = w.protocol == Protocol::Simple ? INTERLEAVED : 1;
        group_start = index & -interleaved,
        group_size = smaller(interleaved, plan().passes - group_start);
        offset = (u64(index) * work().ctas + cta_index()) * w.slice_bytes;
        bytes = smaller<u64>(w.chunk_bytes - offset, w.slice_bytes);
    }

    // Of things that come `count` to a pass, how many come before this pass's `ordinal`th.
    METHOD u64 position(u32 count, u32 ordinal) const {
        return u64(group_start) * count + ordinal * group_size + (index - group_start);
    }

    METHOD u64 number(const Conn& conn, u32 ordinal) const {
        return conn.base + position(conn.messages_per_pass, ordinal) + 1;
    }

    METHOD Place locate(const Operand& operand) const {
        const DevWork& w = work();
        const OperandKind kind = OperandKind(operand.kind_and_index >> KIND_SHIFT);
        const u32 index_in_kind = operand.kind_and_index % (1 << KIND_SHIFT);
        Place it = place_of(PlaceKind::Padded, nullptr);
        it.stride = padded(bytes);
        if (w.averages) it.weight = operand.weight;
        if (kind == OperandKind::Fifo) {
            const Conn& conn = plan().conns[index_in_kind];
            const u64 message = number(conn, operand.ordinal);
            it.data = slot_of(conn, message);
            if (conn.is_ll) it.kind = PlaceKind::Flagged, it.peer = conn.peer;
            if (conn.is_ll && w.plan.protocol == Protocol::LL128)
                it.number = message, it.stride = bytes_in_lines(bytes);
            else
                it.flag = message, it.apart = conn.slot_bytes / 2;
        } else if (kind == OperandKind::Scratch) {
            it.data = w.plan.scratch + u64(cta_index()) * w.plan.scratch_stride +
                      index % WINDOW * plan().header->scratch_chunks * w.plan.slice_bytes;
        } else {
            u8* block =
                (kind == OperandKind::Output ? w.output : w.input) + index_in_kind * w.bytes;
            it.kind = kind == OperandKind::ScaledInput ? PlaceKind::Scaled : PlaceKind::Caller;
            it.data = block + offset, it.stride = w.plan.chunk_bytes;
            // Only where a block is one chunk does a move go on into the next block.
            if (plan().header->chunks_per_block > 1) it.end = u64(block + w.bytes);
        }
        it.data += operand.chunk * it.stride;
        return it;
    }

    // These two write every `step`th operand or move of a batch to the queue, from `first` on.
    METHOD void queue_places(const Batch& batch, u32 first_place, u32 first, u32 step) const {
        ROLLED for (u32 i = first; i < batch.operands.count; i += step)
            place_at(first_place + i) = locate(plan().operands[batch.operands.first + i]);
    }

    METHOD void queue_moves(const Batch& batch, u32 first_move, u32 first_place, u32 first,
                            u32 step) const {
        const u64 aligned = work().plan.aligned_bytes;
        const u32 whole = aligned > offset ? smaller<u64>(aligned - offset, bytes) : 0;
        ROLLED for (u32 i = first; i < batch.moves.count; i += step) {
            const Move given = plan().moves[batch.moves.first + i];
            QueuedMove it{};
            it.grid.chunks = given.chunks;
            it.sources = given.sources;
            it.targets = given.targets;
            it.first_place = first_place + given.first_operand - batch.operands.first;
            it.divisor = work().averages ? given.divisor : 1;
            it.is_flagged = given.is_flagged;
            it.scales = given.scales;
            it.finishes = given.finishes;
            it.ends_batch = i == batch.moves.count - 1;
            choose_loop(it);
            put_move(first_move + i, it, bytes, whole);
        }
    }

    METHOD u32 message_bytes(OpMessage message) const { return message.chunks * padded(bytes); }
};
