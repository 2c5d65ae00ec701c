/* The NCCL 2.31 and RCCL API, as librcx provides it. Needs neither CUDA nor ROCm.
 *
 * With host buffers the stream is NULL, and a call is complete when it returns (or when its group
 * ends). With device buffers a call is enqueued on the stream.
 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Programs written for the vendors' headers count on them to bring in the GPU runtime. */
#if defined(__has_include) && !defined(RCX_NO_GPU_HEADERS)
#if defined(__HIP_PLATFORM_AMD__) && __has_include(<hip/hip_runtime.h>)
#include <hip/hip_runtime.h>
#elif defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#elif __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#endif
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 31
#define NCCL_PATCH 2
#define NCCL_SUFFIX ""
#define NCCL_VERSION(major, minor, patch) \
    ((major) * (((major) <= 2 && (minor) <= 8) ? 1000 : 10000) + (minor) * 100 + (patch))
#define NCCL_VERSION_CODE 23102

#ifdef __cplusplus
extern "C" {
#endif

/* A cudaStream_t or a hipStream_t. */
typedef void* rcxStream_t;

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow_vidmem* ncclWindow_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6,
    ncclInProgress = 7,
    ncclTimeout = 8, /* rcx reports a stall as ncclRemoteError */
    ncclNumResults = 9
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12,
    /* Other spellings. */
    ncclChar = ncclInt8,
    ncclInt = ncclInt32,
    ncclHalf = ncclFloat16,
    ncclFloat = ncclFloat32,
    ncclDouble = ncclFloat64,
    ncclFp8E4M3 = ncclFloat8e4m3,
    ncclFp8E5M2 = ncclFloat8e5m2
} ncclDataType_t;

/* Numbers from ncclNumOps up come from ncclRedOpCreatePreMulSum. */
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = 0x7fffffff
} ncclRedOp_t;

typedef enum { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 } ncclScalarResidence_t;

#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)

/* Start from NCCL_CONFIG_INITIALIZER. rcx acts on blocking and maxCTAs, and accepts the rest. */
typedef struct ncclConfig_v23100 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking;
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;
    const char* netName;
    int splitShare;
    int trafficClass;
    const char* commName;
    int collnetEnable;
    int CTAPolicy;
    int shrinkShare;
    int nvlsCTAs;
    int nChannelsPerNetPeer;
    int nvlinkCentricSched;
    int graphUsageMode;
    int numRmaCtx;
    int maxP2pPeers;
    int graphStreamOrdering;
    int launchOrderImplicit;
    int numRmaSig;
    int rmaEagerInit;
    int hostCftMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                  \
    {                                                                                            \
        sizeof(ncclConfig_t), 0xcafebeef, NCCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, \
            NULL, INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,  \
            INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN               \
    }

/* Hints for one collective. Start from NCCL_COLLCONFIG_INITIALIZER. rcx accepts and ignores them. */
typedef struct ncclCollConfig_v23100 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    struct ncclConfigExt* ext;
    int minCTAs;
    int maxCTAs;
    int nvlsCTAs;
    int cgaClusterSize;
    const char* algSelection;
    int forceAlgSelection;
    int CTAPolicy;
    uint64_t userProfilerTag;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                               \
    {                                                                                             \
        sizeof(ncclCollConfig_t), 0xcafebeef, NCCL_VERSION_CODE, NULL, INT_MIN, INT_MIN, INT_MIN, \
            INT_MIN, NULL, 1, INT_MIN, 0                                                          \
    }

