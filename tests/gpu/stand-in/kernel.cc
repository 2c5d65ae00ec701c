// The real kernel source, built for the CPU: each GPU thread is a fiber on its stream's thread.
//
// For CUDA, blocks and warps are tiny, so that small calls already take several blocks and rounds.
// For HIP, a warp has its real 64 lanes. Fibers switch at random memory accesses, which shows up a
// missing barrier. races.h has what a build for ThreadSanitizer adds.

#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.

#include "kernel.h"

#include <sched.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>

#include "races.h"

#define RCX_OWN_PLATFORM
#define INLINE static inline
#define METHOD
#define INLINED
#define OUTLINED static
#define UNROLL
#define ROLLED
#define KERNEL static
#define IN_PLACE
#define PER_CTA(Type, name) \
    static Type& name() { return *static_cast<Type*>(running->block->shared.get()); }

#include "../../../kernels/device/platform.h"

constexpr u32 THREADS = THREADS_PER_BLOCK;
constexpr u32 WARP = WARP_SIZE;
constexpr u32 POLLS_PER_CHECK = 64;
constexpr u64 CLEAR_PERIOD = 16;

struct Barrier {
    u32 arrived = 0, generation = 0;
    u32 least = ~0u, result = 0;
    // For the sanitizer. Generations alternate, since one thread may be in the next already.
    u64 clocks[2] = {};
};

struct BlockState {
    Barrier barrier, warp_barriers[THREADS / WARP];
    Vector lane_values[THREADS];
    std::shared_ptr<void> shared;
};

struct Fiber {
    jmp_buf registers;
    std::unique_ptr<char[]> stack;
    BlockState* block = nullptr;
    u32 number = 0;
    bool started = false, done = true;
    CheckedThread checked;
};

static thread_local jmp_buf scheduler;
static thread_local Fiber* running;
static thread_local bool stored;
static thread_local u64 dice;
static thread_local void* stream_thread;
static thread_local Credits credits;
// The sanitizer's clocks for a kernel's start and end.
static thread_local u64 launched, ended;

UNCHECKED static void relax() {
    if (_setjmp(running->registers)) return;
    run_as(stream_thread);
    _longjmp(scheduler, 1);
}

UNCHECKED static void note_store() { stored = true; }

UNCHECKED static void touch(const void* address, u64 alignment) {
    if (u64(address) % alignment) abort();
    dice = dice * 6364136223846793005 + 1;
    if (dice >> 60 == 0) relax();
}

// Returns the least of all members' values.
UNCHECKED static u32 arrive(Barrier& barrier, u32 members, u32 value) {
    if (value < barrier.least) barrier.least = value;
    const u32 generation = barrier.generation;
    __tsan_release(barrier.clocks + generation % 2);
    if (++barrier.arrived == members) barrier = {0, generation + 1, ~0u, barrier.least};
    while (barrier.generation == generation) relax();
    __tsan_acquire(barrier.clocks + generation % 2);
    return barrier.result;
}

static u32 thread_index() { return running->number % THREADS; }
static u32 cta_index() { return running->number / THREADS; }
static bool cta_all(bool vote) { return arrive(running->block->barrier, THREADS, vote); }
static u32 warp_min(u32 value) {
    return arrive(running->block->warp_barriers[thread_index() / WARP], WARP, value);
}
static bool warp_all(bool vote) { return warp_min(vote); }

static u64 load_acquire(const u64* flag) {
    touch(flag, 8);
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}
static void store_release(u64* flag, u64 value) {
    touch(flag, 8);
    __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}
