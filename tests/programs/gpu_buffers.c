/* What two ranks on different hosts may rely on when GPUDirect uses their buffers.
 *
 *   gpu_buffers PART...
 *
 * It needs the stand-in driver, and the made-up fabric or the tests' plug-in, which say what the
 * adapters have done.
 */
#define _GNU_SOURCE
#include <rccl/rccl.h>
#include <rcx.h>
#include <string.h>
#include <unistd.h>

#include "cuda_driver.h"
#include "require.h"

/* Bytes that fill each FIFO several times, and end in part of a piece. */
enum { BYTES = 100003, SMALL = 40, NO_REGISTRATION = -1 };
/* The largest send that ends without its receive. The stand-in's slots are 64 times smaller. */
enum { BUFFERED = (1 << 20) / 64 };

static int rank;
static ncclComm_t comm;
static void *stream, *adapters;
static char host[BYTES];

/* The bytes that adapters have moved from or into the allocation since they registered it. */
static long moved(char *buffer)
{
    return ((long (*)(char *))dlsym(adapters, "stand_in_bytes_moved"))(buffer);
}

static char *ordinary(size_t bytes)
{
    float *buffer;
    CU(cuMemAlloc_v2, &buffer, bytes);
    return (char *)buffer;
}

static char *registered(size_t bytes)
{
    char *buffer = ordinary(bytes);
    void *registration;
    OK(ncclCommRegister(comm, buffer, bytes, &registration));
    return buffer;
}

static char *allocate(void) { return registered(2 * BYTES); }

static char *managed(void)
{
    float *buffer;
    CU(cuMemAllocManaged, &buffer, 2 * BYTES, 1);
    return (char *)buffer;
}

static char *fill(char *buffer, int first)
{
    for (int i = 0; i < BYTES; i++) host[i] = first + i % 101;
    cu_copy(buffer, host, BYTES, stream);
    return buffer;
}

static int holds(const char *buffer, int first)
{
    cu_copy(host, buffer, BYTES, stream);
    for (int i = 0; i < BYTES; i++)
        if (host[i] != (char)(first + i % 101)) return 0;
    return 1;
}

static ncclResult_t pass(char *buffer, size_t bytes)
{
    return rank ? ncclRecv(buffer, bytes, ncclChar, 0, comm, stream) : ncclSend(buffer, bytes, ncclChar, 1, comm, stream);
}

static void pass_checked(char *buffer, int first)
{
    OK(pass(fill(buffer, rank ? 0 : first), BYTES));
    REQUIRE(holds(buffer, first));
}

static void barrier(ncclComm_t on)
{
    char word = 0;
    OK(ncclAllReduce(&word, &word, 1, ncclChar, ncclSum, on, NULL));
}

/* Each end decides alone, and nothing but the stream orders these calls. */
static void either_end(void)
{
    char *direct = allocate() + 1 + 2 * rank, *copied = managed(), *other = allocate();
    for (int round = 0; round < 4; round++) pass_checked(round >> rank & 1 ? direct : copied, round + 1);
    REQUIRE(moved(direct) == 2 * BYTES);

    char *source = fill(managed(), 7), *kept = managed();
    fill(direct, 0);
    if (rank == 0) CU(cuMemcpyAsync, direct, source, BYTES, stream);
    OK(pass(direct, BYTES));
    CU(cuMemcpyAsync, kept, direct, BYTES, stream);
    CU(cuMemcpyAsync, direct, copied, BYTES, stream);
    REQUIRE(holds(kept, 7));

    /* In one group, large messages of both kinds with small ones between them. */
    char *buffers[] = {direct, copied, other, source};
    for (int i = 0; i < 4; i++) fill(buffers[(i + rank) % 4], rank ? 0 : 10 + i);
    OK(ncclGroupStart());
    for (int i = 0; i < 4; i++) {
        OK(pass(buffers[(i + rank) % 4], BYTES - SMALL));
        OK(pass(buffers[(i + rank) % 4] + BYTES - SMALL, SMALL));
    }
    OK(ncclGroupEnd());
    for (int i = 0; i < 4; i++) REQUIRE(holds(buffers[(i + rank) % 4], 10 + i));
    REQUIRE(moved(other) == BYTES - SMALL);
}