typedef enum {
    ncclStatGpuMemSuspend = 0,
    ncclStatGpuMemSuspended = 1,
    ncclStatGpuMemPersist = 2,
    ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;

typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime; /* microseconds */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER \
    { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }

typedef int mscclAlgoHandle_t;

/* Declares a function and its twin for profilers, such as ncclSend and pncclSend. */
#define RCX_API(result, name, ...) \
    result name(__VA_ARGS__);      \
    result p##name(__VA_ARGS__)

/* Information. ncclGetLastError explains the process's latest failure in a sentence. */
RCX_API(ncclResult_t, ncclGetVersion, int* version);
RCX_API(const char*, ncclGetErrorString, ncclResult_t result);
RCX_API(const char*, ncclGetLastError, ncclComm_t comm);
RCX_API(ncclResult_t, ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t* state);
RCX_API(ncclResult_t, ncclCommCount, const ncclComm_t comm, int* ranks);
RCX_API(ncclResult_t, ncclCommCuDevice, const ncclComm_t comm, int* device);
RCX_API(ncclResult_t, ncclCommUserRank, const ncclComm_t comm, int* rank);
RCX_API(void, ncclResetDebugInit, void);

/* Communicators. One rank makes the ID, and every rank passes it to init. */
RCX_API(ncclResult_t, ncclGetUniqueId, ncclUniqueId* id);
RCX_API(ncclResult_t, ncclCommInitRank, ncclComm_t* comm, int ranks, ncclUniqueId id, int rank);
RCX_API(ncclResult_t, ncclCommInitRankConfig, ncclComm_t* comm, int ranks, ncclUniqueId id,
        int rank, ncclConfig_t* config);
RCX_API(ncclResult_t, ncclCommInitRankScalable, ncclComm_t* comm, int ranks, int rank, int idCount,
        ncclUniqueId* ids, ncclConfig_t* config);
RCX_API(ncclResult_t, ncclCommInitAll, ncclComm_t* comms, int ranks, const int* devices);
RCX_API(ncclResult_t, ncclCommSplit, ncclComm_t comm, int color, int key, ncclComm_t* part,
        ncclConfig_t* config);
RCX_API(ncclResult_t, ncclCommShrink, ncclComm_t comm, int* excluded, int excludedCount,
        ncclComm_t* rest, ncclConfig_t* config, int flags);
RCX_API(ncclResult_t, ncclCommFinalize, ncclComm_t comm);
RCX_API(ncclResult_t, ncclCommDestroy, ncclComm_t comm);
RCX_API(ncclResult_t, ncclCommAbort, ncclComm_t comm);
RCX_API(ncclResult_t, ncclCommRevoke, ncclComm_t comm, int flags);
RCX_API(ncclResult_t, ncclCommSuspend, ncclComm_t comm, int flags);
RCX_API(ncclResult_t, ncclCommResume, ncclComm_t comm);
RCX_API(ncclResult_t, ncclCommMemStats, ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

/* Memory. */
RCX_API(ncclResult_t, ncclMemAlloc, void** buffer, size_t bytes);
RCX_API(ncclResult_t, ncclMemFree, void* buffer);
RCX_API(ncclResult_t, ncclCommRegister, const ncclComm_t comm, void* buffer, size_t bytes,
        void** handle);
RCX_API(ncclResult_t, ncclCommDeregister, const ncclComm_t comm, void* handle);
RCX_API(ncclResult_t, ncclCommWindowRegister, ncclComm_t comm, void* buffer, size_t bytes,
        ncclWindow_t* window, int flags);
RCX_API(ncclResult_t, ncclCommWindowDeregister, ncclComm_t comm, ncclWindow_t window);
RCX_API(ncclResult_t, ncclWinGetUserPtr, ncclComm_t comm, ncclWindow_t window, void** buffer);

/* Reductions. Counts are in elements; ncclReduceScatter's is what each rank receives. */
RCX_API(ncclResult_t, ncclAllReduce, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclAllReduceWithBias, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, rcxStream_t stream, const void* bias);
RCX_API(ncclResult_t, ncclReduce, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclReduceScatter, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclRedOpCreatePreMulSum, ncclRedOp_t* op, void* scalar, ncclDataType_t type,
        ncclScalarResidence_t residence, ncclComm_t comm);
RCX_API(ncclResult_t, ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm);

/* Collectives that only move data. Counts are per rank. */
RCX_API(ncclResult_t, ncclBroadcast, const void* input, void* output, size_t count,
        ncclDataType_t type, int root, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclBcast, void* buffer, size_t count, ncclDataType_t type, int root,
        ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclAllGather, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclGather, const void* input, void* output, size_t count,
        ncclDataType_t type, int root, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclScatter, const void* input, void* output, size_t count,
        ncclDataType_t type, int root, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclAlltoAll, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclAllToAll, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclAlltoAllv, const void* input, const size_t inputCounts[],
        const size_t inputOffsets[], void* output, const size_t outputCounts[],
        const size_t outputOffsets[], ncclDataType_t type, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclAllToAllv, const void* input, const size_t inputCounts[],
        const size_t inputOffsets[], void* output, const size_t outputCounts[],
        const size_t outputOffsets[], ncclDataType_t type, ncclComm_t comm, rcxStream_t stream);

/* The same collectives with hints. A null config is allowed. */
RCX_API(ncclResult_t, ncclAllReduceConfig, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, rcxStream_t stream,
        const ncclCollConfig_t* config);
RCX_API(ncclResult_t, ncclReduceConfig, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, rcxStream_t stream,
        const ncclCollConfig_t* config);
RCX_API(ncclResult_t, ncclReduceScatterConfig, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, rcxStream_t stream,
        const ncclCollConfig_t* config);
RCX_API(ncclResult_t, ncclBroadcastConfig, const void* input, void* output, size_t count,
        ncclDataType_t type, int root, ncclComm_t comm, rcxStream_t stream,
        const ncclCollConfig_t* config);
RCX_API(ncclResult_t, ncclAllGatherConfig, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclComm_t comm, rcxStream_t stream,
        const ncclCollConfig_t* config);
RCX_API(ncclResult_t, ncclGatherConfig, const void* input, void* output, size_t count,
        ncclDataType_t type, int root, ncclComm_t comm, rcxStream_t stream,
        const ncclCollConfig_t* config);
RCX_API(ncclResult_t, ncclScatterConfig, const void* input, void* output, size_t count,
        ncclDataType_t type, int root, ncclComm_t comm, rcxStream_t stream,
        const ncclCollConfig_t* config);
RCX_API(ncclResult_t, ncclAlltoAllConfig, const void* input, void* output, size_t count,
        ncclDataType_t type, ncclComm_t comm, rcxStream_t stream,
        const ncclCollConfig_t* config);

/* Messages between two ranks match in order. */
RCX_API(ncclResult_t, ncclSend, const void* input, size_t count, ncclDataType_t type, int peer,
        ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclRecv, void* output, size_t count, ncclDataType_t type, int peer,
        ncclComm_t comm, rcxStream_t stream);

/* A thread's calls between these make progress together, from the outermost end. */
RCX_API(ncclResult_t, ncclGroupStart, void);
RCX_API(ncclResult_t, ncclGroupEnd, void);
RCX_API(ncclResult_t, ncclGroupSimulateEnd, ncclSimInfo_t* info);

/* MSCCL files, named by the program. A run takes the arguments of the file's collective. For a
 * custom file, count is cut into nchunksperloop chunks, and each buffer holds those that it names. */
RCX_API(ncclResult_t, mscclLoadAlgo, const char* path, mscclAlgoHandle_t* handle, int rank);
RCX_API(ncclResult_t, mscclRunAlgo, const void* input, const size_t inputCounts[],
        const size_t inputOffsets[], void* output, const size_t outputCounts[],
        const size_t outputOffsets[], size_t count, ncclDataType_t type, int root, int peer,
        ncclRedOp_t op, mscclAlgoHandle_t handle, ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, mscclUnloadAlgo, mscclAlgoHandle_t handle);

/* These fail with ncclInvalidUsage. They are declared for programs that test NCCL_VERSION_CODE. */
typedef struct {
    int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;

RCX_API(ncclResult_t, ncclCommGetUniqueId, ncclComm_t comm, ncclUniqueId* id);
RCX_API(ncclResult_t, ncclCommGrow, ncclComm_t comm, int ranks, const ncclUniqueId* id, int rank,
        ncclComm_t* grown, ncclConfig_t* config);
RCX_API(ncclResult_t, ncclPutSignal, const void* input, size_t count, ncclDataType_t type, int peer,
        ncclWindow_t window, size_t offset, int signal, int context, unsigned int flags,
        ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclSignal, int peer, int signal, int context, unsigned int flags,
        ncclComm_t comm, rcxStream_t stream);
RCX_API(ncclResult_t, ncclWaitSignal, int count, ncclWaitSignalDesc_t* signals, ncclComm_t comm,
        rcxStream_t stream);

#undef RCX_API

#ifdef __cplusplus
}
#endif

#endif
