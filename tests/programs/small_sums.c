/* Sums and averages every count of floats from 1 to 30, alone and then all in one group, and
 * checks the results and the guards around them. */
#include <stdio.h>
#include <stdlib.h>

#include <rcx.h>

enum { MOST = 30, GUARD = 4, LENGTH = MOST + 2 * GUARD };

static void require(int condition, const char* what) {
    if (!condition) {
        fprintf(stderr, "%s\n", what);
        exit(1);
    }
}

static void check(ncclResult_t result) { require(result == ncclSuccess, ncclGetLastError(NULL)); }

static void reduce_every_count(ncclComm_t comm, ncclRedOp_t op, int grouped) {
    static float input[MOST], outputs[MOST + 1][LENGTH];
    int rank, ranks;
    check(ncclCommUserRank(comm, &rank));
    check(ncclCommCount(comm, &ranks));
    for (int i = 0; i < MOST; i++) input[i] = (float)((rank + 1) * (i + 1));

    if (grouped) check(ncclGroupStart());
    for (int count = 1; count <= MOST; count++) {
        for (int i = 0; i < LENGTH; i++) outputs[count][i] = -1;
        check(ncclAllReduce(input, outputs[count] + GUARD, count, ncclFloat, op, comm, NULL));
    }
    if (grouped) check(ncclGroupEnd());

    float unit = (float)(ranks + 1) / 2 * (float)(op == ncclAvg ? 1 : ranks);
    for (int count = 1; count <= MOST; count++) {
        for (int i = -GUARD; i < MOST + GUARD; i++) {
            float expected = i >= 0 && i < count ? unit * (float)(i + 1) : -1;
            float error = outputs[count][GUARD + i] - expected;
            require(error > -1e-3f && error < 1e-3f, "a result or a guard is wrong");
        }
    }
}

int main(void) {
    ncclComm_t comm;
    check(rcxCommInitWorld(&comm));
    for (int grouped = 0; grouped < 2; grouped++) {
        reduce_every_count(comm, ncclSum, grouped);
        reduce_every_count(comm, ncclAvg, grouped);
    }
    check(ncclCommDestroy(comm));
    puts("right");
    return 0;
}
