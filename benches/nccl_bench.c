/* Times collectives on float32 in device memory, with whichever NCCL or librcx it is linked to.
 *
 *   cc -O2 -Iruntime/capi/include -o nccl_bench benches/nccl_bench.c /path/to/libnccl.so.2 -ldl
 *   ./nccl_bench RANKS OP:BYTES[:registered]...
 *
 * It forks its own ranks, and prints each case with its median in microseconds. BYTES is the size of
 * a rank's larger buffer. A batch of calls starts at a barrier, and ends when the last rank's stream
 * has finished. The OP "copy" is the floor of an allreduce: each rank copies its input to its
 * output. The first line, "init", is the time from asking for the unique ID to the result of a first
 * small allreduce.
 */
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../tests/programs/cuda_driver.h"

#define BATCHES 7
#define BATCH_SECONDS 0.008
#define MOST_RANKS 64
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

enum op { ALLREDUCE, INPLACE, ALLGATHER, ALLTOALL, REDUCE_SCATTER, BROADCAST, COPY };
static const char *const OP_NAMES[] = {"allreduce",     "inplace",   "allgather", "alltoall",
                                       "reducescatter", "broadcast", "copy"};

struct job {
    enum op op;
    size_t count; /* floats in the larger buffer */
    size_t block; /* floats per peer */
    float *in, *out;
};

static struct {
    pthread_barrier_t barrier;
    ncclUniqueId id;
    double seconds[MOST_RANKS];
} *shared;
static int rank, ranks;
static ncclComm_t comm;
static void *stream;

static void fail(const char *message)
{
    fprintf(stderr, "nccl_bench: rank %d: %s\n", rank, message);
    exit(1);
}

static void must(ncclResult_t result)
{
    if (result != ncclSuccess)
        fail(ncclGetLastError(NULL));
}

static ncclResult_t call(const struct job *j)
{
    switch (j->op) {
    case ALLREDUCE:
        return ncclAllReduce(j->in, j->out, j->count, ncclFloat, ncclSum, comm, stream);
    case INPLACE:
        return ncclAllReduce(j->out, j->out, j->count, ncclFloat, ncclSum, comm, stream);
    case ALLGATHER:
        return ncclAllGather(j->in, j->out, j->block, ncclFloat, comm, stream);
    case ALLTOALL:
        return ncclAlltoAll(j->in, j->out, j->block, ncclFloat, comm, stream);
    case REDUCE_SCATTER:
        return ncclReduceScatter(j->in, j->out, j->block, ncclFloat, ncclSum, comm, stream);
    case COPY:
        CU(cuMemcpyAsync, j->out, j->in, j->count * sizeof(float), stream);
        return ncclSuccess;
    default:
        return ncclBcast(j->out, j->count, ncclFloat, 0, comm, stream);
    }
}

/* Small whole numbers, so that sums are exact in any order. */
static float input(size_t of_rank, size_t i)
{
    return (float)(of_rank + 1 + i % 251);
}

static float expected(const struct job *j, size_t i)
{
    if (j->op == ALLGATHER)
        return input(i / j->block, i % j->block);
    if (j->op == ALLTOALL)
        return input(i / j->block, rank * j->block + i % j->block);
    if (j->op == BROADCAST || j->op == COPY)
        return input(j->op == COPY ? rank : 0, i);
    if (j->op == REDUCE_SCATTER)
        i += rank * j->block;
    return ranks * input(0, i) + ranks * (ranks - 1) / 2;
}

static float *host_buffer(const struct job *j)
{
    float *host = malloc(j->count * sizeof(float));
    if (!host)
        fail("out of memory");
    return host;
}

static void fill(const struct job *j)
{
    float *host = host_buffer(j);
    for (size_t i = 0; i < j->count; i++)
        host[i] = input(rank, i);
    cu_copy(j->in, host, j->count * sizeof(float), stream);
    cu_copy(j->out, j->in, j->count * sizeof(float), stream);
    free(host);
}

