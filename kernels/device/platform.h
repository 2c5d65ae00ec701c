// All that differs between CUDA and HIP. No vendor header is needed.
//
// A build for the CPU defines the same names itself, and RCX_OWN_PLATFORM.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// abi.h, which is generated from Rust, uses these names.
using AtomicU64 = u64;
template <class T>
using MaybeUninit = T;
using BytePtr = u8*;
using WordPtr = u64*;

// What a thread moves with one instruction.
using Vector = u32 __attribute__((vector_size(16)));

#ifndef RCX_OWN_PLATFORM

#define INLINE static __attribute__((device, always_inline)) inline
#define METHOD __attribute__((device, always_inline))
// A lambda that is not inlined would take the registers that it captures to the stack.
#define INLINED __attribute__((always_inline))
#define OUTLINED static __attribute__((device, noinline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("nounroll")
#define PER_CTA(Type, name)                           \
    static __attribute__((shared)) Type name##_storage; \
    INLINE Type& name() { return name##_storage; }

constexpr u32 THREADS = 512;
// Polls between two reads of the abort flag, which is in host memory and so slow to read.
constexpr u32 POLLS_PER_CHECK = 4096;
// Flags are cleared after this many messages, long before their 32 bits repeat.
constexpr u64 CLEAR_PERIOD = 1ull << 30;

template <class T>
INLINE auto* in_global(T* pointer) {
    return (__attribute__((address_space(1))) T*)pointer;
}

// Flags between GPUs, and between a GPU and its host. Each has one writer.
INLINE u64 load_relaxed(const u64* flag) {
    return __scoped_atomic_load_n(in_global(flag), __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}
INLINE u64 load_acquire(const u64* flag) {
    return __scoped_atomic_load_n(in_global(flag), __ATOMIC_ACQUIRE, __MEMORY_SCOPE_SYSTEM);
}
INLINE void store_relaxed(u64* flag, u64 value) {
    __scoped_atomic_store_n(in_global(flag), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}
INLINE void store_release(u64* flag, u64 value) {
    __scoped_atomic_store_n(in_global(flag), value, __ATOMIC_RELEASE, __MEMORY_SCOPE_SYSTEM);
}

// Sets a flag in this GPU's own memory. True for the one thread that found it clear.
INLINE bool claim(u32* flag) {
    return !__scoped_atomic_exchange_n(in_global(flag), 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

// Sets bits of a word in this GPU's own memory, and returns what it was.
INLINE u32 set_bits(u32* word, u32 bits) {
    return __scoped_atomic_fetch_or(in_global(word), bits, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

// Adds to two adjacent words in this GPU's own memory as one number, and returns what that was.
INLINE u64 add_to_pair(u32* pair, u64 step) {
    return __scoped_atomic_fetch_add(in_global((u64*)pair), step, __ATOMIC_RELAXED,
                                     __MEMORY_SCOPE_SYSTEM);
}

// Adds to a number in the CTA's shared memory, and returns what it was.
INLINE u32 add_in_cta(u32* number, u32 step) {
    return __scoped_atomic_fetch_add(number, step, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

// Makes what this thread has seen visible to whoever acquires one of its later stores.
INLINE void release_fence() {
    __scoped_atomic_thread_fence(__ATOMIC_ACQ_REL, __MEMORY_SCOPE_SYSTEM);
}
// Orders a store before a later load, for every GPU and the host.
INLINE void fence() { __scoped_atomic_thread_fence(__ATOMIC_SEQ_CST, __MEMORY_SCOPE_SYSTEM); }
// Makes what this thread has seen visible to the GPU's later kernels.
INLINE void release_in_gpu() {
    __scoped_atomic_thread_fence(__ATOMIC_ACQ_REL, __MEMORY_SCOPE_DEVICE);
}

#if defined(__NVPTX__)

#define KERNEL extern "C" __attribute__((global, launch_bounds(THREADS, 1)))
#define IN_PLACE __attribute__((grid_constant))
constexpr u32 WARP = 32;

INLINE void relax() {}

// From sm_90 on, a launch may start before the stream's last one has ended.
INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE u64 read_timer() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds)::"memory");
    return nanoseconds;
}

INLINE u32 thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
INLINE u32 cta_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }

// A barrier of the CTA's threads, or of the warp's. True if all of them passed true.
INLINE bool cta_all(bool vote) { return __nvvm_bar0_and(vote); }
INLINE bool warp_all(bool vote) {
    __nvvm_bar_warp_sync(~0u);
    return __nvvm_vote_all_sync(~0u, vote);
}

// A barrier of the warp's threads that returns the least of their values.
INLINE u32 warp_min(u32 value) {
    __nvvm_bar_warp_sync(~0u);
#if __CUDA_ARCH__ >= 800
    return __nvvm_redux_sync_umin(value, ~0u);
#else
    UNROLL for (u32 apart = 1; apart < WARP; apart *= 2)
        value = __builtin_elementwise_min(value, u32(__nvvm_shfl_sync_bfly_i32(~0u, value, apart, 31)));
    return value;
#endif
}

// Flags between the warps of a CTA, in its shared memory. For PTX, clang's own atomics would widen
// the scope to the whole system, and so cost a microsecond.
INLINE u32 shared_address(const u32* flag) { return u64((__attribute__((address_space(3))) const u32*)flag); }
INLINE u32 load_in_cta(const u32* flag) {
    u32 value;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(shared_address(flag)) : "memory");
    return value;
}
INLINE void store_in_cta(u32* flag, u32 value) {
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(flag)), "r"(value) : "memory");
}

// The workers' stores need nothing more than their release to the CTA, since a later fence by
// another thread covers them.
INLINE void end_own_stores() {}

// Adds to a number in this GPU's own memory, and returns the sum. It acquires and releases, which
// clang's own atomic addition does not do for PTX.
INLINE u32 count_up(u32* number, u32 step) {
    u32 old;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(old)
                 : "l"(number), "r"(step)
                 : "memory");
    return old + step;
}

#if __CUDA_ARCH__ >= 800
#define RCX_NARROWS_PAIRS
// Both round to nearest even, and give 0x7fff for every NaN.
INLINE u32 narrow_bf16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
INLINE u32 narrow_f16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

#if __CUDA_ARCH__ >= 800
#define RCX_ADDS_PAIRS
// Each rounds once, and so gives the bits of a sum in f32.
INLINE u32 add_bf16_pairs(u32 a, u32 b) {
    u32 sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3f803f80), "r"(b));
    return sum;
}
INLINE u32 add_f16_pairs(u32 a, u32 b) {
    u32 sum;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}
