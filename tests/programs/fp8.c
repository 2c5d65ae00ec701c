/* Sums 8-bit floats on a GPU, and prints the codes of the results. They show which formats the
 * library took NCCL's numbers to mean. */
#include <rcx.h>

#include "cuda_driver.h"

int main(void)
{
    ncclComm_t comm;
    float *buffer;
    const int rank = atoi(getenv("RCX_RANK"));
    cu_select_for(rank);
    void *stream = cu_stream();
    CU(cuMemAlloc_v2, &buffer, 16);
    if (rcxCommInitWorld(&comm) != ncclSuccess) return 1;
    for (ncclDataType_t type = ncclFloat8e4m3; type <= ncclFloat8e5m2; type++) {
        unsigned char codes[] = {0x7b, 0x80, 0x40};
        cu_copy(buffer, codes, sizeof codes, stream);
        if (ncclAllReduce(buffer, buffer, sizeof codes, type, ncclSum, comm, stream) != ncclSuccess) {
            fprintf(stderr, "%s\n", ncclGetLastError(comm));
            return 1;
        }
        cu_copy(codes, buffer, sizeof codes, stream);
        if (rank == 0) printf("%02x %02x %02x\n", codes[0], codes[1], codes[2]);
    }
    return ncclCommDestroy(comm) != ncclSuccess;
}
