/* The training example with its buffers in the stand-in driver's device memory, which the CPU can
 * compute on. It takes the place of the example's device.h. */
#define TRAIN_DEVICE_H_

#include "../../programs/cuda_driver.h"

#define DEVICE_NAME "GPU"
#define KERNEL static void
#define FOR_EACH(i, count) for (int i = 0; i < (count); i++)
#define RUN(kernel, ...) (CU(cuStreamSynchronize, NULL), kernel(__VA_ARGS__))

static void *host_zeros(size_t bytes)
{
    return calloc(bytes, 1);
}

static void device_select(void)
{
    cu_select_for(atoi(getenv("RCX_DEVICE")));
}

static void *device_zeros(size_t bytes)
{
    float *memory;
    CU(cuMemAlloc_v2, &memory, bytes);
    return memset(memory, 0, bytes);
}

static void device_copy(void *to, const void *from, size_t bytes)
{
    cu_copy(to, from, bytes, NULL);
}

static void device_free(void *memory)
{
    CU(cuMemFree_v2, memory);
}

#include "../../../examples/train/train.c"