static u64 load_relaxed(const u64* flag) {
    if (!CHECKS_RACES || credits.has(flag)) return load_acquire(flag);
    touch(flag, 8);
    return __atomic_load_n(flag, __ATOMIC_RELAXED);
}
static bool ends_empty_step(const u64* flag);
static void store_relaxed(u64* flag, u64 value) {
    if (!CHECKS_RACES || credits.has(flag) || ends_empty_step(flag)) return store_release(flag, value);
    touch(flag, 8);
    running->checked.note_relaxed_store(flag);
    __atomic_store_n(flag, value, __ATOMIC_RELAXED);
}
static bool claim(u32* flag) { return !__atomic_exchange_n(flag, 1, __ATOMIC_RELAXED); }
static u32 set_bits(u32* word, u32 bits) { return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED); }
static u64 add_to_pair(u32* pair, u64 step) {
    touch(pair, 8);
    return __atomic_fetch_add((u64*)pair, step, CHECKS_RACES ? __ATOMIC_RELAXED : __ATOMIC_SEQ_CST);
}
static u32 add_in_cta(u32* number, u32 step) { return __atomic_fetch_add(number, step, __ATOMIC_RELAXED); }
// Inlined, GCC 12 doubles the old value where the sum replaces the step.
[[gnu::noinline]] static u32 count_up(u32* number, u32 step) {
    touch(number, 4);
    return __atomic_add_fetch(number, step, __ATOMIC_ACQ_REL);
}
static void await_earlier_kernels() {}
static u64 read_timer() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
static u32 load_in_cta(const u32* flag) {
    touch(flag, 4);
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}
static void store_in_cta(u32* flag, u32 value) {
    touch(flag, 4);
    note_store();
    __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}
static void end_own_stores() {}
UNCHECKED static void fence() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    running->checked.note_fence();
}
static void release_in_gpu() { fence(); }
// The switch shows that the check for races can fail.
static const bool drops_fences = getenv("STAND_IN_DROPS_FENCES");
static void release_fence() {
    if (!drops_fences) fence();
}

static Vector load_cached(const u8* from) {
    touch(from, 16);
    return *(const Vector*)from;
}
static void store_cached(u8* to, Vector v) {
    touch(to, 16);
    note_store();
    *(Vector*)to = v;
}
static Vector load_shared(const u8* from) { return load_cached(from); }
static Vector load_streaming(const u8* from) { return load_cached(from); }
static void store_streaming(u8* to, Vector v) { store_cached(to, v); }