static void check(const struct job *j)
{
    size_t bytes = j->count * sizeof(float);
    float *host = host_buffer(j);
    cu_copy(j->out, j->in, bytes, stream);
    must(call(j));
    cu_copy(host, j->out, bytes, stream);
    for (size_t i = 0; i < (j->op == REDUCE_SCATTER ? j->block : j->count); i++)
        if (host[i] != expected(j, i))
            fail("wrong result");
    free(host);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double start_together(void)
{
    pthread_barrier_wait(&shared->barrier);
    return now();
}

/* Seconds that the slowest rank took, once its stream has finished. */
static double slowest_since(double start)
{
    double slowest = 0;
    CU(cuStreamSynchronize, stream);
    shared->seconds[rank] = now() - start;
    pthread_barrier_wait(&shared->barrier);
    for (int i = 0; i < ranks; i++)
        slowest = shared->seconds[i] > slowest ? shared->seconds[i] : slowest;
    return slowest;
}

static double batch(const struct job *j, long calls)
{
    double start = start_together();
    for (long i = 0; i < calls; i++)
        must(call(j));
    return slowest_since(start);
}

static void report(const char *name, double seconds)
{
    if (rank == 0)
        printf("%s %.3f\n", name, seconds * 1e6);
    fflush(stdout);
}

static int by_value(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static struct job parse(const char *text)
{
    char name[16];
    long bytes;
    if (sscanf(text, "%15[a-z]:%ld", name, &bytes) != 2 || bytes < (long)sizeof(float))
        fail("a case is OP:BYTES or OP:BYTES:registered, with at least 4 bytes");
    int op = ALLREDUCE;
    while (strcmp(name, OP_NAMES[op]) != 0)
        if (++op == LENGTH(OP_NAMES))
            fail("OP: allreduce, inplace, allgather, alltoall, reducescatter, broadcast or copy");
    struct job j = {.op = op, .count = bytes / sizeof(float)};
    if (op == ALLGATHER || op == ALLTOALL || op == REDUCE_SCATTER) {
        j.block = j.count < (size_t)ranks ? 1 : j.count / ranks;
        j.count = j.block * ranks;
    }
    return j;
}

static void measure(const char *text)
{
    struct job j = parse(text);
    float **buffers[] = {&j.in, &j.out};
    void *registrations[] = {NULL, NULL};
    for (int i = 0; i < 2; i++) {
        CU(cuMemAlloc_v2, buffers[i], j.count * sizeof(float));
        if (strstr(text, ":registered"))
            must(ncclCommRegister(comm, *buffers[i], j.count * sizeof(float), &registrations[i]));
    }
    fill(&j);

    long calls = 1;
    while (batch(&j, calls) < BATCH_SECONDS || batch(&j, calls) < BATCH_SECONDS)
        calls *= 2;
    double times[BATCHES];
    for (int i = 0; i < BATCHES; i++)
        times[i] = batch(&j, calls) / calls;
    qsort(times, BATCHES, sizeof *times, by_value);

    /* Last, so that it takes the path that was timed. */
    check(&j);
    report(text, times[BATCHES / 2]);
    for (int i = 0; i < 2; i++) {
        if (registrations[i])
            must(ncclCommDeregister(comm, registrations[i]));
        CU(cuMemFree_v2, *buffers[i]);
    }
}

static void run_rank(char **cases)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    cu_select_for(rank);
    stream = cu_stream();
    struct job first = {.op = INPLACE, .count = 256};
    CU(cuMemAlloc_v2, &first.out, first.count * sizeof(float));

    double start = start_together();
    if (rank == 0)
        must(ncclGetUniqueId(&shared->id));
    pthread_barrier_wait(&shared->barrier);
    must(ncclCommInitRank(&comm, ranks, shared->id, rank));
    must(call(&first));
    report("init", slowest_since(start));
    for (; *cases; cases++)
        measure(*cases);
    must(ncclCommDestroy(comm));
    exit(0);
}

int main(int argc, char **argv)
{
    int status;
    if (argc < 2 || (ranks = atoi(argv[1])) < 1 || ranks > MOST_RANKS)
        fail("usage: nccl_bench RANKS OP:BYTES[:registered]...");

    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        fail("out of memory");
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, ranks);
    for (rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        if (child < 0)
            fail("cannot start a process");
        if (child == 0)
            run_rank(argv + 2);
    }
    while (wait(&status) > 0)
        if (status != 0)
            return 1;
    return 0;
}
