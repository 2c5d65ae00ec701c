/* NCCL's API, and what rcx adds to it. */
#ifndef RCX_H_
#define RCX_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Makes a communicator of all ranks of the job. Select the GPU first, if any.
 * A program that no launcher started is a job of one rank. */
ncclResult_t rcxCommInitWorld(ncclComm_t* comm);

#ifdef __cplusplus
}
#endif

#endif