static Vector load_packet(const u8* from) {
    u64 low = load_relaxed((const u64*)from), high = load_relaxed((const u64*)from + 1);
    return Vector{u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}
static void store_packet(u8* to, Vector v) {
    note_store();
    store_relaxed((u64*)to, v[0] | u64(v[1]) << 32);
    store_relaxed((u64*)to + 1, v[2] | u64(v[3]) << 32);
}

// A line's first lane makes the access for all of its lanes, and its last word is a sequence lock.
// A load that meets a store gives zeros. With STAND_IN_TEARS_LINES set, stores lose their first word.
constexpr u32 LANES = WARP < 8 ? WARP : 8, LINE_WORDS = 2 * LANES;
constexpr u64 BEING_STORED = ~0ull;

static Vector& lane_value() { return running->block->lane_values[thread_index()]; }

static void store_line(u8* to, bool is_active, Vector v) {
    static const bool tears = getenv("STAND_IN_TEARS_LINES");
    lane_value() = v;
    warp_all(true);
    if (is_active && thread_index() % LANES == 0) {
        touch(to, 8 * LINE_WORDS);
        note_store();
        u64 *line = (u64*)to, *words = (u64*)&lane_value();
        __atomic_store_n(line + LINE_WORDS - 1, BEING_STORED, __ATOMIC_RELEASE);
        for (u32 i = tears; i < LINE_WORDS; i++) __atomic_store_n(line + i, words[i], __ATOMIC_RELEASE);
    }
    warp_all(true);
}

static void load_line(const u8* from, bool is_active, Vector& v) {
    if (is_active && thread_index() % LANES == 0) {
        touch(from, 8 * LINE_WORDS);
        u64 *line = (u64*)from, *words = (u64*)&lane_value();
        const u64 before = __atomic_load_n(line + LINE_WORDS - 1, __ATOMIC_ACQUIRE);
        for (u32 i = 0; i < LINE_WORDS; i++) words[i] = __atomic_load_n(line + i, __ATOMIC_ACQUIRE);
        if (before == BEING_STORED || before != words[LINE_WORDS - 1]) memset(words, 0, 8 * LINE_WORDS);
    }
    warp_all(true);
    if (is_active) v = lane_value();
    warp_all(true);
}

// A FIFO's slots may be closed to the CPU, and so to this build of the kernel.
#define slot_of slot_at_device_address
#define fifo_of_cta fifo_without_noting
#include "../../../kernels/device/proto/conn.h"
#undef slot_of
#undef fifo_of_cta
static u8* slot_of(const DevConn& conn, u64 number) {
    return (u8*)as_seen_by_gpu((char*)slot_at_device_address(conn, number));
}
static DevConn fifo_of_cta(DevConn conn, u32 index) {
    conn = fifo_without_noting(conn, index);
    credits.add(conn.released), credits.add(conn.drained);
    return conn;
}

#ifdef __SANITIZE_THREAD__
// A known race: a CTA copies the whole DevComm with plain loads, while other threads update its counts,
// flags and `peer_reg_addrs`. Of those it uses only the copy of `is_broken`, where either value will do.
// A suppression would not be reliable, since the sanitizer may have lost the load's stack.
[[gnu::noipa]] UNCHECKED static u64 load_unchecked(const u64* word) { return *word; }
static void copy_words(DevComm* to, DevComm* from) {
    for (u32 i = thread_index(); i < sizeof(DevComm) / 8; i += THREADS)
        ((u64*)to)[i] = load_unchecked((u64*)from + i);
}
#endif

#include "../../../kernels/device/kernel.cc"

const unsigned long ARGUMENT_BYTES = sizeof(KernelArgs);
static thread_local KernelArgs argument;

// On a direct path, the arrival after a step without moves has no fence. It only gives back the staging
// slots that the last call read, and so is a credit too.
static bool ends_empty_step(const u64* flag) {
    if (cta_index() >= argument.work_ctas || warp_index() != POSTER) return false;
    for (u32 peer = 0; peer < comm().ranks && peer < MAX_DIRECT_RANKS; peer++) {
        if (flag == arrival(peer, comm().rank))
            return !cta().jobs[load_in_cta(&cta().counts.posted_jobs) % QUEUED_JOBS].step.has_moves;
    }
    return false;
}

UNCHECKED static void fiber_main() {
    for (;;) {
        __tsan_acquire(&launched);
        rcx_kernel(argument);
        __tsan_release(&ended);
        running->done = true;
        relax();
    }
}

[[gnu::noinline]] UNCHECKED static void resume(Fiber& fiber) {
    // The sanitizer writes its reports on this stack.
    constexpr size_t STACK_BYTES = (CHECKS_RACES ? 512 : 64) * 1024;
    running = &fiber;
    if (_setjmp(scheduler)) return;
    if (fiber.started) run_as(fiber.checked.self), _longjmp(fiber.registers, 1);
    fiber.started = true;
    fiber.stack.reset(new char[STACK_BYTES]);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = STACK_BYTES};
    makecontext(&start, fiber_main, 0);
    run_as(fiber.checked.self);
    setcontext(&start);
}

void run_kernel(unsigned blocks, const std::vector<char>& arguments) {
    static thread_local std::deque<Fiber> fibers;
    static thread_local std::deque<BlockState> states;
    memcpy(&argument, arguments.data(), std::min(arguments.size(), sizeof argument));
    while (states.size() < blocks) states.emplace_back().shared = std::make_shared<Cta>();
    while (fibers.size() < blocks * THREADS) fibers.emplace_back();
    for (u32 i = 0; i < blocks * THREADS; i++) {
        fibers[i].block = &states[i / THREADS];
        fibers[i].number = i;
        fibers[i].done = false;
    }
    // A GPU leaves rubbish in shared memory too.
    for (u32 i = 0; i < blocks; i++) memset(states[i].shared.get(), 0xa5, sizeof(Cta));
    stream_thread = __tsan_get_current_fiber();
    credits.count = 0;
    __tsan_release(&launched);

    for (u32 idle_sweeps = 0, unfinished = 1; unfinished;) {
        unfinished = stored = false;
        for (Fiber& fiber : fibers) {
            if (!fiber.done) resume(fiber);
            unfinished |= !fiber.done;
        }
        idle_sweeps = stored ? 0 : idle_sweeps + 1;
        if (idle_sweeps > 64)
            usleep(idle_sweeps > 256 ? 1000 : 50);
        else if (idle_sweeps > 8 && idle_sweeps % 4 == 0)
            sched_yield();
    }
    __tsan_acquire(&ended);
}
