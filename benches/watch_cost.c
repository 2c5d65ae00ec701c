/* Times calls to a library that does nothing, which is this file with -DLIBRARY. See watch-cost. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifdef LIBRARY

#define RETURNS(name, effect, ...)   \
    ncclResult_t name(__VA_ARGS__) { \
        effect;                      \
        return ncclSuccess;          \
    }

static char communicator;

RETURNS(ncclCommInitRank, *comm = (ncclComm_t)&communicator, ncclComm_t* comm, int ranks,
        ncclUniqueId id, int rank)
RETURNS(ncclCommGetAsyncError, *state = ncclSuccess, ncclComm_t comm, ncclResult_t* state)
RETURNS(ncclCommCount, *ranks = 1, ncclComm_t comm, int* ranks)
RETURNS(ncclCommUserRank, *rank = 0, ncclComm_t comm, int* rank)
RETURNS(ncclGroupStart, , void)
RETURNS(ncclGroupEnd, , void)
RETURNS(ncclAllReduce, , const void* input, void* output, size_t count, ncclDataType_t type,
        ncclRedOp_t op, ncclComm_t comm, rcxStream_t stream)
RETURNS(ncclSend, , const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
        rcxStream_t stream)
RETURNS(ncclRecv, , void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
        rcxStream_t stream)

#else

enum { ROUNDS = 101, TURNS = 10000 };

static ncclComm_t comm;
static float data[1];

static void allreduce(void) { ncclAllReduce(data, data, 1, ncclFloat, ncclSum, comm, NULL); }

static void exchange(void) {
    ncclGroupStart();
    ncclSend(data, 1, ncclFloat, 0, comm, NULL);
    ncclRecv(data, 1, ncclFloat, 0, comm, NULL);
    ncclGroupEnd();
}

static int compare(const void* a, const void* b) {
    return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static void report(const char* title, void (*turn)(void)) {
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int count = 0; count < TURNS; count++) turn();
        clock_gettime(CLOCK_MONOTONIC, &end);
        times[round] = ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / TURNS;
    }
    qsort(times, ROUNDS, sizeof *times, compare);
    printf("  %s: %.0f ns\n", title, times[ROUNDS / 2]);
}

int main(void) {
    if (ncclCommInitRank(&comm, 1, (ncclUniqueId){0}, 0) != ncclSuccess) return 1;
    report("an allreduce", allreduce);
    report("a group of a send and a receive", exchange);
    return 0;
}

#endif