#endif

#if __CUDA_ARCH__ >= 900
#define RCX_CONVERTS_FP8
// Two 8-bit floats, as a pair of f16, which holds them exactly.
INLINE u32 widen_fp8_pair(bool is_e4m3, u16 pair) {
    u32 halves;
    if (is_e4m3)
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    else
        asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return halves;
}
// It rounds to nearest even, saturates, and gives 0x7f for every NaN.
INLINE u32 narrow_fp8_pair(bool is_e4m3, float low, float high) {
    u16 pair;
    if (is_e4m3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

#define VECTOR_ACCESS(name, load, store)                                                        \
    INLINE Vector load_##name(const u8* from) {                                                 \
        u32 v[4];                                                                               \
        asm volatile(load ".v4.u32 {%0, %1, %2, %3}, [%4];"                                     \
                     : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])                           \
                     : "l"(from)                                                                \
                     : "memory");                                                               \
        return Vector{v[0], v[1], v[2], v[3]};                                                  \
    }                                                                                           \
    [[maybe_unused]] INLINE void store_##name(u8* to, Vector v) {                               \
        asm volatile(store ".v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(v[0]), "r"(v[1]), "r"(v[2]), \
                     "r"(v[3]), "l"(to)                                                         \
                     : "memory");                                                               \
    }
// Data that is touched once, and should leave the cache first.
VECTOR_ACCESS(streaming, "ld.global.cs", "st.global.cs")
// Data that should stay in L2 until it is read.
VECTOR_ACCESS(cached, "ld.global.cg", "st.global.cg")
// Data that another GPU or the host may have written since this GPU last read it.
VECTOR_ACCESS(shared, "ld.volatile.global", "st.volatile.global")

// Each 8-byte half is one relaxed atomic access.
INLINE Vector load_packet(const u8* from) {
    u64 low, high;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(low), "=l"(high)
                 : "l"(from)
                 : "memory");
    return Vector{u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}
INLINE void store_packet(u8* to, Vector v) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%2], {%0, %1};" ::"l"(v[0] | u64(v[1]) << 32),
                 "l"(v[2] | u64(v[3]) << 32), "l"(to)
                 : "memory");
}

