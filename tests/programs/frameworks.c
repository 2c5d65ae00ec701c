/* Makes, on two ranks and host memory, the calls that recent PyTorch and JAX add to the plain
 * collectives. It is compiled with NCCL's own headers, so it also checks the structures' layouts. */
#include <nccl.h>
#include <nccl_device/host.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "require.h"

#define LAST_ERROR_HAS(text) (strstr(ncclGetLastError(NULL), text) != NULL)
#define REFUSED(call, text) REQUIRE((call) == ncclInvalidUsage && LAST_ERROR_HAS(text))

ncclResult_t rcxCommInitWorld(ncclComm_t* comm);

static ncclComm_t comm;
static int rank;

static void properties(void)
{
    ncclCommProperties_t found;
    const ncclCommProperties_t initial = NCCL_COMM_PROPERTIES_INITIALIZER;
    memset(&found, 0xff, sizeof found);
    REQUIRE(ncclCommQueryProperties(comm, &found) == ncclInvalidArgument);
    memcpy(&found, &initial, offsetof(ncclCommProperties_t, rank));
    OK(ncclCommQueryProperties(comm, &found));
    REQUIRE(found.rank == rank && found.nRanks == 2 && found.cudaDev == -1 && found.nLsaTeams == 2);
    REQUIRE(!found.deviceApiSupport && !found.multimemSupport && !found.hostRmaSupport);
    REQUIRE(found.ginType == NCCL_GIN_TYPE_NONE && !found.cftSupport);
    uint64_t hashes[2];
    OK(ncclAllGather(&found.commHash, hashes, 1, ncclUint64, comm, NULL));
    REQUIRE(hashes[0] != 0 && hashes[0] == hashes[1]);

    /* The structure of an older release is shorter. */
    found.size = offsetof(ncclCommProperties_t, nLsaTeams);
    found.rank = found.nLsaTeams = 77;
    OK(ncclCommQueryProperties(comm, &found));
    REQUIRE(found.rank == rank && found.nLsaTeams == 77);
}

static void configured_collectives(void)
{
    ncclCollConfig_t hints = NCCL_COLLCONFIG_INITIALIZER;
    hints.algSelection = "^symk";
    hints.maxCTAs = 4;
    hints.userProfilerTag = 5;
    const int in[2] = {10 * rank + 1, 10 * rank + 2};
    int out[2];
    OK(ncclAllReduceConfig(in, out, 2, ncclInt, ncclSum, comm, NULL, &hints));
    REQUIRE(out[0] == 12 && out[1] == 14);
    OK(ncclReduceConfig(in, out, 2, ncclInt, ncclMax, 1, comm, NULL, &hints));
    REQUIRE(rank == 0 || (out[0] == 11 && out[1] == 12));
    OK(ncclReduceScatterConfig(in, out, 1, ncclInt, ncclProd, comm, NULL, &hints));
    REQUIRE(out[0] == (rank ? 24 : 11));
    OK(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, &hints));
    REQUIRE(out[0] == 1 && out[1] == 11);
    OK(ncclBroadcastConfig(in, out, 2, ncclInt, 1, comm, NULL, &hints));
    REQUIRE(out[0] == 11 && out[1] == 12);
    OK(ncclAlltoAllConfig(in, out, 1, ncclInt, comm, NULL, &hints));
    REQUIRE(out[0] == 1 + rank && out[1] == 11 + rank);
    OK(ncclGatherConfig(in, out, 1, ncclInt, 1, comm, NULL, NULL));
    REQUIRE(rank == 0 || (out[0] == 1 && out[1] == 11));
    OK(ncclScatterConfig(in, out, 1, ncclInt, 1, comm, NULL, NULL));
    REQUIRE(out[0] == 11 + rank);

    hints.launchCompletionEvent = (cudaEvent_t)out;
    OK(ncclGroupStart());
    REFUSED(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, &hints), "launchCompletionEvent");
    REFUSED(ncclGroupEnd(), "launchCompletionEvent");
    /* The structure of NCCL 2.31 ends before the event. */
    hints.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
    OK(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, &hints));
    hints.magic = 0;
    REQUIRE(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, &hints) == ncclInvalidArgument);
}

static void windows(void)
{
    static char buffer[4096];
    ncclWindow_t window = (ncclWindow_t)buffer;
    void* in_window = buffer;
    OK(ncclCommWindowRegister(comm, buffer, sizeof buffer, &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclWinGetUserPtr(comm, window, &in_window));
    REQUIRE(window == NULL && in_window == NULL);
    OK(ncclCommWindowDeregister(comm, window));
}

static uint64_t statistic(ncclCommMemStat_t which)
{
    uint64_t value = 99;
    OK(ncclCommMemStats(comm, which, &value));
    return value;
}

static void suspension(void)
{
    REQUIRE(statistic(ncclStatGpuMemSuspend) == 0 && statistic(ncclStatGpuMemSuspended) == 0);
    REQUIRE(statistic(ncclStatGpuMemPersist) == 0 && statistic(ncclStatGpuMemTotal) == 0);
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    REQUIRE(statistic(ncclStatGpuMemSuspended) == 1);
    OK(ncclCommResume(comm));
    REQUIRE(statistic(ncclStatGpuMemSuspended) == 0);
}

static void refusals(void)
{
    ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    OK(ncclSetEncryption(&encryption));
    encryption.mode = NCCL_ENCRYPTION_MODE_PSK;
    encryption.psk = "key";
    REFUSED(ncclSetEncryption(&encryption), "does not encrypt");
    void* pointer;
    ncclUniqueId id;
    ncclParamHandle_t parameter;
    REFUSED(ncclGetPeerDevicePointer(NULL, 0, 0, &pointer), "device-side API");
    REFUSED(ncclSignal(0, 0, 0, 0, comm, NULL), "one-sided");
    REFUSED(ncclCommGetUniqueId(comm, &id), "adding ranks");
    REFUSED(ncclParamBind(&parameter, "NCCL_DEBUG"), "parameters");
    REQUIRE(ncclTeamCftMultimem(comm).nRanks == 0 && LAST_ERROR_HAS("ncclTeamCftMultimem"));
}

/* PyTorch deregisters its memory from a communicator that has failed, and may then shrink it. */
static void recovery(void)
{
    static int buffer[4];
    void* registration;
    ncclComm_t alone;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    int other = 1 - rank;
    OK(ncclCommRegister(comm, buffer, sizeof buffer, &registration));
    REQUIRE(ncclAllReduce(buffer, buffer, 1 + rank, ncclInt, ncclSum, comm, NULL) != ncclSuccess);
    OK(ncclCommDeregister(comm, registration));
    OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    OK(ncclCommShrink(comm, &other, 1, &alone, &config, NCCL_SHRINK_ABORT));
    OK(ncclCommAbort(comm));
    OK(ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, alone, NULL));
    OK(ncclCommDestroy(alone));
}

int main(void)
{
    int version;
    OK(ncclGetVersion(&version));
    /* PyTorch passes hints from 2.31, and XLA passes launchCompletionEvent from 2.32. */
    REQUIRE(version >= NCCL_VERSION(2, 31, 0) && version < NCCL_VERSION(2, 32, 0));
    OK(rcxCommInitWorld(&comm));
    OK(ncclCommUserRank(comm, &rank));
    properties();
    configured_collectives();
    windows();
    suspension();
    refusals();
    recovery();
    puts("passed");
    return 0;
}
