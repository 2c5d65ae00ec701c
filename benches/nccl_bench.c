/* Times collectives in device memory, with whichever NCCL or librcx it is linked to.
 *
 *   cc -O2 -Iruntime/capi/include -o nccl_bench benches/nccl_bench.c /path/to/libnccl.so.2 -ldl
 *   ./nccl_bench [HOSTSx]RANKS OP:BYTES[:f32][:avg][:registered]...
 *
 * A case sums bfloat16 in ordinary buffers, unless it says otherwise. Registered buffers come from
 * ncclMemAlloc and are made symmetric windows, which is the fastest way in NCCL.
 *
 * It forks its own ranks, and prints each case with its median in microseconds. With "2x4" it makes
 * up 2 hosts of 4 ranks, and gives each host half of the cores. BYTES is the size of a rank's larger
 * buffer. A batch of calls starts at a barrier, and ends when the last rank's stream has finished.
 * In the OP "ring", each rank sends to the next. The first line, "init", is the time from asking for
 * the unique ID to the result of a first small allreduce.
 */
#define _GNU_SOURCE
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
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
/* Inputs repeat after this many elements. It is prime, so that a misplaced piece shows. */
#define PERIOD 251
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

enum op { ALLREDUCE, INPLACE, ALLGATHER, ALLTOALL, REDUCE_SCATTER, BROADCAST, RING };
static const char *const OP_NAMES[] = {"allreduce",     "inplace",   "allgather", "alltoall",
                                       "reducescatter", "broadcast", "ring"};

struct job {
    enum op op;
    size_t count; /* elements in the larger buffer */
    size_t block; /* elements per peer */
    size_t size;  /* bytes in an element */
    ncclDataType_t type;
    ncclRedOp_t reduction;
    char *in, *out;
};

static struct {
    pthread_barrier_t barrier;
    ncclUniqueId id;
    double seconds[MOST_RANKS];
} *shared;
static int rank, ranks, hosts = 1;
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
        return ncclAllReduce(j->in, j->out, j->count, j->type, j->reduction, comm, stream);
    case INPLACE:
        return ncclAllReduce(j->out, j->out, j->count, j->type, j->reduction, comm, stream);
    case ALLGATHER:
        return ncclAllGather(j->in, j->out, j->block, j->type, comm, stream);
    case ALLTOALL:
        return ncclAlltoAll(j->in, j->out, j->block, j->type, comm, stream);
    case REDUCE_SCATTER:
        return ncclReduceScatter(j->in, j->out, j->block, j->type, j->reduction, comm, stream);
    case RING:
        must(ncclGroupStart());
        must(ncclSend(j->in, j->count, j->type, (rank + 1) % ranks, comm, stream));
        must(ncclRecv(j->out, j->count, j->type, (rank + ranks - 1) % ranks, comm, stream));
        return ncclGroupEnd();
    default:
        return ncclBcast(j->out, j->count, j->type, 0, comm, stream);
    }
}

/* Each rank's inputs, and their sums. Whole numbers up to 256 are exact in any order. */
static float inputs[MOST_RANKS][PERIOD], sums[PERIOD];

static void choose_inputs(void)
{
    for (int i = 0; i < PERIOD; i++)
        for (int of_rank = 0; of_rank < ranks; of_rank++)
            sums[i] += inputs[of_rank][i] = rand() % (256 / ranks);
}

/* Writes `count` elements, which are the values from `first` on over `divisor`. */
static void repeat(const struct job *j, char *to, size_t count, const float *values, size_t first,
                   int divisor)
{
    for (size_t i = 0; i < count && i < PERIOD; i++) {
        float value = values[(first + i) % PERIOD] / divisor;
        /* A bfloat16 is the high half of a float. */
        memcpy(to + i * j->size, (char *)&value + sizeof value - j->size, j->size);
    }
    for (size_t done = PERIOD; done < count; done *= 2)
        memcpy(to + done * j->size, to, (done < count - done ? done : count - done) * j->size);
}

/* Returns the bytes of the output. */
static size_t write_expected(const struct job *j, char *to)
{
    int divisor = j->reduction == ncclAvg ? ranks : 1;
    switch (j->op) {
    case ALLGATHER:
    case ALLTOALL:
        for (int peer = 0; peer < ranks; peer++)
            repeat(j, to + peer * j->block * j->size, j->block, inputs[peer],
                   j->op == ALLTOALL ? rank * j->block : 0, 1);
        break;
    case BROADCAST:
        repeat(j, to, j->count, inputs[0], 0, 1);
        break;
    case RING:
        repeat(j, to, j->count, inputs[(rank + ranks - 1) % ranks], 0, 1);
        break;
    case REDUCE_SCATTER:
        repeat(j, to, j->block, sums, rank * j->block, divisor);
        return j->block * j->size;
    default:
        repeat(j, to, j->count, sums, 0, divisor);
    }
    return j->count * j->size;
}

