/* Runs an allreduce of each count on the command line, and checks every element. */
#include <rcx.h>
#include <stdio.h>
#include <stdlib.h>

/* Small whole numbers, whose sums are exact in any order. */
static float input(int rank, size_t index) { return (float)((index * 7 + (size_t)rank * 13) % 1009); }

int main(int argc, char** argv) {
    ncclComm_t comm;
    int rank, size;
    if (rcxCommInitWorld(&comm) || ncclCommUserRank(comm, &rank) || ncclCommCount(comm, &size)) return 1;
    for (int at = 1; at < argc; at++) {
        size_t count = strtoul(argv[at], NULL, 10);
        float* data = malloc(count * sizeof *data);
        for (size_t i = 0; i < count; i++) data[i] = input(rank, i);
        if (ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, NULL)) return 1;
        for (size_t i = 0; i < count; i++) {
            float expected = 0;
            for (int other = 0; other < size; other++) expected += input(other, i);
            if (data[i] != expected) {
                fprintf(stderr, "element %zu of %zu is %g, not %g\n", i, count, data[i], expected);
                return 1;
            }
        }
        free(data);
    }
    printf("exact on rank %d of %d\n", rank, size);
    return ncclCommDestroy(comm);
}
