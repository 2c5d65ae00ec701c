// Makes the calls that benches/recording-cost counts.
//
// usage: recording_cost CALLS COUNT
#include <rcx.h>
#include <stdlib.h>

__attribute__((noinline, noclone)) int measured(ncclComm_t comm, float* data, int calls, size_t count) {
    int failures = 0;
    for (int call = 0; call < calls; call++)
        failures += ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, NULL) != ncclSuccess;
    return failures;
}

int main(int argc, char** argv) {
    ncclComm_t comm;
    if (argc != 3 || rcxCommInitWorld(&comm) != ncclSuccess) return 2;
    size_t count = atoi(argv[2]);
    float* data = calloc(count, sizeof *data);
    data[0] = 3;
    return measured(comm, data, atoi(argv[1]), count) || data[0] != 3 || ncclCommDestroy(comm);
}
