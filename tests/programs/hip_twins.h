/* Finds what HIP has in place of a function of CUDA's driver, so that the same test programs run on
 * AMD's GPUs. */
#pragma once

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static inline void *hip_library(int flags)
{
    void *library = dlopen("libamdhip64.so.7", RTLD_NOW | flags);
    return library ? library : dlopen("libamdhip64.so.6", RTLD_NOW | flags);
}

#define HIP(name, ...) ((int (*)(__VA_ARGS__))dlsym(hip_library(0), #name))

/* A device's number plus one stands for its context. */
static inline int hip_retain(intptr_t *context, int device)
{
    *context = device + 1;
    return 0;
}

static inline int hip_select(intptr_t context)
{
    return HIP(hipSetDevice, int)(context - 1);
}

static inline int hip_copy(void *to, const void *from, size_t bytes, void *stream)
{
    const int any_direction = 4;
    return HIP(hipMemcpyAsync, void *, const void *, size_t, int, void *)(to, from, bytes,
                                                                          any_direction, stream);
}

static inline void *hip_twin(const char *name)
{
    static const char *const renamed[][2] = {
        {"cuDeviceGetCount", "hipGetDeviceCount"},  {"cuMemAlloc_v2", "hipMalloc"},
        {"cuMemAllocManaged", "hipMallocManaged"},  {"cuMemHostAlloc", "hipHostMalloc"},
        {"cuMemFree_v2", "hipFree"},                {"cuMemFreeHost", "hipHostFree"},
        {"cuStreamCreate", "hipStreamCreateWithFlags"}, {"cuEventCreate", "hipEventCreateWithFlags"},
    };
    void *library = hip_library(0);
    if (!library) return NULL;
    if (!strcmp(name, "cuDevicePrimaryCtxRetain")) return (void *)hip_retain;
    if (!strcmp(name, "cuCtxSetCurrent")) return (void *)hip_select;
    if (!strcmp(name, "cuMemcpyAsync")) return (void *)hip_copy;
    for (size_t i = 0; i < sizeof renamed / sizeof *renamed; i++) {
        if (!strcmp(name, renamed[i][0])) return dlsym(library, renamed[i][1]);
    }
    /* The rest differ in their prefix, and have no "_v2". */
    char twin[80];
    snprintf(twin, sizeof twin, "hip%.*s", (int)strcspn(name + 2, "_"), name + 2);
    return dlsym(library, twin);
}
