/* What calls on device memory must do beside getting their sums right, which the test matrix checks.
 *
 *   rcx run -n RANKS gpu SCENARIO...
 *
 * Each scenario checks itself, on a real GPU or on the stand-in driver.
 */
#include <math.h>
#include <pthread.h>
#include <rccl/rccl.h>
#include <rcx.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cuda_driver.h"

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define OK(call) EXPECT((call) == ncclSuccess)

/* Floats for each of the direct paths. */
enum { SMALL = 24, LARGE = 80 * 1024 };

static int rank, ranks, next, previous;
static ncclComm_t comm;
static void *stream;
static float host[LARGE];

static void expect(int holds, const char *condition, int line)
{
    if (!holds) {
        fprintf(stderr, "line %d: not so: %s; last error: %s\n", line, condition,
                ncclGetLastError(comm));
        exit(1);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static float *on_device(size_t count)
{
    float *buffer;
    CU(cuMemAlloc_v2, &buffer, count * sizeof(float));
    return buffer;
}

/* Element i becomes first + i % 7. */
static float *fill(float *buffer, size_t count, int first)
{
    for (size_t i = 0; i < count; i++)
        host[i] = first + i % 7;
    cu_copy(buffer, host, count * sizeof(float), stream);
    return buffer;
}

static int holds(const float *buffer, size_t count, int first, int slope)
{
    cu_copy(host, buffer, count * sizeof(float), stream);
    for (size_t i = 0; i < count; i++)
        if (host[i] != first + slope * (int)(i % 7))
            return 0;
    return 1;
}

/* Of what each rank filled with `rank + round`. */
static int holds_sum(const float *buffer, size_t count, int round)
{
    return holds(buffer, count, ranks * (ranks - 1) / 2 + ranks * round, ranks);
}

static int holds_nan(const float *buffer, size_t count)
{
    cu_copy(host, buffer, count * sizeof(float), stream);
    for (size_t i = 0; i < count; i++)
        if (!isnan(host[i]))
            return 0;
    return 1;
}

static ncclResult_t sum(const float *input, float *output, size_t count, void *on)
{
    return ncclAllReduce(input, output, count, ncclFloat, ncclSum, comm, on);
}

static void sums_in(float *buffer, void *on)
{
    OK(sum(fill(buffer, LARGE, rank), buffer, LARGE, on));
    CU(cuStreamSynchronize, on);
    EXPECT(holds_sum(buffer, LARGE, 0));
}

static void pass_along(const float *input, float *output, size_t count)
{
    OK(ncclGroupStart());
    OK(ncclSend(input, count, ncclFloat, next, comm, stream));
    OK(ncclRecv(output, count, ncclFloat, previous, comm, stream));
    OK(ncclGroupEnd());
}

/* Waits for the stream, after which the error must already show. */
static void fails_with(ncclResult_t wanted, const char *text)
{
    ncclResult_t state;
    CU(cuStreamSynchronize, stream);
    OK(ncclCommGetAsyncError(comm, &state));
    EXPECT(state == wanted);
    EXPECT(strstr(ncclGetLastError(comm), text) != NULL);
}

/* The GPU must be as good as new. */
static void start_over(void)
{
    OK(ncclCommAbort(comm));
    OK(rcxCommInitWorld(&comm));
    sums_in(on_device(LARGE), stream);
}

static void memory(void)
{
    float *managed, *pinned, *from_library, *device = on_device(LARGE);
    CU(cuMemAllocManaged, &managed, sizeof host, 1);
    CU(cuMemHostAlloc, &pinned, sizeof host, 3);
    OK(ncclMemAlloc((void **)&from_library, sizeof host));
    float *buffers[] = {device, managed, pinned, from_library};
    for (int i = 0; i < 4; i++) {
        sums_in(buffers[i], stream);
        sums_in(buffers[i], NULL);
    }
    OK(ncclMemFree(from_library));

    EXPECT(sum(host, host, SMALL, stream) == ncclInvalidArgument);
    EXPECT(sum(host, device, SMALL, NULL) == ncclInvalidArgument);
    EXPECT(strstr(ncclGetLastError(comm), "ordinary host memory") != NULL);
    host[0] = 1;
    OK(sum(host, host, 1, NULL));
    EXPECT(host[0] == ranks);
}

/* Nothing but the library orders these launches. */
static void streams(void)
{
    enum { CALLS = 12 };
    void *others[] = {cu_stream(), cu_stream(), NULL};
    float *buffers[CALLS];
    for (int i = 0; i < CALLS; i++)
        buffers[i] = fill(on_device(LARGE), LARGE, rank + i);
    for (int i = 0; i < CALLS; i++)
        OK(sum(buffers[i], buffers[i], i % 2 ? SMALL : LARGE, others[(i + rank) % 3]));
    for (int i = 0; i < CALLS; i++) {
        CU(cuStreamSynchronize, others[(i + rank) % 3]);
        EXPECT(holds_sum(buffers[i], i % 2 ? SMALL : LARGE, i));
    }
}

static void graphs(void)
{
    const size_t counts[] = {SMALL, LARGE};
    float *input = on_device(LARGE), *sums = on_device(LARGE), *passed = on_device(LARGE);
    float *eager = on_device(LARGE);
    void *graph, *instances[2], *other = cu_stream();
    for (int i = 0; i < 2; i++) {
        CU(cuStreamBeginCapture_v2, stream, 0);
        OK(sum(input, sums, counts[i], stream));
        pass_along(input, passed, counts[i]);
        CU(cuStreamEndCapture, stream, &graph);
        CU(cuGraphInstantiateWithFlags, &instances[i], graph, 0);
    }
    for (int round = 0; round < 7; round++) {
        int which = round % 3 == 0;
        fill(input, LARGE, rank + round);
        CU(cuGraphLaunch, instances[which], stream);
        OK(sum(input, eager, counts[round % 2], other));
        CU(cuGraphLaunch, instances[which], stream);
        CU(cuStreamSynchronize, other);
        EXPECT(holds_sum(eager, counts[round % 2], round));
        EXPECT(holds_sum(sums, counts[which], round));
        EXPECT(holds(passed, counts[which], previous + round, 1));
    }
}

static void order(void *earlier, void *later)
{
    void *event;
    CU(cuEventCreate, &event, 2);
    CU(cuEventRecord, event, earlier);
    CU(cuStreamWaitEvent, later, event, 0);
}

/* As a framework captures: on streams that are forked from the capture's. The calls repeat a
 * stream, go to and fro between two, and end with a group of several launches that names both. */
static void forked_graph(void)
{
    float *buffer = on_device(SMALL), *input = on_device(SMALL), *passed = on_device(SMALL);
    void *graph, *instance, *forks[] = {cu_stream(), cu_stream()};
    CU(cuStreamBeginCapture_v2, stream, 0);
    order(stream, forks[0]);
    order(stream, forks[1]);
    for (int i = 0; i < 6; i++) {
        if (i == 4)
            OK(ncclGroupStart());
        OK(ncclAllReduce(buffer, buffer, SMALL, ncclFloat, ncclMax, comm, forks[i == 2]));
    }
    OK(ncclSend(input, SMALL, ncclFloat, next, comm, forks[1]));
    OK(ncclRecv(passed, SMALL, ncclFloat, previous, comm, forks[1]));
    OK(ncclGroupEnd());
    order(forks[0], stream);
    order(forks[1], stream);
    CU(cuStreamEndCapture, stream, &graph);
    CU(cuGraphInstantiateWithFlags, &instance, graph, 0);
    for (int round = 0; round < 2; round++) {
        fill(buffer, SMALL, rank + round);
        fill(input, SMALL, rank + round);
        CU(cuGraphLaunch, instance, stream);
        EXPECT(holds(buffer, SMALL, ranks - 1 + round, 1));
        EXPECT(holds(passed, SMALL, previous + round, 1));
    }
}

/* More than one launch has room for. */
static void long_group(void)
{
    enum { CALLS = 150, PIECE = 7 * 40, ALL = CALLS * PIECE };
    float *input = fill(on_device(ALL), ALL, rank), *sums = on_device(ALL),
          *passed = on_device(ALL);
    OK(ncclGroupStart());
    for (int at = 0; at < ALL; at += PIECE) {
        OK(sum(input + at, sums + at, PIECE, stream));
        OK(ncclSend(input + at, PIECE, ncclFloat, next, comm, stream));
    }
    for (int at = 0; at < ALL; at += PIECE)
        OK(ncclRecv(passed + at, PIECE, ncclFloat, previous, comm, stream));
    OK(ncclGroupEnd());
    EXPECT(holds_sum(sums, ALL, 0));
    EXPECT(holds(passed, ALL, previous, 1));
}

/* Each call reads what the one before wrote, on other blocks. */
static void chained_group(void)
{
    enum { SHARE = 7 * 512, MOST_RANKS = 8 };
    size_t counts[MOST_RANKS], offsets[MOST_RANKS], all = (size_t)SHARE * ranks;
    for (int i = 0; i < ranks; i++)
        counts[i] = SHARE, offsets[i] = (size_t)SHARE * i;
    float *a = fill(on_device(all), all, rank), *b = on_device(all), *c = on_device(all);
    float *d = on_device(all);
    OK(ncclGroupStart());
    OK(ncclReduceScatter(a, b, SHARE, ncclFloat, ncclSum, comm, stream));
    OK(ncclAllGather(b, c, SHARE, ncclFloat, comm, stream));
    OK(ncclAllToAllv(c, counts, offsets, d, counts, offsets, ncclFloat, comm, stream));
    OK(ncclAllReduce(d, a, all, ncclFloat, ncclMax, comm, stream));
    OK(ncclGroupEnd());
    EXPECT(holds_sum(a, all, 0));
}

/* Rank 0's group takes several launches, since each sum reads the one before. Rank 1 needs its
 * message before it joins them in the first round, and takes it only afterwards in the second. */
static void send_beside_group(void)
{
    float *message = on_device(LARGE), *buffer = on_device(SMALL);
    for (int round = 0; round < 2; round++) {
        fill(message, LARGE, rank + round);
        fill(buffer, SMALL, rank);
        if (rank == 1 && round == 0)
            OK(ncclRecv(message, LARGE, ncclFloat, 0, comm, stream));
        OK(ncclGroupStart());
        for (int i = 0; i < 3; i++)
            OK(ncclAllReduce(buffer, buffer, SMALL, ncclFloat, ncclMax, comm, stream));
        if (rank == 0)
            OK(ncclSend(message, LARGE, ncclFloat, 1, comm, stream));
        OK(ncclGroupEnd());
        if (rank == 1 && round == 1)
            OK(ncclRecv(message, LARGE, ncclFloat, 0, comm, stream));
        EXPECT(holds(buffer, SMALL, ranks - 1, 1));
        EXPECT(rank > 1 || holds(message, LARGE, round, 1));
    }
}

/* The pieces of an alltoallv must not be taken for a message that has yet to be received. */
static void uneven_after_send(void)
{
    enum { SHARE = 7 * 3, MOST_RANKS = 8 };
    size_t counts[MOST_RANKS], offsets[MOST_RANKS];
    for (int i = 0; i < ranks; i++)
        counts[i] = SHARE, offsets[i] = (size_t)SHARE * i;
    float *input = fill(on_device(LARGE), LARGE, rank), *output = on_device(LARGE);
    float *message = on_device(SMALL);
    /* A send waits for its connection, so the first message is received at once. */
    pass_along(input, message, 1);
    OK(ncclSend(input, SMALL, ncclFloat, next, comm, stream));
    OK(ncclAllToAllv(input, counts, offsets, output, counts, offsets, ncclFloat, comm, stream));
    OK(ncclRecv(message, SMALL, ncclFloat, previous, comm, stream));
    EXPECT(holds(message, SMALL, previous, 1));
    for (int i = 0; i < ranks; i++)
        EXPECT(holds(output + offsets[i], SHARE, i, 1));
}

/* A healthy loop of replays, in which a peer is always a little late, is no stall. */
static void slow_replays(void)
{
    float *buffer = fill(on_device(SMALL), SMALL, 0);
    void *graph, *instance;
    CU(cuStreamBeginCapture_v2, stream, 0);
    OK(ncclAllReduce(buffer, buffer, SMALL, ncclFloat, ncclMax, comm, stream));
    CU(cuStreamEndCapture, stream, &graph);
    CU(cuGraphInstantiateWithFlags, &instance, graph, 0);
    for (int i = 0; i < 25; i++) {
        if (rank == 1)
            usleep(150 * 1000);
        CU(cuGraphLaunch, instance, stream);
        CU(cuStreamSynchronize, stream);
    }
    sums_in(on_device(LARGE), stream);
}

/* Ranks name two communicators in different orders, on one stream. */
static void two_communicators(void)
{
    ncclComm_t both[2] = {comm, NULL};
    OK(ncclCommSplit(comm, 0, rank, &both[1], NULL));
    float *buffers[] = {fill(on_device(LARGE), LARGE, rank),
                        fill(on_device(LARGE), LARGE, rank + 1)};
    OK(ncclGroupStart());
    for (int turn = rank; turn < rank + 2; turn++)
        OK(ncclAllReduce(buffers[turn % 2], buffers[turn % 2], LARGE, ncclFloat, ncclSum,
                         both[turn % 2], stream));
    OK(ncclGroupEnd());
    EXPECT(holds_sum(buffers[0], LARGE, 0) && holds_sum(buffers[1], LARGE, 1));
    OK(ncclCommDestroy(both[1]));
}

/* With NCCL_LAUNCH_ORDER_IMPLICIT, and so many communicators that their blocks do not fit. Nothing
 * else puts the second sum of a pair after the first. */
static void implicit_order(void)
{
    enum { MANY = 9 };
    ncclComm_t many[MANY];
    float *buffer = on_device(LARGE);
    void *other = cu_stream(), *graph, *instance;
    for (int i = 0; i < MANY; i++)
        OK(ncclCommSplit(comm, 0, rank, &many[i], NULL));
    for (int is_captured = 0; is_captured < 2; is_captured++) {
        fill(buffer, LARGE, rank);
        if (is_captured) {
            CU(cuStreamBeginCapture_v2, stream, 0);
            order(stream, other);
        }
        OK(sum(buffer, buffer, LARGE, stream));
        OK(ncclAllReduce(buffer, buffer, LARGE, ncclFloat, ncclSum, many[0], other));
        order(other, stream);
        if (is_captured) {
            CU(cuStreamEndCapture, stream, &graph);
            CU(cuGraphInstantiateWithFlags, &instance, graph, 0);
            CU(cuGraphLaunch, instance, stream);
        }
        EXPECT(holds(buffer, LARGE, ranks * ranks * (ranks - 1) / 2, ranks * ranks));
    }
    for (int i = 1; i < MANY; i++)
        OK(ncclCommDestroy(many[i]));
    fill(buffer, LARGE, rank);
    CU(cuGraphLaunch, instance, stream);
    EXPECT(holds(buffer, LARGE, ranks * ranks * (ranks - 1) / 2, ranks * ranks));
    OK(ncclCommDestroy(many[0]));
}

/* A file that sends chunk 0 of 3 to the next rank's chunk 2, and must leave the others alone. */
static void custom_file(void)
{
    char path[] = "/tmp/rcx-shift-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "w");
    fprintf(file,
            "<algo coll='custom' proto='Simple' nchannels='1' nchunksperloop='3' ngpus='%d' "
            "inplace='1' outofplace='1'>",
            ranks);
    const char *step =
        "srcbuf='i' srcoff='0' dstbuf='o' dstoff='2' cnt='1' depid='-1' deps='-1' hasdep='0'/>";
    for (int r = 0; r < ranks; r++)
        fprintf(file,
                "<gpu id='%d' i_chunks='3' o_chunks='3' s_chunks='0'><tb id='0' send='%d' "
                "recv='%d' chan='0'>"
                "<step s='0' type='s' %s<step s='1' type='r' %s</tb></gpu>",
                r, (r + 1) % ranks, (r + ranks - 1) % ranks, step, step);
    fputs("</algo>", file);
    fclose(file);
    mscclAlgoHandle_t shift;
    OK(mscclLoadAlgo(path, &shift, rank));
    unlink(path);

    float *buffers[] = {on_device(LARGE), on_device(LARGE)};
    for (int round = 0; round < 4; round++) {
        int in_place = round % 2, chunk = round < 2 ? 7 * 1024 : 7 * 1001;
        float *output = fill(buffers[1], 3 * chunk, 99),
              *input = fill(buffers[in_place], 3 * chunk, rank);
        OK(mscclRunAlgo(input, NULL, NULL, output, NULL, NULL, 3 * chunk, ncclFloat, 0, 0, ncclSum,
                        shift, comm, stream));
        EXPECT(holds(output, 2 * chunk, in_place ? rank : 99, 1));
        EXPECT(holds(output + 2 * chunk, chunk, previous, 1));
    }
}

/* For two ranks: a file that keeps a value in another chunk than its own, at a count that leaves that
 * chunk short. It first copies more often than one move of the kernel can. */
static void odd_file(void)
{
    char path[] = "/tmp/rcx-odd-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "w");
    fputs("<algo coll='allreduce' proto='Simple' nchannels='1' nchunksperloop='2' ngpus='2' "
          "inplace='0' outofplace='1'>", file);
    for (int r = 0; r < 2; r++) {
        int step = 0;
        fprintf(file, "<gpu id='%d' i_chunks='2' o_chunks='2' s_chunks='300'>"
                      "<tb id='0' send='%d' recv='%d' chan='0'>", r, 1 - r, 1 - r);
#define STEP(type, from, from_chunk, to, to_chunk)                                                 \
    fprintf(file, "<step s='%d' type='%s' srcbuf='%s' srcoff='%d' dstbuf='%s' dstoff='%d' cnt='1'" \
                  " depid='-1' deps='-1' hasdep='0'/>", step++, type, from, from_chunk, to, to_chunk)
        for (int chunk = 0; chunk < 300; chunk++)
            STEP("cpy", "i", 0, "s", chunk);
        STEP("s", "i", 0, "o", 1);
        STEP("r", "i", 0, "o", 1);
        STEP("cpy", "s", 299, "o", 0);
        STEP("re", "o", 1, "o", 0);
        STEP("s", "i", 1, "o", 1);
        STEP("rrc", "i", 1, "o", 1);
        fputs("</tb></gpu>", file);
    }
    fputs("</algo>", file);
    fclose(file);
    mscclAlgoHandle_t odd;
    OK(mscclLoadAlgo(path, &odd, rank));
    unlink(path);

    float *input = fill(on_device(SMALL), SMALL, rank), *output = on_device(SMALL);
    for (int count = SMALL - 1; count <= SMALL; count++) {
        OK(mscclRunAlgo(input, NULL, NULL, fill(output, SMALL, 99), NULL, NULL, count, ncclFloat, 0,
                        0, ncclSum, odd, comm, stream));
        EXPECT(holds_sum(output, count, 0));
    }
}

/* The proxy has gone to sleep by the second call. */
static void after_a_pause(void)
{
    float *buffer = on_device(LARGE);
    sums_in(buffer, stream);
    usleep(50 * 1000);
    sums_in(buffer, stream);
}

/* For a trace, in which the others' second call must last until rank 0 has come. */
static void late_rank(void)
{
    float *buffer = on_device(LARGE);
    sums_in(buffer, stream);
    if (rank == 0)
        sleep(1);
    sums_in(buffer, stream);
}

/* A call may report the failure itself if another rank has already found it. */
static void mismatch(void)
{
    float *buffer = on_device(2 * LARGE);
    ncclResult_t result = sum(buffer, buffer, rank == 0 ? 4096 : 4094, stream);
    fails_with(ncclInvalidUsage, "its count is 4096 on rank 0 but 4094");
    EXPECT(result != ncclSuccess || holds_nan(buffer, 4094));
    start_over();
    sum(buffer, buffer, rank == 0 ? SMALL : LARGE, stream);
    fails_with(ncclInvalidUsage, "call 2 does not match");
    start_over();
    ncclBcast(buffer, LARGE, ncclFloat, rank, comm, stream);
    /* Between hosts a root hears from nobody, and finds out in its next call. */
    sum(buffer, buffer, SMALL, stream);
    fails_with(ncclInvalidUsage, "its root is");
    start_over();
    ncclGroupStart();
    ncclSend(buffer, LARGE, ncclFloat, next, comm, stream);
    ncclRecv(buffer + LARGE, SMALL, ncclFloat, previous, comm, stream);
    ncclGroupEnd();
    fails_with(ncclInvalidUsage, "message 1 does not match");
    start_over();
}

/* Rank 0 queues calls that nobody answers. */
static void abort_waiting(void)
{
    float *buffer = on_device(LARGE);
    for (int kind = 0; kind < 3; kind++) {
        ncclComm_t spare;
        OK(ncclCommSplit(comm, 0, rank, &spare, NULL));
        for (int i = 0; rank == 0 && i < 20; i++)
            OK(kind == 2 ? ncclRecv(buffer, LARGE, ncclFloat, 1, spare, stream)
                         : ncclAllReduce(buffer, buffer, kind ? LARGE : SMALL, ncclFloat, ncclSum,
                                         spare, stream));
        OK(sum(host, host, 1, NULL));
        double start = now();
        OK(ncclCommAbort(spare));
        CU(cuStreamSynchronize, stream);
        EXPECT(now() - start < 5);
        sums_in(buffer, stream);
    }
}

static void lost_peer(void)
{
    float *buffer = on_device(LARGE);
    sums_in(buffer, stream);
    if (rank == ranks - 1)
        _exit(0);
    double start = now();
    ncclResult_t result = sum(buffer, buffer, LARGE, stream);
    char text[32];
    snprintf(text, sizeof text, "lost rank %d", ranks - 1);
    fails_with(ncclRemoteError, text);
    EXPECT(now() - start < 5);
    EXPECT(result != ncclSuccess || holds_nan(buffer, LARGE));
    EXPECT(holds(fill(buffer, LARGE, 3), LARGE, 3, 1));
    OK(ncclCommAbort(comm));
    exit(0);
}

/* A call that is still queued behind other work when its communicator is aborted. */
static void abort_queued(void)
{
    float *buffer = on_device(LARGE), *message = on_device(SMALL);
    ncclComm_t spare;
    OK(ncclCommSplit(comm, 0, rank, &spare, NULL));
    OK(ncclAllReduce(buffer, buffer, LARGE, ncclFloat, ncclSum, spare, stream));
    fill(buffer, LARGE, 5);
    if (rank == 0)
        OK(ncclRecv(message, SMALL, ncclFloat, 1, comm, stream));
    if (rank == 0)
        OK(ncclAllReduce(buffer, buffer, LARGE, ncclFloat, ncclSum, spare, stream));
    OK(sum(host, host, 1, NULL));
    OK(ncclCommAbort(spare));
    OK(sum(host, host, 1, NULL));
    if (rank == 1)
        OK(ncclSend(message, SMALL, ncclFloat, 0, comm, stream));
    EXPECT(holds(buffer, LARGE, 5, 1));
}

/* Where rcx stands in for NCCL: the call fails, and what follows it on the stream does not run. */
static void expect_held(ncclComm_t on, float *buffer, size_t count, ncclResult_t wanted)
{
    float *after;
    CU(cuMemHostAlloc, &after, sizeof(float), 3);
    *after = -1;
    ncclResult_t state = ncclAllReduce(buffer, buffer, count, ncclFloat, ncclSum, on, stream);
    if (state == wanted)
        return;
    CU(cuMemcpyAsync, after, buffer, sizeof(float), stream);
    while (state == ncclSuccess && usleep(1000) == 0)
        OK(ncclCommGetAsyncError(on, &state));
    EXPECT(state == wanted);
    usleep(300 * 1000);
    EXPECT(*(volatile float *)after == -1);
}

static void held_by_mismatch(void)
{
    float *buffer = on_device(LARGE);
    for (int ending = 0; ending < 3; ending++) {
        ncclComm_t spare;
        OK(ncclCommSplit(comm, 0, rank, &spare, NULL));
        expect_held(spare, buffer, rank == 0 ? 4096 : 4094, ncclInvalidUsage);
        OK(sum(host, host, 1, NULL));
        if (ending == 2)
            ncclCommRevoke(spare, 0);
        else
            ending == 1 ? ncclCommDestroy(spare) : ncclCommAbort(spare);
        sums_in(buffer, stream);
        if (ending == 2)
            OK(ncclCommAbort(spare));
    }
}

/* The exit must not wait for the held stream. */
static void held_by_lost_peer(void)
{
    float *buffer = on_device(LARGE);
    sums_in(buffer, stream);
    if (rank == ranks - 1)
        _exit(0);
    expect_held(comm, buffer, LARGE, ncclRemoteError);
    exit(0);
}

/* The last rank runs out of data and exits with 0. The others never ask for errors. */
static void uneven_data(void)
{
    float *buffer = on_device(LARGE);
    sums_in(buffer, stream);
    if (rank == ranks - 1)
        _exit(0);
    OK(sum(buffer, buffer, LARGE, stream));
    CU(cuStreamSynchronize, stream);
}

static void exit_undestroyed(void)
{
    exit(0);
}

/* A rank whose stream has finished owes its peers nothing more. */
static void exit_at_once(void)
{
    float *input = fill(on_device(LARGE), LARGE, rank), *output = on_device(LARGE);
    if (rank > 0)
        OK(ncclRecv(output, LARGE, ncclFloat, previous, comm, stream));
    if (next > 0)
        OK(ncclSend(input, LARGE, ncclFloat, next, comm, stream));
    CU(cuStreamSynchronize, stream);
    EXPECT(rank == 0 || holds(output, LARGE, previous, 1));
    _exit(0);
}

/* What a step of data-parallel training calls, and short enough for hundreds of ranks. */
static void step(void)
{
    enum { SHARE = 7 * 4 };
    float *all = on_device(SHARE * ranks), *share = on_device(SHARE);
    OK(sum(fill(all, SHARE * ranks, rank), all, SHARE * ranks, stream));
    EXPECT(holds_sum(all, SHARE * ranks, 0));
    fill(all, SHARE * ranks, rank);
    OK(ncclReduceScatter(all, share, SHARE, ncclFloat, ncclSum, comm, stream));
    OK(ncclAllGather(share, all, SHARE, ncclFloat, comm, stream));
    EXPECT(holds_sum(all, SHARE * ranks, 0));
}

/* For the launcher to name. */
static void straggler(void)
{
    float *buffer = on_device(LARGE);
    sums_in(buffer, stream);
    if (rank == 1)
        pause();
    sums_in(buffer, stream);
}

/* More messages than a launch has room for, which the receiver wants in another order of peers. */
static void many_messages(void)
{
    enum { EACH = 100, PIECE = 7 * 8, ALL = EACH * PIECE };
    float *buffer = fill(on_device(ALL), ALL, rank);
    if (rank == 0) {
        OK(ncclGroupStart());
        for (int at = 0; at < ALL; at += PIECE)
            for (int peer = 1; peer < ranks; peer++)
                OK(ncclSend(buffer + at, PIECE, ncclFloat, peer, comm, stream));
        OK(ncclGroupEnd());
        return;
    }
    if (next != 0)
        OK(ncclRecv(buffer, PIECE, ncclFloat, next, comm, stream));
    for (int at = 0; at < ALL; at += PIECE)
        OK(ncclRecv(buffer + at, PIECE, ncclFloat, 0, comm, stream));
    if (previous != 0)
        OK(ncclSend(buffer, PIECE, ncclFloat, previous, comm, stream));
    EXPECT(holds(buffer, ALL, 0, 1));
}

/* Each piece arrives where the one for another rank has yet to leave. */
static void uneven_in_place(void)
{
    enum { SHARE = 7 * 1400, MOST_RANKS = 8 };
    size_t counts[MOST_RANKS], sent_at[MOST_RANKS], taken_at[MOST_RANKS];
    float *buffer = on_device((size_t)SHARE * ranks);
    for (int i = 0; i < ranks; i++) {
        counts[i] = SHARE, sent_at[i] = SHARE * i, taken_at[i] = SHARE * (ranks - 1 - i);
        fill(buffer + sent_at[i], SHARE, 100 * rank + i);
    }
    OK(ncclAllToAllv(buffer, counts, sent_at, buffer, counts, taken_at, ncclFloat, comm, stream));
    for (int i = 0; i < ranks; i++)
        EXPECT(holds(buffer + taken_at[i], SHARE, 100 * i + rank, 1));
}

static void barrier(void)
{
    static float *word;
    word = word ? word : on_device(1);
    OK(sum(word, word, 1, stream));
    CU(cuStreamSynchronize, stream);
}

static size_t free_bytes(void)
{
    size_t bytes, all;
    CU(cuMemGetInfo_v2, &bytes, &all);
    return bytes;
}

/* Long enough for the zero-copy path. */
static size_t long_count(void)
{
    return getenv("ON_STAND_IN") ? 2 * LARGE : 32 * LARGE;
}

static size_t long_bytes(void)
{
    return long_count() * sizeof(float);
}

/* Only the ends are checked. The values differ from those of all earlier calls. */
static void sums_at_length(float *buffer, void *replayed)
{
    static int round;
    float *end = buffer + long_count() - LARGE;
    round += 2;
    fill(buffer, LARGE, rank + round);
    fill(end, LARGE, rank + round + 1);
    if (replayed)
        CU(cuGraphLaunch, replayed, stream);
    else
        OK(sum(buffer, buffer, long_count(), stream));
    EXPECT(holds_sum(buffer, LARGE, round) && holds_sum(end, LARGE, round + 1));
}

static void *captured_sum(float *buffer)
{
    void *graph, *instance;
    CU(cuStreamBeginCapture_v2, stream, 0);
    OK(sum(buffer, buffer, long_count(), stream));
    CU(cuStreamEndCapture, stream, &graph);
    CU(cuGraphInstantiateWithFlags, &instance, graph, 0);
    return instance;
}

/* Replaces the communicator, whose last collective on the zero-copy path must have had this number,
 * or 0 for none. Rank 0 logs that as it ends. */
static int last_zero_copy_was(int wanted)
{
    char log[4096] = "";
    FILE *file = tmpfile();
    const int original = dup(2);
    setenv("RCX_DEBUG", "info", 1);
    dup2(fileno(file), 2);
    const ncclResult_t result = ncclCommDestroy(comm);
    dup2(original, 2);
    unsetenv("RCX_DEBUG");
    EXPECT(result == ncclSuccess && pread(fileno(file), log, sizeof log - 1, 0) >= 0);
    close(original);
    fclose(file);
    OK(rcxCommInitWorld(&comm));
    const char *line = strstr(log, "rcx: call ");
    return rank > 0 || (line ? atoi(line + strlen("rcx: call ")) : 0) == wanted;
}

enum { SEGMENT = 2 << 20, SEGMENTS = 8 };

/* Maps new memory as PyTorch's expandable segments do. */
static void map_segment(char *start, int can_export)
{
    int device;
    size_t handle;
    CU(cuCtxGetDevice, &device);
    CU(cuMemCreate, &handle, SEGMENT, &(CuMemProperties){1, can_export, 1, device, {0}}, 0);
    CU(cuMemMap, start, SEGMENT, 0, handle, 0);
    CU(cuMemSetAccess, start, SEGMENT, &(CuMemAccess){1, device, 3}, 1);
    CU(cuMemRelease, handle);
}

static void remap_segment(char *start, int can_export)
{
    CU(cuMemUnmap, start, SEGMENT);
    map_segment(start, can_export);
}

/* Memory from ncclMemAlloc needs no registration, in graphs either. */
static void allocated_by_library(void)
{
    float *buffer;
    void *handle;
    /* The address may come back as other memory, even though it was never deregistered. */
    for (int round = 0; round < 3; round++) {
        OK(ncclMemAlloc((void **)&buffer, long_bytes()));
        OK(ncclCommRegister(comm, buffer, long_bytes(), &handle));
        sums_at_length(buffer, NULL);
        OK(ncclMemFree(buffer));
    }
    EXPECT(last_zero_copy_was(3));

    OK(ncclMemAlloc((void **)&buffer, long_bytes()));
    void *instance = captured_sum(buffer);
    sums_at_length(buffer, instance);
    sums_at_length(buffer, instance);
    EXPECT(last_zero_copy_was(1));
    OK(ncclMemFree(buffer));

    /* Peers that enqueue nothing more have unmapped it when the free returns. On the stand-in, their
     * mappings count as their own memory. */
    OK(ncclMemAlloc((void **)&buffer, long_bytes()));
    sums_at_length(buffer, captured_sum(buffer));
    OK(sum(host, host, 1, NULL));
    const size_t before = free_bytes();
    OK(sum(host, host, 1, NULL));
    if (rank == 0)
        OK(ncclMemFree(buffer));
    OK(sum(host, host, 1, NULL));
    if (rank == 0 || getenv("ON_STAND_IN"))
        EXPECT(free_bytes() >= before + long_bytes());
    EXPECT(last_zero_copy_was(1));
    if (rank != 0)
        OK(ncclMemFree(buffer));
}

/* The buffer spans segments, starts at another offset on each rank, and not in the first segment. */
static void mapped_by_program(void)
{
    char *start;
    void *handle, *instance;
    ncclWindow_t window;
    CU(cuMemAddressReserve, &start, 2 * SEGMENTS * SEGMENT, 0, NULL, 0);
    for (int i = 0; i < SEGMENTS; i++)
        map_segment(start + i * SEGMENT, 1);
    char *inner = start + 2 * SEGMENT;
    float *buffer = (float *)inner - 1024 - 4 * rank;

    /* Ranks need not agree on what is registered. */
    if (rank != 1)
        OK(ncclCommRegister(comm, start, SEGMENTS * SEGMENT, &handle));
    sums_at_length(buffer, NULL);
    if (rank == 1)
        OK(ncclCommRegister(comm, buffer, long_bytes(), &handle));
    sums_at_length(buffer, NULL);
    if (rank == 1)
        OK(ncclCommDeregister(comm, handle));
    sums_at_length(buffer, NULL);
    EXPECT(last_zero_copy_was(2));

    OK(ncclCommWindowRegister(comm, buffer, long_bytes(), &window, 0));
    sums_at_length(buffer, NULL);
    OK(ncclCommWindowDeregister(comm, window));
    sums_at_length(buffer, NULL);
    EXPECT(last_zero_copy_was(1));

    /* Remapped without being deregistered, and then registered again. */
    OK(ncclCommRegister(comm, buffer, long_bytes(), &handle));
    sums_at_length(buffer, NULL);
    instance = captured_sum(buffer);
    if (rank == 1)
        remap_segment(inner, 1);
    sums_at_length(buffer, instance);
    sums_at_length(buffer, NULL);
    OK(ncclCommRegister(comm, buffer, long_bytes(), &handle));
    sums_at_length(buffer, NULL);
    EXPECT(last_zero_copy_was(4));

    /* With this setting the program deregisters first, after which replays are staged. */
    setenv("NCCL_GRAPH_REGISTER", "1", 1);
    OK(ncclCommRegister(comm, buffer, long_bytes(), &handle));
    instance = captured_sum(buffer);
    sums_at_length(buffer, instance);
    CU(cuGraphLaunch, instance, stream);
    OK(ncclCommDeregister(comm, handle));
    CU(cuStreamSynchronize, stream);
    remap_segment(inner, 1);
    sums_at_length(buffer, instance);
    EXPECT(last_zero_copy_was(1));
    unsetenv("NCCL_GRAPH_REGISTER");

    /* Neither memory that cannot be exported nor a range with a hole is an error. */
    OK(ncclCommRegister(comm, start, 2 * SEGMENTS * SEGMENT, &handle));
    sums_at_length(buffer, NULL);
    remap_segment(inner, 0);
    OK(ncclCommRegister(comm, buffer, long_bytes(), &handle));
    sums_at_length(buffer, NULL);
    EXPECT(last_zero_copy_was(0));
}

/* It must be the first scenario, and two-shot must be the algorithm. */
/* Peers write into an allgather's output, so only that needs to be registered, on every rank. */
static void gathered_by_peers(void)
{
    enum { IN_PLACE, ONLY_OUTPUT, ONLY_INPUT, NOT_ON_RANK_1, CASES };
    float *ordinary = on_device(ranks * long_count()), *registered;
    OK(ncclMemAlloc((void **)&registered, ranks * long_bytes()));
    for (int i = 0; i < CASES; i++) {
        float *output = i == ONLY_INPUT || (i == NOT_ON_RANK_1 && rank == 1) ? ordinary : registered;
        float *input = i == ONLY_OUTPUT ? ordinary
                       : i == ONLY_INPUT ? registered
                                         : output + rank * long_count();
        const size_t end = long_count() - LARGE;
        fill(input, LARGE, 10 * i + rank);
        fill(input + end, LARGE, 100 + 10 * i + rank);
        OK(ncclAllGather(input, output, long_count(), ncclFloat, comm, stream));
        for (int peer = 0; peer < ranks; peer++) {
            EXPECT(holds(output + peer * long_count(), LARGE, 10 * i + peer, 1));
            EXPECT(holds(output + peer * long_count() + end, LARGE, 100 + 10 * i + peer, 1));
        }
        EXPECT(last_zero_copy_was(i <= ONLY_OUTPUT));
    }
    OK(ncclMemFree(registered));
}

static void registered(void)
{
    gathered_by_peers();
    allocated_by_library();
    mapped_by_program();
}

/* The same holds here. Memory from cudaMalloc is exported only on request. */
static void registered_legacy(void)
{
    void *handle;
    float *buffer = on_device(long_count() + 4 * rank) + 4 * rank;
    OK(ncclCommRegister(comm, buffer, long_bytes(), &handle));
    sums_at_length(buffer, NULL);
    EXPECT(last_zero_copy_was(0));

    setenv("NCCL_LEGACY_CUDA_REGISTER", "1", 1);
    OK(ncclCommRegister(comm, buffer, long_bytes(), &handle));
    sums_at_length(buffer, NULL);
    EXPECT(last_zero_copy_was(1));

    /* Freed without being deregistered. */
    for (int round = 0; round < 2; round++) {
        float *reused = on_device(long_count());
        sums_at_length(reused, NULL);
        OK(ncclCommRegister(comm, reused, long_bytes(), &handle));
        CU(cuMemFree_v2, reused);
    }
    EXPECT(last_zero_copy_was(0));
    unsetenv("NCCL_LEGACY_CUDA_REGISTER");
}

/* The memory comes back with no further call of the library. */
static void freed_after_abort(void)
{
    ncclComm_t spare;
    float *buffer = on_device(LARGE);
    barrier();
    OK(ncclCommSplit(comm, 0, rank, &spare, NULL));
    if (rank == 0)
        OK(ncclAllReduce(buffer, buffer, LARGE, ncclFloat, ncclSum, spare, stream));
    const size_t before = free_bytes();
    OK(sum(host, host, 1, NULL));
    OK(ncclCommAbort(spare));
    for (double start = now(); free_bytes() < before + (2 << 20); usleep(1000))
        EXPECT(now() - start < 30);
}

/* For the stand-in, which ends the process if something is freed that a reset has destroyed. */
static void reset_after_abort(void)
{
    float *buffer = on_device(LARGE), *flag;
    ncclComm_t spare;
    /* With no kernel unfinished, the abort leaves nothing to be freed. */
    OK(ncclCommSplit(comm, 0, rank, &spare, NULL));
    OK(sum(host, host, 1, NULL));
    const size_t before = free_bytes();
    OK(ncclCommAbort(spare));
    EXPECT(free_bytes() >= before + (2 << 20));

    /* This launch never starts, so nothing is freed before the reset. */
    CU(cuMemHostAlloc, &flag, 8, 3);
    *(volatile size_t *)flag = 0;
    CU(cuStreamWaitValue64_v2, stream, flag, 1, 0);
    OK(sum(buffer, buffer, SMALL, stream));
    /* A peer that has left this barrier may make it fail. */
    (void)sum(host, host, 1, NULL);
    OK(ncclCommAbort(comm));
    CU(cuDevicePrimaryCtxReset_v2, rank);
    stream = cu_stream();
    OK(rcxCommInitWorld(&comm));
    sums_in(on_device(LARGE), stream);
}

static void *destroy(void *ended)
{
    OK(ncclCommDestroy(ended));
    return NULL;
}

/* Another thread's destroy waits for a stream of the program's, which waits for this one's call. */
static void call_beside_free(void)
{
    float *buffer = on_device(LARGE), *flag;
    ncclComm_t spare;
    pthread_t thread;
    OK(ncclCommSplit(comm, 0, rank, &spare, NULL));
    CU(cuMemHostAlloc, &flag, 8, 3);
    *(volatile size_t *)flag = 0;
    CU(cuStreamWaitValue64_v2, cu_stream(), flag, 1, 0);
    EXPECT(pthread_create(&thread, NULL, destroy, spare) == 0);
    /* Nothing shows when the free has begun, so the calls go on for a while. */
    for (int i = 0; i < 10; i++) {
        usleep(30 * 1000);
        sums_in(buffer, stream);
    }
    *(volatile size_t *)flag = 1;
    EXPECT(pthread_join(thread, NULL) == 0);
}

static void *abort_pair(void *pair)
{
    for (int i = 0; i < 2; i++)
        OK(ncclCommAbort(((ncclComm_t *)pair)[i]));
    return NULL;
}

/* One thread drives two ranks, while another ends two. With STAND_IN_SLOW_FREES, a launch during a
 * free fails. */
static void group_beside_free(void)
{
    ncclComm_t pair[2], spares[2];
    void *streams[2];
    float *buffers[2];
    pthread_t thread;
    OK(ncclCommInitAll(pair, 2, NULL));
    OK(ncclCommInitAll(spares, 2, NULL));
    for (int i = 0; i < 2; i++) {
        cu_select_for(i);
        streams[i] = cu_stream();
        buffers[i] = on_device(SMALL);
    }
    EXPECT(pthread_create(&thread, NULL, abort_pair, spares) == 0);
    /* Nothing shows when a free has begun, so the calls go on for a while. */
    for (int round = 0; round < 20; round++) {
        usleep(10 * 1000);
        OK(ncclGroupStart());
        for (int i = 0; i < 2; i++)
            OK(ncclAllReduce(buffers[i], buffers[i], SMALL, ncclFloat, ncclSum, pair[i], streams[i]));
        OK(ncclGroupEnd());
        for (int i = 0; i < 2; i++)
            CU(cuStreamSynchronize, streams[i]);
    }
    EXPECT(pthread_join(thread, NULL) == 0);
    abort_pair(pair);
    cu_select_for(rank);
}

static void one_sum(void)
{
    sums_in(on_device(LARGE), stream);
}

static void churn(void)
{
    float *buffer = on_device(LARGE);
    size_t before = 0, after, all;
    for (int i = 0; i < 10; i++) {
        OK(sum(fill(buffer, SMALL, rank), buffer, SMALL, stream));
        OK(ncclCommDestroy(comm));
        EXPECT(holds_sum(buffer, SMALL, 0));
        OK(rcxCommInitWorld(&comm));
        CU(cuMemGetInfo_v2, i == 0 ? &before : &after, &all);
    }
    EXPECT(after + (16 << 20) > before);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
        {"memory", memory},
        {"streams", streams},
        {"graphs", graphs},
        {"forked-graph", forked_graph},
        {"long-group", long_group},
        {"mismatch", mismatch},
        {"abort", abort_waiting},
        {"abort-queued", abort_queued},
        {"lost-peer", lost_peer},
        {"held-by-mismatch", held_by_mismatch},
        {"held-by-lost-peer", held_by_lost_peer},
        {"exit-at-once", exit_at_once},
        {"uneven-data", uneven_data},
        {"exit", exit_undestroyed},
        {"step", step},
        {"odd-file", odd_file},
        {"after-a-pause", after_a_pause},
        {"late-rank", late_rank},
        {"straggler", straggler},
        {"sum", one_sum},
        {"registered", registered},
        {"registered-legacy", registered_legacy},
        {"freed-after-abort", freed_after_abort},
        {"reset-after-abort", reset_after_abort},
        {"group-beside-free", group_beside_free},
        {"call-beside-free", call_beside_free},
        {"many-messages", many_messages},
        {"uneven-in-place", uneven_in_place},
        {"churn", churn},
        {"chained-group", chained_group},
        {"send-beside-group", send_beside_group},
        {"uneven-after-send", uneven_after_send},
        {"slow-replays", slow_replays},
        {"two-communicators", two_communicators},
        {"implicit-order", implicit_order},
        {"custom-file", custom_file},
    };
    EXPECT(argc > 1 && getenv("RCX_LOCAL_RANK"));
    cu_select_for(atoi(getenv("RCX_LOCAL_RANK")));
    stream = cu_stream();
    OK(rcxCommInitWorld(&comm));
    OK(ncclCommUserRank(comm, &rank));
    OK(ncclCommCount(comm, &ranks));
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    for (char **name = argv + 1; *name; name++) {
        size_t i = 0;
        while (strcmp(scenarios[i].name, *name) != 0)
            EXPECT(++i < sizeof scenarios / sizeof *scenarios);
        scenarios[i].run();
    }
    OK(ncclCommDestroy(comm));
    return 0;
}
