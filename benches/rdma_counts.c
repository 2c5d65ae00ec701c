/* Counts what checked calls cost on RDMA, through rcx or, built with -DWITH_MPI, through MPI.
 *
 *   rdma_counts CALL:MEMORY:BYTES:CALLS...
 *
 * CALL is allreduce, inplace (an allreduce), broadcast, allgather, alltoall or sendrecv. MEMORY is
 * ordinary, allocated (by the library) or registered. BYTES is a rank's larger buffer. For each case,
 * rank 0 prints the argument and then, per call and as the mean of the ranks: work requests sent,
 * completions, bytes that memcpy moved into or out of the buffers, and bytes sent by the host's rxe0.
 *
 * Build it with -rdynamic -fno-builtin and tests/programs/verbs_spy.c.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../tests/programs/verbs_spy.h"

enum Call { ALLREDUCE, INPLACE, BROADCAST, ALLGATHER, ALLTOALL, SENDRECV, CALLS };
static const char* const NAMES[CALLS] = {"allreduce", "inplace", "broadcast", "allgather", "alltoall", "sendrecv"};
static int rank, ranks;

#ifdef WITH_MPI
#include <mpi.h>

#define LAST_ERROR ""
#include "../tests/programs/require.h"

static void begin(void)
{
    OK(MPI_Init(NULL, NULL));
    OK(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    OK(MPI_Comm_size(MPI_COMM_WORLD, &ranks));
}

static void end(void) { OK(MPI_Finalize()); }

/* UCX registers any buffer at its first use, and watches the allocator for its end. */
static void* allocate(const char* memory, size_t bytes)
{
    void* start = NULL;
    if (strcmp(memory, "allocated")) return malloc(bytes);
    OK(MPI_Alloc_mem(bytes, MPI_INFO_NULL, &start));
    return start;
}

static void run(enum Call call, unsigned* input, unsigned* output, size_t count)
{
    MPI_Datatype type = MPI_UNSIGNED;
    MPI_Comm comm = MPI_COMM_WORLD;
    int block = count / ranks;
    if (call == ALLREDUCE) OK(MPI_Allreduce(input, output, count, type, MPI_SUM, comm));
    if (call == INPLACE) OK(MPI_Allreduce(MPI_IN_PLACE, output, count, type, MPI_SUM, comm));
    if (call == BROADCAST) OK(MPI_Bcast(output, count, type, 0, comm));
    if (call == ALLGATHER) OK(MPI_Allgather(MPI_IN_PLACE, 0, type, output, block, type, comm));
    if (call == ALLTOALL) OK(MPI_Alltoall(input, block, type, output, block, type, comm));
    if (call == SENDRECV)
        OK(MPI_Sendrecv(input, count, type, (rank + 1) % ranks, 0, output, count, type, (rank + ranks - 1) % ranks, 0,
                        comm, MPI_STATUS_IGNORE));
}
#else
#include <rcx.h>

#include "../tests/programs/require.h"

static ncclComm_t comm;

static void begin(void)
{
    OK(rcxCommInitWorld(&comm));
    OK(ncclCommUserRank(comm, &rank));
    OK(ncclCommCount(comm, &ranks));
}

static void end(void) { OK(ncclCommDestroy(comm)); }

static void* allocate(const char* memory, size_t bytes)
{
    void *start = NULL, *registration;
    if (!strcmp(memory, "allocated")) OK(ncclMemAlloc(&start, bytes));
    else start = malloc(bytes);
    if (!strcmp(memory, "registered")) OK(ncclCommRegister(comm, start, bytes, &registration));
    return start;
}

static void run(enum Call call, unsigned* input, unsigned* output, size_t count)
{
    ncclDataType_t type = ncclUint32;
    size_t block = count / ranks;
    if (call == ALLREDUCE) OK(ncclAllReduce(input, output, count, type, ncclSum, comm, NULL));
    if (call == INPLACE) OK(ncclAllReduce(output, output, count, type, ncclSum, comm, NULL));
    if (call == BROADCAST) OK(ncclBroadcast(output, output, count, type, 0, comm, NULL));
    if (call == ALLGATHER) OK(ncclAllGather(output + rank * block, output, block, type, comm, NULL));
    if (call == ALLTOALL) OK(ncclAlltoAll(input, output, block, type, comm, NULL));
    if (call != SENDRECV) return;
    OK(ncclGroupStart());
    OK(ncclSend(input, count, type, (rank + 1) % ranks, comm, NULL));
    OK(ncclRecv(output, count, type, (rank + ranks - 1) % ranks, comm, NULL));
    OK(ncclGroupEnd());
}
#endif

