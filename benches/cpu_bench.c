/* Makes and times collectives on host memory, as compare_cpu.py orders. One source serves all:
 *
 *   mpicc -O2 cpu_bench.c        rcx cc -O2 -DWITH_RCX cpu_bench.c
 *
 * Every rank connects to the Unix socket that the argument names, and answers each line with one:
 *
 *   prepare OP TYPE MEMORY BYTES    makes the buffers, and checks one call
 *   time CALLS                      answers with the seconds of that many calls, from a common start
 *   release                         checks the last call, and frees the buffers
 *
 * Between orders the ranks sleep, so libraries can take turns of a few milliseconds. BYTES is the
 * size of a rank's larger buffer. The op "copy" is each rank's memcpy of its input to its output.
 */
#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHOICE(word, names) choice(word, names, LENGTH(names))

enum op { ALLREDUCE, INPLACE, ALLGATHER, ALLTOALL, REDUCE_SCATTER, BROADCAST, COPY };
enum type { F32, F16, BF16 };
enum memory { ORDINARY, LIBRARY };
static const char *const OPS[] = {"allreduce",     "inplace",   "allgather", "alltoall",
                                  "reducescatter", "broadcast", "copy"};
static const char *const TYPES[] = {"f32", "f16", "bf16"};
static const char *const MEMORIES[] = {"ordinary", "library"};

static int rank, ranks;
static struct {
    enum op op;
    enum type type;
    enum memory memory;
    size_t size;  /* of an element */
    size_t count; /* elements in the larger buffer */
    size_t block; /* elements that the call names */
    char *in, *out;
} job;

static void require(int condition, const char *otherwise)
{
    if (!condition) {
        fprintf(stderr, "cpu_bench: rank %d: %s\n", rank, otherwise);
        exit(1);
    }
}

#ifdef WITH_RCX
#include "cpu_bench_rcx.h"
#else
#include "cpu_bench_mpi.h"
#endif

/* Whole numbers so small that sums are exact in any order, and in the 16-bit types too. */
static size_t period(void)
{
    return job.type == F32 ? 251 : 23;
}

static void encode(char *element, float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t half = job.type == BF16 ? bits >> 16 : (bits >> 13) - ((127 - 15) << 10);
    memcpy(element, job.type == F32 ? (void *)&bits : (void *)&half, job.size);
}

/* Writes, or else checks, that element i is `base + scale * ((phase + i) % period)`. */
static void pattern(char *start, size_t count, int base, int scale, size_t phase, int writes)
{
    char tile[251 * sizeof(float)];
    for (size_t i = 0; i < period(); i++)
        encode(tile + i * job.size, base + scale * ((phase + i) % period()));
    for (size_t at = 0; at < count; at += period()) {
        size_t bytes = (count - at < period() ? count - at : period()) * job.size;
        if (writes)
            memcpy(start + at * job.size, tile, bytes);
        else
            require(memcmp(start + at * job.size, tile, bytes) == 0, "wrong result");
    }
}

static void check(void)
{
    size_t own = rank * job.block;
    if (job.op == ALLGATHER || job.op == ALLTOALL) {
        for (int peer = 0; peer < ranks; peer++)
            pattern(job.out + peer * job.block * job.size, job.block, peer + 1, 1,
                    job.op == ALLTOALL ? own : 0, 0);
    } else if (job.op == BROADCAST || job.op == COPY) {
        pattern(job.out, job.block, job.op == COPY ? rank + 1 : 1, 1, 0, 0);
    } else {
        int base = ranks * (ranks + 1) / 2;
        pattern(job.out, job.block, base, ranks, job.op == REDUCE_SCATTER ? own : 0, 0);
    }
}

static void repeat(long calls)
{
    for (long i = 0; i < calls; i++)
        job.op == COPY ? (void)memcpy(job.out, job.in, job.count * job.size) : call();
}

static void prepare(size_t bytes)
{
    int is_cut = job.op == ALLGATHER || job.op == ALLTOALL || job.op == REDUCE_SCATTER;
    size_t blocks = is_cut ? ranks : 1;
    job.size = job.type == F32 ? 4 : 2;
    job.block = bytes < blocks * job.size ? 1 : bytes / blocks / job.size;
    job.count = job.block * blocks;
    job.in = allocate(job.count * job.size), job.out = allocate(job.count * job.size);
    require(job.in && job.out, "out of memory");
    memset(job.out, 0, job.count * job.size);
    pattern(job.op == INPLACE || job.op == BROADCAST ? job.out : job.in, job.count, rank + 1, 1, 0, 1);
    repeat(1);
    check();
    /* Sums that are fed back must not overflow, and other results must be made anew. */
    if (job.op != BROADCAST || rank > 0)
        memset(job.out, 0, job.count * job.size);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double batch(long calls)
{
    /* Another library has had the caches since the last batch. */
    repeat(calls / 4);
    barrier();
    double start = now();
    repeat(calls);
    double seconds = now() - start;
    barrier();
    return seconds;
}

static int choice(const char *word, const char *const *names, int count)
{
    int index = 0;
    while (strcmp(word, names[index]) != 0)
        require(++index < count, "an order has an unknown word");
    return index;
}

static double obey(const char *order)
{
    char op[16], type[16], memory[16];
    long number;
    if (sscanf(order, "time %ld", &number) == 1)
        return batch(number);
    if (sscanf(order, "prepare %15s %15s %15s %ld", op, type, memory, &number) == 4) {
        job.op = CHOICE(op, OPS), job.type = CHOICE(type, TYPES);
        job.memory = CHOICE(memory, MEMORIES);
        prepare(number);
    } else {
        require(strcmp(order, "release\n") == 0, "an order is unknown");
        if (job.op != INPLACE)
            check();
        release(job.in), release(job.out);
    }
    return 0;
}

/* Hosts that are namespaces of one machine share its cores, and their launchers cannot know. */
static void take_a_core(void)
{
    cpu_set_t cores;
    require(sched_getaffinity(0, sizeof cores, &cores) == 0, "cannot list the cores");
    int skipped = rank % CPU_COUNT(&cores), core = 0;
    while (!CPU_ISSET(core, &cores) || skipped-- > 0)
        core++;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    require(sched_setaffinity(0, sizeof cores, &cores) == 0, "cannot take a core");
}

int main(int argc, char **argv)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    require(argc > 1 && strlen(argv[1]) < sizeof address.sun_path, "usage: cpu_bench SOCKET [pin]");
    strcpy(address.sun_path, argv[1]);
    join();
    if (argc > 2)
        take_a_core();
    int line = socket(AF_UNIX, SOCK_STREAM, 0);
    require(connect(line, (void *)&address, sizeof address) == 0, "cannot reach the socket");
    FILE *orders = fdopen(line, "r");
    for (char order[128]; fgets(order, sizeof order, orders);)
        dprintf(line, "%.9f\n", obey(order));
    leave();
    return 0;
}