static char *host_buffer(const struct job *j)
{
    char *host = malloc(j->count * j->size);
    if (!host)
        fail("out of memory");
    return host;
}

static void fill(const struct job *j)
{
    char *host = host_buffer(j);
    repeat(j, host, j->count, inputs[rank], 0, 1);
    cu_copy(j->in, host, j->count * j->size, stream);
    cu_copy(j->out, j->in, j->count * j->size, stream);
    free(host);
}

static void check(const struct job *j)
{
    char *actual = host_buffer(j), *expected = host_buffer(j);
    size_t bytes = write_expected(j, expected);
    cu_copy(j->out, j->in, j->count * j->size, stream);
    must(call(j));
    cu_copy(actual, j->out, bytes, stream);
    if (memcmp(actual, expected, bytes) != 0)
        fail("wrong result");
    free(actual);
    free(expected);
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
    if (sscanf(text, "%15[a-z]:%ld", name, &bytes) != 2 || bytes < 4)
        fail("a case is OP:BYTES[:f32][:avg][:registered], with at least 4 bytes");
    int op = ALLREDUCE;
    while (strcmp(name, OP_NAMES[op]) != 0)
        if (++op == LENGTH(OP_NAMES))
            fail("OP is allreduce, inplace, allgather, alltoall, reducescatter, broadcast or ring");
    struct job j = {.op = op, .size = 2, .type = ncclBfloat16, .reduction = ncclSum};
    if (strstr(text, ":f32"))
        j.size = 4, j.type = ncclFloat32;
    if (strstr(text, ":avg"))
        j.reduction = ncclAvg;
    if (j.reduction == ncclAvg && (ranks & (ranks - 1)))
        fail("an average is exact, and so can be checked, only on a power of two of ranks");
    j.count = bytes / j.size;
    if (op == ALLGATHER || op == ALLTOALL || op == REDUCE_SCATTER) {
        j.block = j.count < (size_t)ranks ? 1 : j.count / ranks;
        j.count = j.block * ranks;
    }
    return j;
}

static void measure(const char *text)
{
    struct job j = parse(text);
    char **buffers[] = {&j.in, &j.out};
    ncclWindow_t windows[] = {NULL, NULL};
    size_t bytes = j.count * j.size;
    int is_registered = strstr(text, ":registered") != NULL;
    for (int i = 0; i < 2; i++) {
        if (is_registered) {
            must(ncclMemAlloc((void **)buffers[i], bytes));
            must(ncclCommWindowRegister(comm, *buffers[i], bytes, &windows[i],
                                        NCCL_WIN_COLL_SYMMETRIC));
        } else {
            CU(cuMemAlloc_v2, (float **)buffers[i], bytes);
        }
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
        if (windows[i])
            must(ncclCommWindowDeregister(comm, windows[i]));
        if (is_registered)
            must(ncclMemFree(*buffers[i]));
        else
            CU(cuMemFree_v2, (float *)*buffers[i]);
    }
}

static void join_made_up_host(void)
{
    int host = rank / (ranks / hosts);
    char name[32];
    snprintf(name, sizeof name, "host%d", host);
    setenv("RCX_HOST_ID", name, 1);
    setenv("NCCL_HOSTID", name, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);

    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    for (int core = 0, index = 0, count = CPU_COUNT(&cores); core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && index++ * hosts / count != host)
            CPU_CLR(core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores) != 0)
        fail("there are fewer cores than hosts");
}

static void run_rank(char **cases)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (hosts > 1)
        join_made_up_host();
    cu_select_for(rank);
    stream = cu_stream();
    struct job first = parse("inplace:512");
    CU(cuMemAlloc_v2, (float **)&first.out, first.count * first.size);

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
    if (argc > 1 && sscanf(argv[1], "%dx%d", &hosts, &ranks) == 1)
        ranks = hosts, hosts = 1;
    if (hosts < 1 || ranks < 1 || ranks > MOST_RANKS / hosts)
        fail("usage: nccl_bench [HOSTSx]RANKS OP:BYTES[:f32][:avg][:registered]...");
    ranks *= hosts;
    choose_inputs();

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
