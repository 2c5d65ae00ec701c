/* A job as it is written for NCCL, in which rank 1 goes wrong in a chosen way.
 * usage: vendor_job MODE FOLDER, where the ranks meet in the folder. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(call) \
    if ((call) != ncclSuccess) exit(fprintf(stderr, "failed: %s\n", #call) ? 1 : 2)

static const char* mode;
static int rank, size;
static float data[4096];

static int is(const char* name) { return strcmp(mode, name) == 0; }

static int goes_wrong(const char* name) { return rank == 1 && is(name); }

static void hang(void) {
    for (;;) pause();
}

/* Odd ranks use the variant with a configuration, which must count as the same call. */
static ncclResult_t allreduce(size_t count, ncclComm_t comm) {
    ncclCollConfig_t hints = NCCL_COLLCONFIG_INITIALIZER;
    if (rank % 2) return ncclAllReduceConfig(data, data, count, ncclFloat, ncclSum, comm, NULL, &hints);
    return ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, NULL);
}

static ncclUniqueId share_id(const char* folder) {
    ncclUniqueId id;
    FILE* file;
    if (chdir(folder) != 0) exit(2);
    if (rank == 0) {
        CHECK(ncclGetUniqueId(&id));
        file = fopen("new", "w");
        if (!file || fwrite(&id, sizeof id, 1, file) != 1 || fclose(file) || rename("new", "id")) exit(2);
    }
    while (!(file = fopen("id", "r"))) usleep(2000);
    if (fread(&id, sizeof id, 1, file) != 1 || fclose(file)) exit(2);
    return id;
}

static void wait_for(ncclResult_t state, ncclComm_t comm) {
    while (state == ncclInProgress && usleep(1000) == 0) CHECK(ncclCommGetAsyncError(comm, &state));
    CHECK(state);
}

/* Calls that one rank makes alone, and that must not count. */
static void make_idle_calls(ncclComm_t comm) {
    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    CHECK(ncclGroupStart());
    CHECK(allreduce(7, comm));
    CHECK(ncclGroupSimulateEnd(&estimate));
    if (ncclBcast(data, 1, ncclFloat, size, comm, NULL) != ncclInvalidArgument) exit(2);
    if (ncclSend(NULL, 1, ncclFloat, 0, comm, NULL) != ncclInvalidArgument) exit(2);
    CHECK(ncclGroupStart());
    CHECK(allreduce(8, comm));
    if (ncclBcast(data, 1, ncclFloat, -1, comm, NULL) == ncclSuccess) exit(2);
    if (ncclGroupEnd() == ncclSuccess) exit(2);
}

/* As on a GPU, the caller gets far ahead of the ranks that it waits for. */
static void run_ahead(ncclComm_t comm) {
    CHECK(ncclGroupStart());
    for (int call = 0; call < 200; call++) CHECK(allreduce(100 + call, comm));
    CHECK(ncclGroupEnd());
}

static void print_library(const char* label, void* function) {
    Dl_info found;
    if (rank == 0 && dladdr(function, &found)) printf("%s %s\n", label, basename(found.dli_fname));
}

int main(int argc, char** argv) {
    if (argc != 3) return 2;
    mode = argv[1];
    rank = atoi(getenv("RANK"));
    size = atoi(getenv("WORLD_SIZE"));
    if (is("libraries")) {
        print_library("linked", (void*)ncclCommCount);
        print_library("nccl", dlsym(dlopen("libnccl.so.2", RTLD_NOW), "ncclCommCount"));
        print_library("rccl", dlsym(dlopen("librccl.so.1", RTLD_NOW), "ncclCommCount"));
    }

    ncclUniqueId id = share_id(argv[2]);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = !is("background");
    ncclComm_t world, part;
    if (goes_wrong("init")) hang();
    ncclResult_t state = ncclCommInitRankConfig(&world, size, id, rank, &config);
    wait_for(state, world);
    int device;
    if (is("device")) return ncclCommCuDevice(world, &device) || printf("device %d\n", device) < 0;
    if (goes_wrong("split")) hang();
    CHECK(ncclGroupStart());
    CHECK(ncclCommSplit(world, rank % 2, -rank, &part, NULL));
    wait_for(ncclGroupEnd(), world);
    wait_for(ncclInProgress, part);
    if (goes_wrong("background")) hang();
    wait_for(allreduce(16, part), part);
    if (is("background")) hang();

    if (goes_wrong("idle-calls")) make_idle_calls(world);
    if (goes_wrong("hang")) hang();
    if (is("watchdog")) rank == 1 ? hang() : (void)alarm(4);
    if (is("mismatch") && allreduce(rank == 1 ? 4094 : 4096, world) != ncclSuccess) hang();
    if (is("quiet-mismatch")) _exit(allreduce(rank == 1 ? 4094 : 4096, world) == ncclSuccess);
    if (is("old-mismatch")) {
        ncclGroupStart();
        allreduce(rank == 1 ? 4094 : 4096, world);
        run_ahead(world);
        ncclGroupEnd();
        hang();
    }
    run_ahead(world);

    if (goes_wrong("no-send")) hang();
    CHECK(ncclGroupStart());
    CHECK(ncclSend(data, goes_wrong("long-send") ? 3 : 2, ncclFloat, (rank + 1) % size, world, NULL));
    CHECK(ncclRecv(data + 8, 2, ncclFloat, (rank + size - 1) % size, world, NULL));
    if (ncclGroupEnd() != ncclSuccess || is("long-send")) hang();

    data[0] = rank + 1;
    CHECK(allreduce(1, world));
    if (rank == 0) printf("sum %g\n", data[0]);
    CHECK(ncclCommDestroy(part));
    CHECK(ncclCommDestroy(world));
    return 0;
}