static char* volatile watched;
static volatile size_t watched_bytes;
static atomic_ulong copied;

void* __memmove_chk(void* target, const void* source, size_t bytes, size_t room);

/* A copy within the buffers, as of a rank's own block in an alltoall, is the collective's work. */
void* memmove(void* target, const void* source, size_t bytes)
{
    int is_to = (size_t)((char*)target - watched) < watched_bytes;
    int is_from = (size_t)((const char*)source - watched) < watched_bytes;
    if (is_to != is_from) copied += bytes;
    return __memmove_chk(target, source, bytes, bytes);
}

void* memcpy(void* target, const void* source, size_t bytes) { return memmove(target, source, bytes); }

static unsigned long sent_bytes(void)
{
    unsigned long bytes = 0;
    FILE* file = fopen("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_bytes", "r");
    REQUIRE(file && fscanf(file, "%lu", &bytes) == 1);
    fclose(file);
    return bytes;
}

static unsigned value(int of_rank, size_t index) { return index * 7 + of_rank * 1000003; }

static unsigned expected(enum Call call, size_t index, size_t count, int calls)
{
    size_t block = count / ranks;
    unsigned sum = 0;
    for (int other = 0; other < ranks; other++) sum += value(other, index);
    for (int done = 1; call == INPLACE && done < calls; done++) sum *= ranks;
    switch (call) {
    case BROADCAST: return value(0, index);
    case ALLGATHER: return value(index / block, index);
    case ALLTOALL: return value(index / block, rank * block + index % block);
    case SENDRECV: return value((rank + ranks - 1) % ranks, index);
    default: return sum;
    }
}

static void read_counts(unsigned* counts)
{
    counts[0] = spied_work_requests;
    counts[1] = spied_completions;
    counts[2] = copied;
    counts[3] = sent_bytes();
}

static void measure(const char* argument)
{
    char name[16], memory[16];
    size_t bytes;
    int calls;
    enum Call call = 0;
    REQUIRE(sscanf(argument, "%15[a-z]:%15[a-z]:%zu:%d", name, memory, &bytes, &calls) == 4);
    while (strcmp(NAMES[call], name)) REQUIRE(++call < CALLS);
    size_t count = bytes / sizeof(unsigned);
    unsigned *input = allocate(memory, 2 * bytes), *output = input + count, before[4] = {0}, counts[4];
    REQUIRE(input);

    /* The first call connects, and is not counted. */
    size_t first_count = count < (1 << 18) ? count : 1 << 18;
    for (size_t i = 0; i < count; i++) input[i] = output[i] = value(rank, i);
    run(call, input, output, first_count);
    for (size_t i = 0; i < first_count; i++) output[i] = value(rank, i);
    run(INPLACE, NULL, before, 1);

    watched = (char*)input;
    watched_bytes = 2 * bytes;
    read_counts(before);
    for (int done = 0; done < calls; done++) run(call, input, output, count);
    read_counts(counts);
    watched_bytes = 0;

    for (size_t i = 0; i < count; i++) REQUIRE(output[i] == expected(call, i, count, calls));
    for (int i = 0; i < 4; i++) counts[i] -= before[i];
    run(INPLACE, NULL, counts, 4);
    if (rank != 0) return;
    printf("%s", argument);
    for (int i = 0; i < 4; i++) printf(" %.*f", i < 2 ? 2 : 0, (double)counts[i] / ranks / calls);
    printf("\n");
    fflush(stdout);
}

int main(int count, char** arguments)
{
    begin();
    for (int i = 1; i < count; i++) measure(arguments[i]);
    end();
    return 0;
}
