/* The few functions of CUDA's driver that tests and benchmarks call, so that they build without
 * a toolkit. CU(name, arguments...) calls one, or else its twin in HIP, and exits if it fails. */
#pragma once

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "hip_twins.h"

typedef struct {
    int kind, handle_types, location_kind, device;
    size_t unused[2];
} CuMemProperties;
typedef struct {
    int location_kind, device, flags;
} CuMemAccess;

int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDevicePrimaryCtxReset_v2(int device);
int cuCtxSetCurrent(void *context);
int cuCtxGetDevice(int *device);
int cuMemAlloc_v2(float **buffer, size_t bytes);
int cuMemAllocManaged(float **buffer, size_t bytes, unsigned flags);
int cuMemHostAlloc(float **buffer, size_t bytes, unsigned flags);
int cuMemFree_v2(float *buffer);
int cuMemGetInfo_v2(size_t *free_bytes, size_t *all_bytes);
int cuMemCreate(size_t *handle, size_t bytes, const CuMemProperties *properties, size_t flags);
int cuMemRelease(size_t handle);
int cuMemAddressReserve(char **start, size_t bytes, size_t alignment, char *wanted, size_t flags);
int cuMemMap(char *start, size_t bytes, size_t offset, size_t handle, size_t flags);
int cuMemSetAccess(char *start, size_t bytes, const CuMemAccess *access, size_t count);
int cuMemUnmap(char *start, size_t bytes);
int cuMemcpyAsync(void *to, const void *from, size_t bytes, void *stream);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuStreamWaitValue64_v2(void *stream, void *flag, size_t value, unsigned flags);
int cuStreamWaitEvent(void *stream, void *event, unsigned flags);
int cuEventCreate(void **event, unsigned flags);
int cuEventRecord(void *event, void *stream);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuGraphInstantiateWithFlags(void **instance, void *graph, unsigned long long flags);
int cuGraphLaunch(void *instance, void *stream);

#define CU(name, ...) cu_check(#name, ((__typeof__(&name))cu_find(#name))(__VA_ARGS__))

static inline void *cu_find(const char *name)
{
    void *library = hip_library(RTLD_NOLOAD) ? NULL : dlopen("libcuda.so.1", RTLD_NOW);
    void *function = library ? dlsym(library, name) : hip_twin(name);
    if (!function) {
        fprintf(stderr, "no GPU driver: %s\n", dlerror());
        exit(1);
    }
    return function;
}

static inline void cu_check(const char *name, int status)
{
    if (status != 0) {
        fprintf(stderr, "%s failed with CUDA error %d\n", name, status);
        exit(1);
    }
}

/* Ranks take the GPUs in turn. */
static inline void cu_select_for(int rank)
{
    int count;
    void *context;
    CU(cuInit, 0);
    CU(cuDeviceGetCount, &count);
    CU(cuDevicePrimaryCtxRetain, &context, rank % count);
    CU(cuCtxSetCurrent, context);
}

/* One that does not wait for the default stream. */
static inline void *cu_stream(void)
{
    void *stream;
    CU(cuStreamCreate, &stream, 1);
    return stream;
}

static inline void cu_copy(void *to, const void *from, size_t bytes, void *stream)
{
    CU(cuStreamSynchronize, stream);
    CU(cuMemcpyAsync, to, from, bytes, stream);
    CU(cuStreamSynchronize, stream);
}