static void all_to_all(void)
{
    const size_t counts[] = {BYTES, BYTES}, offsets[] = {0, BYTES};
    char *input = allocate(), *output = allocate();
    for (int peer = 0; peer < 2; peer++) fill(input + offsets[peer], 10 * rank + peer);
    OK(ncclAllToAllv(input, counts, offsets, output, counts, offsets, ncclChar, comm, stream));
    for (int peer = 0; peer < 2; peer++) REQUIRE(holds(output + offsets[peer], 10 * peer + rank));
    REQUIRE(moved(input) == BYTES && moved(output) == BYTES);
}

/* An old registration would use the pages that were at the address before. So would a replay. */
static void reuse(void)
{
    void *graph, *instance;
    char *first = allocate(), *buffer = first;
    CU(cuStreamBeginCapture_v2, stream, 0);
    OK(pass(first, BYTES));
    CU(cuStreamEndCapture, stream, &graph);
    CU(cuGraphInstantiateWithFlags, &instance, graph, 0);
    for (int round = 1; round < 4; round++) {
        pass_checked(buffer, round);
        fill(buffer, rank ? 0 : 50 + round);
        CU(cuGraphLaunch, instance, stream);
        REQUIRE(holds(buffer, 50 + round) && moved(buffer) == BYTES);
        CU(cuMemFree_v2, (float *)buffer);
        REQUIRE((buffer = allocate()) == first);
    }
}

/* A registration must not keep freed memory from the program. */
static void freed(void)
{
    char *buffer;
    OK(ncclMemAlloc((void **)&buffer, BYTES));
    pass_checked(buffer, 1);
    REQUIRE(moved(buffer) == BYTES);
    OK(ncclMemFree(buffer));
    REQUIRE(moved(buffer) == NO_REGISTRATION);

    pass_checked(buffer = allocate(), 2);
    REQUIRE(moved(buffer) == BYTES);
    CU(cuMemFree_v2, (float *)buffer);
    for (int tries = 0; moved(buffer) != NO_REGISTRATION; tries++) REQUIRE(tries < 6000 && !usleep(10000));
}

/* rcx's next slots lie where a registered buffer was a moment ago. */
static void slots_reuse(void)
{
    char *buffer = registered(2 << 20), *other = fill(managed(), rank ? 3 : 0);
    pass_checked(buffer, 1);
    barrier(comm);
    CU(cuMemFree_v2, (float *)buffer);
    OK(rank ? ncclSend(other, BUFFERED, ncclChar, 0, comm, stream) : ncclRecv(other, BUFFERED, ncclChar, 1, comm, stream));
    cu_copy(host, other, BUFFERED, stream);
    for (int i = 0; i < BUFFERED; i++) REQUIRE(host[i] == 3 + i % 101);
    REQUIRE(moved(buffer) == BUFFERED);
}

/* Both ranks send before they receive, with no group. Once they are connected, a send even ends
 * before its receive is called. */
static void crossed(void)
{
    const int sizes[] = {SMALL, BUFFERED / 4, BUFFERED / 16, BUFFERED - 1, BUFFERED};
    char *input = ordinary(BYTES), *output = ordinary(BYTES);
    for (int round = 0; round < 5; round++) {
        OK(ncclSend(fill(input, round + rank), sizes[round], ncclChar, !rank, comm, stream));
        if (round > 0) CU(cuStreamSynchronize, stream);
        OK(ncclRecv(output, sizes[round], ncclChar, !rank, comm, stream));
        cu_copy(host, output, sizes[round], stream);
        for (int i = 0; i < sizes[round]; i++) REQUIRE(host[i] == round + !rank + i % 101);
    }
}

