// Sends and receives, on blocks of their own so that they overlap a group's collectives.
//
// A message is cut into pieces, which are dealt to *channels*: one for each crew of each block. Per
// channel, a pair of ranks has a FIFO each way. A warp serves some peers of one channel, and never
// blocks on any of them.
#pragma once

#include "signatures.h"

constexpr u32 PAIR_DEPTH = 2;

// One channel's state toward one peer.
struct PairFlags {
    // Written by the peer: the pieces that it has put in here, and taken out there.
    u64 arrived, taken;
    // Where this rank stands in receiving and in sending, kept between launches.
    Cursor cursors[2];
    // What the sender says of the message that each slot belongs to.
    Signature signatures[PAIR_DEPTH];
};
static_assert(sizeof(PairFlags) == 112);

struct Channel {
    u32 block_number;
    u32 crew;
    const Message* list;
    u32 messages;

    METHOD u32 slot_bytes() const { return team().pair_slot_bytes; }
    METHOD u64 first_offset() const {
        return u64(block_number * team().pair_crews + crew) * slot_bytes();
    }
    METHOD u64 stride() const { return u64(team().pair_blocks * team().pair_crews) * slot_bytes(); }

    METHOD u32 index(u32 owner, u32 other) const {
        return crew * (team().ranks - 1) + other - (other > owner);
    }
    METHOD PairFlags* flags(u32 owner, u32 other) const {
        return (PairFlags*)part_of(team().areas.pair_flags, owner, block_number) +
               index(owner, other);
    }
    METHOD u8* slot(u32 receiver, u32 sender, u64 piece) const {
        u32 at = index(receiver, sender) * PAIR_DEPTH + piece % PAIR_DEPTH;
        return part_of(team().areas.pair_slots, receiver, block_number) + at * slot_bytes();
    }

    // The first message from `from` on that has a piece here. An empty one has one, on channel 0.
    METHOD u32 next_message(u32 from, u32 peer, bool is_send) const {
        for (; from < messages; from++) {
            const Message& message = list[from];
            bool has_piece = first_offset() == 0 || first_offset() < message.bytes;
            if (message.peer == peer && message.is_send == is_send && has_piece) break;
        }
        return from;
    }
};

OUTLINED void copy_piece(u8* to, const u8* from, u32 length) {
    const u32 whole = is_aligned(to) && is_aligned(from) ? length / VECTOR * VECTOR : 0;
    const u32 own = thread_index() % WARP * VECTOR;
    ROLLED for (u32 at = own; at < whole; at += IN_FLIGHT * WARP * VECTOR) {
        Vector v[IN_FLIGHT] = {};
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            if (at + i * WARP * VECTOR < whole) v[i] = load_cached(from + at + i * WARP * VECTOR);
        }
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            if (at + i * WARP * VECTOR < whole) store_cached(to + at + i * WARP * VECTOR, v[i]);
        }
    }
    ROLLED for (u32 at = whole + own; at < length; at += WARP * VECTOR) {
        store_ragged(to + at, bytes_before(length, at),
                     load_ragged(from + at, bytes_before(length, at)));
    }
}

enum class Turn { Done, Moved, Blocked, Failed };