// The whole warp calls these. The lanes of a line must reach the access together, so one statement
// has both their barrier and the condition.
INLINE void load_line(const u8* from, bool is_active, Vector& v) {
    u32 a = v[0], b = v[1], c = v[2], d = v[3];
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; bar.warp.sync -1;"
                 "@p ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(a), "+r"(b), "+r"(c), "+r"(d)
                 : "l"(from), "r"(u32(is_active))
                 : "memory");
    v = Vector{a, b, c, d};
}
INLINE void store_line(u8* to, bool is_active, Vector v) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; bar.warp.sync -1;"
                 "@p st.volatile.global.v4.u32 [%4], {%0, %1, %2, %3}; }" ::"r"(v[0]),
                 "r"(v[1]), "r"(v[2]), "r"(v[3]), "l"(to), "r"(u32(is_active))
                 : "memory");
}

#elif defined(__AMDGCN__)

// Two waves on each of a compute unit's four SIMDs make a CTA.
#define KERNEL \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS),                \
                              amdgpu_waves_per_eu(2)))
#define IN_PLACE
constexpr u32 WARP = 64;

// Leaves the SIMD to waves that have work.
INLINE void relax() { __builtin_amdgcn_s_sleep(1); }

INLINE void await_earlier_kernels() {}

INLINE u64 read_timer() { return __builtin_amdgcn_s_memrealtime(); }

INLINE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
INLINE u32 cta_index() { return __builtin_amdgcn_workgroup_id_x(); }

INLINE bool warp_all(bool vote) {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "workgroup");
    __builtin_amdgcn_wave_barrier();
    return __builtin_amdgcn_ballot_w64(!vote) == 0;
}

INLINE u32 warp_min(u32 value) {
    warp_all(true);
    UNROLL for (u32 apart = 1; apart < WARP; apart *= 2) {
        const u32 lane = thread_index() % WARP ^ apart;
        value = __builtin_elementwise_min(value, u32(__builtin_amdgcn_ds_bpermute(4 * lane, value)));
    }
    return value;
}

INLINE u32 load_in_cta(const u32* flag) {
    return __scoped_atomic_load_n(flag, __ATOMIC_ACQUIRE, __MEMORY_SCOPE_WRKGRP);
}
INLINE void store_in_cta(u32* flag, u32 value) {
    __scoped_atomic_store_n(flag, value, __ATOMIC_RELEASE, __MEMORY_SCOPE_WRKGRP);
}

// A release by one wave does not wait for another's stores, so each waits for its own.
INLINE void end_own_stores() { __builtin_amdgcn_s_waitcnt(0); }

INLINE void barrier() {
    end_own_stores();
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

INLINE bool cta_all(bool vote) {
    static __attribute__((shared)) bool votes[THREADS / WARP];
    votes[thread_index() / WARP] = warp_all(vote);
    barrier();
    bool all = true;
    for (bool each : votes) all &= each;
    barrier();
    return all;
}

INLINE u32 count_up(u32* number, u32 step) {
    return __scoped_atomic_add_fetch(in_global(number), step, __ATOMIC_ACQ_REL,
                                     __MEMORY_SCOPE_DEVICE);
}

INLINE Vector load_streaming(const u8* from) {
    return __builtin_nontemporal_load(in_global((const Vector*)from));
}
INLINE void store_streaming(u8* to, Vector v) {
    __builtin_nontemporal_store(v, in_global((Vector*)to));
}
INLINE Vector load_cached(const u8* from) { return *in_global((const Vector*)from); }
INLINE Vector load_shared(const u8* from) { return load_cached(from); }
INLINE void store_cached(u8* to, Vector v) { *in_global((Vector*)to) = v; }

INLINE Vector load_packet(const u8* from) {
    u64 low = load_relaxed((const u64*)from), high = load_relaxed((const u64*)from + 1);
    return Vector{u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
}
INLINE void store_packet(u8* to, Vector v) {
    store_relaxed((u64*)to, v[0] | u64(v[1]) << 32);
    store_relaxed((u64*)to + 1, v[2] | u64(v[3]) << 32);
}

// The host never allows LL128 on these GPUs.
INLINE void load_line(const u8*, bool, Vector&) { __builtin_trap(); }
INLINE void store_line(u8*, bool, Vector) { __builtin_trap(); }

#endif
#endif
