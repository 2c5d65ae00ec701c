// Training steps on host memory that sleep in place of computing. Pairs of ranks synchronise first,
// and then the ranks that have the same place in their pairs.
//
// usage: paced SCENARIO VICTIM SECONDS
#include <rcx.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define CHECK(call) ((call) == ncclSuccess ? (void)0 : (fprintf(stderr, "%s failed\n", #call), exit(1)))
#define IS(name) (!strcmp(argv[1], name))

enum { STEP = 100000 };

int main(int argc, char** argv) {
    if (argc != 4) return 2;
    ncclComm_t world, pair, across;
    int rank, victim = atoi(argv[2]);
    CHECK(rcxCommInitWorld(&world));
    CHECK(ncclCommUserRank(world, &rank));
    CHECK(ncclCommSplit(world, rank / 2, rank, &pair, NULL));
    CHECK(ncclCommSplit(world, rank % 2, rank, &across, NULL));
    srand(rank + 100 * victim);
    time_t end = time(NULL) + atoi(argv[3]);
    for (int step = 1, is_over = 0; !is_over; step++) {
        float data = 0;
        if (IS("pipeline")) {
            // The second stage has far more work, and the first waits for its answer.
            if (rank % 2) CHECK(ncclRecv(&data, 1, ncclFloat, 0, pair, NULL));
            usleep(rank % 2 ? STEP : STEP / 4);
            CHECK(ncclSend(&data, 1, ncclFloat, !(rank % 2), pair, NULL));
            if (rank % 2 == 0) CHECK(ncclRecv(&data, 1, ncclFloat, 1, pair, NULL));
        } else {
            usleep(IS("uneven") ? STEP / 2 + rand() % STEP : STEP);
        }
        if (IS("slow") && rank == victim) usleep(STEP / 2);
        if (IS("checkpoints") && rank == 0 && step % 15 == 0) usleep(8 * STEP);
        is_over = time(NULL) >= end;
        CHECK(ncclAllReduce(&is_over, &is_over, 1, ncclInt, ncclMax, pair, NULL));
        CHECK(ncclAllReduce(&is_over, &is_over, 1, ncclInt, ncclMax, across, NULL));
    }
    CHECK(ncclCommDestroy(across));
    CHECK(ncclCommDestroy(pair));
    CHECK(ncclCommDestroy(world));
}
