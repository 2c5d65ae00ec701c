// Keeps a CTA's warps moving data while it waits for flags and fences.
//
// One warp, the *scheduler*, polls the peers' flags and queues the moves that can run. The
// *workers* take those in order, and never wait for a peer or for each other. Another warp, the
// *poster*, sees when all workers have done a job's moves, pays for the fence, and sets the peers'
// flags.
#pragma once

#include "move.h"

// Set in the counts of moves and jobs once no more will follow.
constexpr u32 CLOSED = 1u << 31;

// The same value for all lanes.
INLINE u32 read_count(const u32* count) { return warp_min(load_in_cta(count)); }

// Makes what any lane has written visible with the count.
INLINE void write_count(u32* count, u32 value) {
    warp_sync();
    if (lane_index() == 0) store_in_cta(count, value);
}

INLINE u32 moves_done_by_all() {
    u32 least = NONE;
    UNROLL for (u32 first = 0; first < WORKERS; first += WARP) {
        if (first + lane_index() < WORKERS)
            least = smaller(least, load_in_cta(cta().counts.done + first + lane_index()));
    }
    return warp_min(least);
}

INLINE Place place_of(PlaceKind kind, u8* data) {
    Place place;
    place.data = data;
    place.stride = 0;
    place.end = ~0ull;
    place.weight = 1;
    place.kind = kind, place.peer = 0;
    return place;
}

// The scheduler's end. All of its lanes call each method. It can write a batch while it waits for
// the peers, since the workers see none until it is published.
struct MoveQueue {
    u32 moves = 0, places = 0, jobs = 0;
    // What the other warps were last seen to have finished with.
    u32 done_moves = 0, done_places = 0, posted_jobs = 0;

    // Waits until a batch fits. Its moves and places then start at `moves` and `places`.
    METHOD void reserve(u32 more_moves, u32 more_places) {
        while (moves + more_moves - done_moves > QUEUED_MOVES ||
               places + more_places - done_places > QUEUED_PLACES) {
            relax();
            done_moves = moves_done_by_all();
            done_places = done_moves == moves ? places : move_at(done_moves).first_place;
            warp_sync();
        }
    }

    METHOD void publish(u32 more_moves, u32 more_places) {
        moves += more_moves, places += more_places;
        write_count(&cta().counts.moves, moves);
    }

    // The poster ends the job once all moves so far are done.
    METHOD void end_job(Job job) {
        job.end_move = moves;
        while (jobs - posted_jobs == QUEUED_JOBS)
            relax(), posted_jobs = read_count(&cta().counts.posted_jobs);
        if (lane_index() == 0) cta().jobs[jobs % QUEUED_JOBS] = job;
        write_count(&cta().counts.jobs, ++jobs);
    }

    METHOD void close() const {
        write_count(&cta().counts.moves, moves | CLOSED);
        write_count(&cta().counts.jobs, jobs | CLOSED);
    }
};

// Where a worker stands: its next move, and its next unit counted from the start of that.
struct Cursor {
    u32 move, unit;
};

INLINE void end_move(Cursor& cursor, bool ends_batch) {
    cursor.move++;
    if (ends_batch) end_own_stores(), write_count(cta().counts.done + warp_index(), cursor.move);
}

// Runs moves until one needs more than a fast loop, or else until the queue is closed, and then
// sets the move to NONE. It calls no function, so that nothing is spilled: the scheduler's polls
// keep emptying L1, and a spill would come back from L2.
template <class R>
OUTLINED Cursor run_fast_moves(Cursor cursor) {
    for (u32 queued = cursor.move;;) {
        while (cursor.move == (queued & ~CLOSED)) {
            if (queued & CLOSED) return {NONE, 0};
            relax();
            queued = read_count(&cta().counts.moves);
        }
        const QueuedMove& move = move_at(cursor.move);
        const u32 units = move.units;
        if (cursor.unit < units) {
            const Loop loop = move.loop;
            if (!is_fast(loop) || cursor.unit >= move.grid.units) return cursor;
            u32 next;
            if (loop == Loop::Copy)
                next = move_tiles<Copier, 1>(move, cursor.unit);
            else if (loop == Loop::SumOf2)
                next = move_tiles<R, 2>(move, cursor.unit);
            else if (loop == Loop::SumOf4)
                next = move_tiles<R, 4>(move, cursor.unit);
            else
                next = move_tiles<R, 8>(move, cursor.unit);
            cursor.unit = next + move.grid.units;
            if (cursor.unit < units) return cursor;
        }
        cursor.unit -= units;
        end_move(cursor, move.ends_batch);
    }
}

OUTLINED void run_worker() {
    for (Cursor cursor{0, warp_index()};;) {
        // A call of another type has no move with a fast sum.
        cursor = with_fast_sum([=]<class R>(R) INLINED { return run_fast_moves<R>(cursor); });
        if (cursor.move == NONE) return;
        cursor.unit = run_move(cursor.move, cursor.unit);
        end_move(cursor, move_at(cursor.move).ends_batch);
    }
}

// Calls `post(job)` for each job as soon as it is queued, so that it can work out its flags before
// it calls `await_moves`.
template <class Post>
INLINE void run_poster(Post post) {
    for (u32 next = 0;;) {
        const u32 queued = read_count(&cta().counts.jobs);
        if (queued == (next | CLOSED)) return;
        if (queued == next) {
            relax();
            continue;
        }
        const Job job = cta().jobs[next % QUEUED_JOBS];
        post(job);
        write_count(&cta().counts.posted_jobs, ++next);
    }
}

INLINE void await_moves(const Job& job) {
    while (moves_done_by_all() < job.end_move) relax();
}

// All threads call this. `schedule` closes the queue, and returns false after an abort.
template <class Schedule, class Post>
INLINE bool run_with_queue(Schedule schedule, Post post) {
    ROLLED for (u32 i = thread_index(); i < sizeof(QueueCounts) / 4; i += THREADS)
        ((u32*)&cta().counts)[i] = 0;
    cta_sync();
    bool ok = true;
    if (warp_index() == SCHEDULER)
        ok = schedule();
    else if (warp_index() == POSTER)
        post();
    else
        run_worker();
    return cta_all(ok);
}