INLINE Turn move_piece(Channel channel, u32 peer, bool is_send) {
    const u32 rank = team().rank;
    Cursor* cursors = block().cursors[channel.index(rank, peer)];
    const Cursor cursor = cursors[is_send];
    if (cursor.message == channel.messages) return Turn::Done;
    const Message& message = channel.list[cursor.message];
    PairFlags *near = channel.flags(rank, peer), *far = channel.flags(peer, rank);
    const bool ready = is_send ? cursor.pieces < PAIR_DEPTH + load_acquire(&near->taken)
                               : cursor.pieces < load_acquire(&near->arrived);
    if (!warp_all(ready)) return Turn::Blocked;

    const bool leads = thread_index() % WARP == 0;
    const u32 length = smaller<u64>(message.bytes - cursor.offset, channel.slot_bytes());
    const Signature mine = message.signature;
    if (is_send) {
        if (leads) far->signatures[cursor.pieces % PAIR_DEPTH] = mine;
        copy_piece(channel.slot(peer, rank, cursor.pieces), message.data + cursor.offset, length);
    } else {
        const Signature theirs = near->signatures[cursor.pieces % PAIR_DEPTH];
        if (!is_same(mine, theirs)) {
            if (leads && break_team()) {
                team().status->mismatch.of_rank[rank] = mine;
                team().status->mismatch.of_rank[peer] = theirs;
                report_mismatch(peer);
            }
            return Turn::Failed;
        }
        copy_piece(message.data + cursor.offset, channel.slot(rank, peer, cursor.pieces), length);
    }

    warp_sync();
    if (leads) {
        Cursor next{cursor.offset + channel.stride(), cursor.pieces + 1, cursor.message};
        if (next.offset >= message.bytes) {
            next = {channel.first_offset(), next.pieces,
                    channel.next_message(cursor.message + 1, peer, is_send)};
        }
        cursors[is_send] = near->cursors[is_send] = next;
        is_send ? store_release(&far->arrived, next.pieces)
                : store_relaxed(&far->taken, next.pieces);
        if (team().gates) store_release(&team().gates[peer].to_messages, 1);
    }
    warp_sync();
    return Turn::Moved;
}

// The host puts a message to this rank itself right after the receive that takes it.
INLINE void copy_to_self(const Channel& channel) {
    ROLLED for (u32 i = 0; (i = channel.next_message(i, team().rank, true)) < channel.messages;
                i++) {
        const Message &send = channel.list[i], &receive = channel.list[i - 1];
        ROLLED for (u64 at = channel.first_offset(); at < send.bytes; at += channel.stride()) {
            copy_piece(receive.data + at, send.data + at,
                       smaller<u64>(send.bytes - at, channel.slot_bytes()));
        }
    }
}

// One that `parks` ends instead of waiting, and the next `resumes` where it stood.
OUTLINED void run_pairs(u32 block_number, const Message* list, u32 messages, bool parks,
                        bool resumes) {
    const Team& t = team();
    const u32 crew_warps = WARPS / t.pair_crews, warp = thread_index() / WARP,
              member = warp % crew_warps;
    const Channel channel{block_number, warp / crew_warps, list, messages};
    const auto for_each_direction = [&](auto action) {
        ROLLED for (u32 turn = 2 * member; turn < 2 * (t.ranks - 1);
                    turn += turn % 2 ? 2 * crew_warps - 1 : 1) {
            action((t.rank + 1 + turn / 2) % t.ranks, turn % 2 == 0);
        }
    };
    for_each_direction([&](u32 peer, bool is_send) {
        if (thread_index() % WARP) return;
        Cursor& kept = channel.flags(t.rank, peer)->cursors[is_send];
        if (!resumes)
            kept = {channel.first_offset(), kept.pieces, channel.next_message(0, peer, is_send)};
        block().cursors[channel.index(t.rank, peer)][is_send] = kept;
    });
    warp_sync();
    if (member == crew_warps - 1 && !resumes) copy_to_self(channel);

    for (Spin spin;;) {
        bool moved = false, failed = false;
        const Message* blocked = nullptr;
        for_each_direction([&](u32 peer, bool is_send) {
            Turn turn = failed ? Turn::Failed : move_piece(channel, peer, is_send);
            moved |= turn == Turn::Moved;
            failed |= turn == Turn::Failed;
            if (turn == Turn::Blocked)
                blocked = list + block().cursors[channel.index(t.rank, peer)][is_send].message;
        });
        if (failed || (!moved && !blocked)) return;
        if (moved) continue;
        if (parks) {
            team_in_arena().blocked_message = blocked - list + 1;
            return;
        }
        Awaits what = blocked->is_send ? Awaits::Receiver : Awaits::Sender;
        if (!warp_all(spin.again(blocked->signature, what, blocked->peer))) return;
    }
}
