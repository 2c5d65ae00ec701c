/* Times one NCCL collective on float32 in device memory; prints "bytes median_us min_us" lines.
 *
 *   cc -O2 -Iruntime/include -o nccl_bench benches/nccl_bench.c /path/to/libnccl.so.2 -ldl
 *   ./nccl_bench RANKS OP BYTES...
 *
 * It forks its own ranks. OP, BYTES and the method are those of mpi_bench.c; a batch ends when its
 * stream has finished.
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
#define BATCH_SECONDS 0.04
#define MOST_RANKS 64
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

enum op { ALLREDUCE, INPLACE, ALLGATHER, ALLTOALL, REDUCE_SCATTER, BROADCAST };
static const char *const OP_NAMES[] = {"allreduce", "inplace",       "allgather",
                                       "alltoall",  "reducescatter", "broadcast"};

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
    if (j->op == BROADCAST)
        return input(0, i);
    if (j->op == REDUCE_SCATTER)
        i += rank * j->block;
    return ranks * input(0, i) + ranks * (ranks - 1) / 2;
}

static void check(const struct job *j)
{
    size_t bytes = j->count * sizeof(float);
    float *host = malloc(bytes);
    if (!host)
        fail("out of memory");
    for (size_t i = 0; i < j->count; i++)
        host[i] = input(rank, i);
    cu_copy(j->in, host, bytes, stream);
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

/* Seconds that the slowest rank took for this many calls. */
static double batch(const struct job *j, long calls)
{
    pthread_barrier_wait(&shared->barrier);
    double start = now(), slowest = 0;
    for (long i = 0; i < calls; i++)
        must(call(j));
    CU(cuStreamSynchronize, stream);
    shared->seconds[rank] = now() - start;
    pthread_barrier_wait(&shared->barrier);
    for (int i = 0; i < ranks; i++)
        slowest = shared->seconds[i] > slowest ? shared->seconds[i] : slowest;
    return slowest;
}

static int by_value(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void measure(enum op op, long bytes)
{
    if (bytes < (long)sizeof(float))
        fail("BYTES must be a number, and at least 4");
    struct job j = {.op = op, .count = bytes / sizeof(float)};
    if (op == ALLGATHER || op == ALLTOALL || op == REDUCE_SCATTER) {
        j.block = j.count < (size_t)ranks ? 1 : j.count / ranks;
        j.count = j.block * ranks;
    }
    CU(cuMemAlloc_v2, &j.in, j.count * sizeof(float));
    CU(cuMemAlloc_v2, &j.out, j.count * sizeof(float));
    check(&j);

    long calls = 1;
    while (batch(&j, calls) < BATCH_SECONDS || batch(&j, calls) < BATCH_SECONDS)
        calls *= 2;
    double times[BATCHES];
    for (int i = 0; i < BATCHES; i++)
        times[i] = batch(&j, calls) / calls;
    qsort(times, BATCHES, sizeof *times, by_value);

    if (rank == 0) {
        printf("%zu %.3f %.3f\n", j.count * sizeof(float), times[BATCHES / 2] * 1e6,
               times[0] * 1e6);
        fflush(stdout);
    }
    CU(cuMemFree_v2, j.in);
    CU(cuMemFree_v2, j.out);
}

static void run_rank(enum op op, char **sizes)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    cu_select_for(rank);
    stream = cu_stream();
    if (rank == 0)
        must(ncclGetUniqueId(&shared->id));
    pthread_barrier_wait(&shared->barrier);
    must(ncclCommInitRank(&comm, ranks, shared->id, rank));
    for (; *sizes; sizes++)
        measure(op, atol(*sizes));
    must(ncclCommDestroy(comm));
    exit(0);
}

int main(int argc, char **argv)
{
    if (argc < 4 || (ranks = atoi(argv[1])) < 1 || ranks > MOST_RANKS)
        fail("usage: nccl_bench RANKS OP BYTES...");
    int op = ALLREDUCE, status;
    while (strcmp(argv[2], OP_NAMES[op]) != 0)
        if (++op == LENGTH(OP_NAMES))
            fail("OP: allreduce, inplace, allgather, alltoall, reducescatter or broadcast");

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
            run_rank(op, argv + 3);
    }
    while (wait(&status) > 0)
        if (status != 0)
            return 1;
    return 0;
}
