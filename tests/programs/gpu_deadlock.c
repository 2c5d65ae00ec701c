/* Two ranks whose GPUs wait for each other: gpu_deadlock messages|communicators */
#include <rcx.h>
#include <string.h>

#include "cuda_driver.h"

static void check(ncclResult_t result) {
    if (result != ncclSuccess) exit(1);
}

int main(int argc, char** argv) {
    int rank = atoi(getenv("RCX_RANK"));
    ncclComm_t comms[2];
    float* data;
    if (argc != 2) return 2;
    cu_select_for(rank);
    void* stream = cu_stream();
    CU(cuMemAlloc_v2, &data, 64);
    for (int i = 0; i < 2; i++) check(rcxCommInitWorld(&comms[i]));

    if (strcmp(argv[1], "messages") == 0) {
        check(ncclRecv(data, 1, ncclFloat, 1 - rank, comms[0], stream));
        check(ncclSend(data, 1, ncclFloat, 1 - rank, comms[0], stream));
    } else {
        check(ncclAllReduce(data, data, 1, ncclFloat, ncclSum, comms[rank], stream));
        check(ncclAllReduce(data, data, 1, ncclFloat, ncclSum, comms[1 - rank], stream));
    }
    CU(cuStreamSynchronize, stream);
    return 0;
}