/* For faults of the network, which may make the adapters use other memory. */
static void repeated(void)
{
    char *buffers[] = {allocate(), managed()};
    for (int round = 0; round < 6; round++) pass_checked(buffers[round % 3 == 1 + rank], round + 1);
}

static void copied(void)
{
    char *buffer = allocate();
    pass_checked(buffer, 1);
    REQUIRE(moved(buffer) == NO_REGISTRATION);
}

/* A registration would keep its memory from the program for a while after `cudaFree`. */
static void unregistered(void)
{
    char *buffer = ordinary(BYTES);
    pass_checked(buffer, 1);
    REQUIRE(moved(buffer) == NO_REGISTRATION);
}

/* No data arrives for a receive of another size. */
static void mismatch_of(size_t sent, size_t received)
{
    ncclResult_t state = ncclSuccess;
    char *buffer = allocate();
    pass(fill(buffer, rank), rank ? received : sent);
    CU(cuStreamSynchronize, stream);
    while (state == ncclSuccess && !usleep(1000)) OK(ncclCommGetAsyncError(comm, &state));
    REQUIRE(state == ncclInvalidUsage && strstr(ncclGetLastError(comm), "does not match"));
    REQUIRE(holds(buffer, rank));
}

static void mismatch(void) { mismatch_of(BYTES, BYTES / 3); }
static void mismatch_of_lanes(void) { mismatch_of(BYTES, BUFFERED); }

/* The data of a receive is still on its way when it fails, and the buffer then has another use. */
static void failed(void)
{
    int (*hold_writes)(int) = dlsym(adapters, "stand_in_hold_gpu_data");
    char *buffer = rank ? allocate() : managed();
    ncclComm_t spare;
    OK(ncclCommSplit(comm, 0, rank, &spare, NULL));
    pass_checked(buffer, 1);
    barrier(spare);
    hold_writes(1);
    OK(pass(buffer, BYTES));
    for (int tries = 0; rank == 0 && !hold_writes(1); tries++) REQUIRE(tries < 6000 && !usleep(10000));
    barrier(spare);
    ncclCommRevoke(comm, 0);
    CU(cuStreamSynchronize, stream);
    fill(buffer, 9);
    barrier(spare);
    hold_writes(0);
    barrier(spare);
    REQUIRE(holds(buffer, 9) && (rank == 0 || moved(buffer) <= BYTES));
    OK(ncclCommDestroy(spare));
}

int main(int count, char **arguments)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } parts[] = {{"either-end", either_end}, {"all-to-all", all_to_all}, {"reuse", reuse},
                 {"freed", freed},           {"repeated", repeated},     {"copied", copied},
                 {"mismatch", mismatch},     {"failed", failed},         {"crossed", crossed},
                 {"slots-reuse", slots_reuse}, {"unregistered", unregistered}, {"mismatch-of-lanes", mismatch_of_lanes}};
    const char *plugin = getenv("NCCL_NET_PLUGIN");
    cu_select_for(atoi(getenv("RCX_LOCAL_RANK")));
    stream = cu_stream();
    for (char **name = arguments + 1; name < arguments + count; name++) {
        size_t i = 0;
        while (strcmp(parts[i].name, *name)) REQUIRE(++i < sizeof parts / sizeof *parts);
        OK(rcxCommInitWorld(&comm));
        OK(ncclCommUserRank(comm, &rank));
        REQUIRE(adapters = dlopen(plugin ? plugin : "libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD));
        parts[i].run();
        int has_failed = strstr(*name, "mismatch") || parts[i].run == failed;
        /* A destroy ends the peer's registrations too, whose bytes it may still be counting. */
        if (!has_failed) barrier(comm);
        OK(has_failed ? ncclCommAbort(comm) : ncclCommDestroy(comm));
    }
    return 0;
}
