/* The same few operations on a CPU and on a GPU, so that the model is written once.
 *
 * A KERNEL's FOR_EACH is a plain loop on the CPU. On the GPU its iterations run in parallel, so none
 * may touch what another writes. Everything is on the NULL stream, and so happens in order. */
#ifndef TRAIN_DEVICE_H_
#define TRAIN_DEVICE_H_

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void* host_zeros(size_t bytes) {
    void* memory = calloc(bytes, 1);
    if (memory == NULL) {
        fprintf(stderr, "train: out of memory for %zu bytes\n", bytes);
        exit(1);
    }
    return memory;
}

#if defined(__CUDACC__) || defined(__HIPCC__)

#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#endif

#define DEVICE_NAME "GPU"
#define KERNEL static __global__ void
#define FOR_EACH(i, count) \
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
#define RUN(kernel, ...)                               \
    do {                                               \
        kernel<<<64, 256>>>(__VA_ARGS__);              \
        check_gpu(GPU(GetLastError)(), "run " #kernel); \
    } while (0)

static void check_gpu(GPU(Error_t) result, const char* attempt) {
    if (result == GPU(Success)) return;
    fprintf(stderr, "train: cannot %s: %s\n", attempt, GPU(GetErrorString)(result));
    exit(1);
}

static void device_select(void) {
    const char* device = getenv("RCX_DEVICE");
    check_gpu(GPU(SetDevice)(device == NULL ? 0 : atoi(device)),
              "select a GPU (a build with a plain C compiler needs none)");
}

static void* device_zeros(size_t bytes) {
    void* memory = NULL;
    check_gpu(GPU(Malloc)(&memory, bytes), "allocate GPU memory");
    check_gpu(GPU(Memset)(memory, 0, bytes), "clear GPU memory");
    return memory;
}

/* In either direction, after the work that is already enqueued. */
static void device_copy(void* to, const void* from, size_t bytes) {
    check_gpu(GPU(Memcpy)(to, from, bytes, GPU(MemcpyDefault)), "copy to or from the GPU");
}

static void device_free(void* memory) { check_gpu(GPU(Free)(memory), "free GPU memory"); }

#else

#define DEVICE_NAME "CPU"
#define KERNEL static void
#define FOR_EACH(i, count) for (int i = 0; i < (count); i++)
#define RUN(kernel, ...) kernel(__VA_ARGS__)

static void device_select(void) {}
static void* device_zeros(size_t bytes) { return host_zeros(bytes); }
static void device_copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
static void device_free(void* memory) { free(memory); }

#endif

#endif
