// Tells ThreadSanitizer what orders a GPU's threads. In an ordinary build this does nothing.
//
// Each GPU thread is a thread to the sanitizer, and a switch between two orders nothing. Only a
// launch, a barrier, an acquire and a release do. The sanitizer has no scopes, so a scope that is too
// narrow goes unnoticed.
#pragma once

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
constexpr bool CHECKS_RACES = true;
#else
constexpr bool CHECKS_RACES = false;
constexpr unsigned __tsan_switch_to_fiber_no_sync = 0;
static inline void __tsan_acquire(void*) {}
static inline void __tsan_release(void*) {}
static inline void* __tsan_create_fiber(unsigned) { return nullptr; }
static inline void* __tsan_get_current_fiber() { return nullptr; }
static inline void __tsan_switch_to_fiber(void*, unsigned) {}
#endif

// For a function that writes the stand-in's own state, which a GPU does not have.
#define UNCHECKED __attribute__((no_sanitize("thread")))

UNCHECKED static inline void run_as(void* thread) {
    __tsan_switch_to_fiber(thread, __tsan_switch_to_fiber_no_sync);
}

// The sanitizer ignores fences. So each GPU thread has a second one, which has seen only what the
// first had seen at its last fence, and which releases that with each of the first's relaxed stores.
struct CheckedThread {
    void *self = __tsan_create_fiber(0), *at_last_fence = __tsan_create_fiber(0);

    UNCHECKED void note_fence() {
        __tsan_release(&at_last_fence);
        run_as(at_last_fence);
        __tsan_acquire(&at_last_fence);
        run_as(self);
    }

    UNCHECKED void note_relaxed_store(void* flag) {
        run_as(at_last_fence);
        __tsan_release(flag);
        run_as(self);
    }
};

// The words in which receivers give slots back. Only credits get more order than the source asks for.
// The kernel stores a credit without a release, since it has used the values that it loaded from the
// slot, so those loads have completed. That holds on GPUs, but in no language's memory model.
struct Credits {
    static constexpr unsigned MOST = 1024;
    const void* words[MOST];
    unsigned count;

    UNCHECKED bool has(const void* word) const {
        for (unsigned i = 0; CHECKS_RACES && i < count; i++)
            if (words[i] == word) return true;
        return false;
    }

    UNCHECKED void add(const void* word) {
        if (!CHECKS_RACES || has(word)) return;
        if (count == MOST) __builtin_trap();
        words[count++] = word;
    }
};
