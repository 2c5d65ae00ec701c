/* cpu_bench.c's calls, through rcx's C interface. */
#include <rcx.h>

static ncclComm_t comm;

static void must(ncclResult_t result)
{
    if (result != ncclSuccess)
        require(0, ncclGetLastError(NULL));
}

static void join(void)
{
    must(rcxCommInitWorld(&comm));
    must(ncclCommUserRank(comm, &rank));
    must(ncclCommCount(comm, &ranks));
}

static void leave(void)
{
    must(ncclCommDestroy(comm));
}

static void *allocate(size_t bytes)
{
    void *start = NULL;
    if (job.memory == LIBRARY)
        must(ncclMemAlloc(&start, bytes));
    return start || posix_memalign(&start, 4096, bytes) == 0 ? start : NULL;
}

static void release(void *start)
{
    job.memory == LIBRARY ? must(ncclMemFree(start)) : free(start);
}

static void barrier(void)
{
    int nothing = 0;
    must(ncclAllReduce(&nothing, &nothing, 1, ncclInt, ncclSum, comm, NULL));
}

static void call(void)
{
    ncclDataType_t type = job.type == F32 ? ncclFloat : job.type == F16 ? ncclHalf : ncclBfloat16;
    const void *in = job.op == INPLACE ? job.out : job.in;
    if (job.op == ALLREDUCE || job.op == INPLACE)
        must(ncclAllReduce(in, job.out, job.block, type, ncclSum, comm, NULL));
    else if (job.op == ALLGATHER)
        must(ncclAllGather(in, job.out, job.block, type, comm, NULL));
    else if (job.op == ALLTOALL)
        must(ncclAlltoAll(in, job.out, job.block, type, comm, NULL));
    else if (job.op == REDUCE_SCATTER)
        must(ncclReduceScatter(in, job.out, job.block, type, ncclSum, comm, NULL));
    else
        must(ncclBcast(job.out, job.block, type, 0, comm, NULL));
}
