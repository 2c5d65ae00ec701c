/* What two ranks on different hosts may rely on when RDMA uses their buffers.
 *
 *   registered DIRECTORY PART...
 *
 * Each part has a communicator of its own. The ranks signal each other by files in DIRECTORY.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <rcx.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "require.h"

/* A smaller registered buffer is copied. */
#define MEDIUM ((1 << 20) + (300 << 10))
#define LARGE (16 << 20)

static int rank;
static ncclComm_t comm;

static void tell(const char* event) { fclose(fopen(event, "w")); }

static void await(const char* event)
{
    for (int tries = 0; access(event, F_OK) != 0; tries++) REQUIRE(tries < 6000 && usleep(10000) == 0);
}

static char* map(char* address, size_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
    char* start = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    REQUIRE(start != MAP_FAILED);
    return start;
}

static int is_all(const char* start, size_t bytes, char value)
{
    return start[0] == value && !memcmp(start, start + 1, bytes - 1);
}

static ncclResult_t pass(char* start, size_t bytes)
{
    return rank ? ncclRecv(start, bytes, ncclChar, 0, comm, NULL) : ncclSend(start, bytes, ncclChar, 1, comm, NULL);
}

static void pass_checked(char* start, char value)
{
    memset(start, rank ? 0 : value, MEDIUM);
    OK(pass(start, MEDIUM));
    REQUIRE(is_all(start, MEDIUM, value));
}

/* As many small sends as over shared memory return before the first is received. */
static void eager(void)
{
    int message[256] = {0};
    for (int number = 0; number < 64; number++) {
        if (rank == 1) await("sent");
        else message[255] = number;
        OK(pass((char*)message, sizeof message));
        REQUIRE(message[255] == number);
    }
    if (rank == 0) tell("sent");
    OK(ncclCommDestroy(comm));
}

/* An old registration would use the pages that were at the address before. */
static void reuse(void)
{
    void *registration, *allocated;
    char* start = map(NULL, MEDIUM);
    for (char round = 1; round < 7; round++) {
        /* Both ranks, one of them, and neither. */
        int is_registered = round <= 2 || round == 4 + rank;
        if (is_registered) OK(ncclCommRegister(comm, start, MEDIUM, &registration));
        pass_checked(start, round);
        if (is_registered) OK(ncclCommDeregister(comm, registration));
        map(start, MEDIUM);
        OK(ncclMemAlloc(&allocated, MEDIUM));
        pass_checked(allocated, -round);
        OK(ncclMemFree(allocated));
    }

    /* A child gets registered memory like any other, and the parent keeps its pages. */
    int status;
    OK(ncclCommRegister(comm, start + 100, MEDIUM - 100, &registration));
    OK(ncclCommRegister(comm, start, MEDIUM, &registration));
    pass_checked(start, 7);
    pid_t child = fork();
    if (child == 0) {
        await("passed");
        ncclCommAbort(comm);
        _exit(!is_all(start, MEDIUM, 7));
    }
    pass_checked(start, 8);
    tell("passed");
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    pass_checked(start, 9);

    /* The adapter cannot write to this, but can read it. */
    char* constant = memset(map(NULL, MEDIUM), rank ? 0 : 10, MEDIUM);
    REQUIRE(rank == 1 || mprotect(constant, MEDIUM, PROT_READ) == 0);
    OK(ncclCommRegister(comm, constant, MEDIUM, &registration));
    OK(pass(constant, MEDIUM));
    REQUIRE(is_all(constant, MEDIUM, 10));
    OK(ncclCommDestroy(comm));
}

/* The program frees a buffer without deregistering it, and gets the address again. */
static void forgotten(void)
{
    void *registration, *verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
    int (*keep_old_pages)(char*) = dlsym(verbs, "stand_in_keep_old_pages");
    char* start = map(NULL, MEDIUM);
    int pins = 0;
    for (char round = 1; round < 5; round++) {
        if (round % 2) OK(ncclCommRegister(comm, start, MEDIUM, &registration));
        pass_checked(start, round);
        memset(start, round, MEDIUM);
        OK(ncclAllReduce(start, start, MEDIUM, ncclChar, ncclSum, comm, NULL));
        REQUIRE(is_all(start, MEDIUM, 2 * round));
        if (keep_old_pages) {
            /* The adapter has used the buffer itself in both calls. */
            int before = pins;
            pins = keep_old_pages(start);
            REQUIRE(pins >= before + 2);
        }
        map(start, MEDIUM);
    }
    OK(ncclCommDestroy(comm));
}

/* The tests' plug-in moves all of such a buffer's bytes from or into the buffer itself. */
static void plug_in(void)
{
    void *start, *plugin = dlopen(getenv("NCCL_NET_PLUGIN"), RTLD_NOW | RTLD_NOLOAD);
    long (*moved)(char*) = dlsym(plugin, "stand_in_bytes_moved");
    OK(ncclMemAlloc(&start, MEDIUM));
    pass_checked(start, 1);
    OK(pass(start, 64 << 10));
    REQUIRE(moved(start) == MEDIUM + (64 << 10));
    OK(ncclMemFree(start));
    REQUIRE(moved(start) == -1);
    OK(ncclCommDestroy(comm));
}

static void mismatch(void)
{
    void* registration;
    char* start = map(NULL, 2 * MEDIUM);
    OK(ncclCommRegister(comm, start, 2 * MEDIUM, &registration));
    pass_checked(start, 1);
    memset(start, rank ? 2 : 3, 2 * MEDIUM);
    REQUIRE(pass(start, rank ? MEDIUM : 2 * MEDIUM) != ncclSuccess);
    REQUIRE(strstr(ncclGetLastError(comm), "does not match"));
    REQUIRE(rank == 0 || is_all(start, 2 * MEDIUM, 2));
    OK(ncclCommAbort(comm));
}

static void* abort_once_data_arrives(void* start)
{
    while (!*(volatile char*)start) usleep(200);
    OK(ncclCommAbort(comm));
    return NULL;
}

/* On a busy machine, whole messages may pass before the aborting thread runs. */
static void pass_until_failure(char* start)
{
    for (int passed = 0; pass(start, LARGE) == ncclSuccess;) REQUIRE(++passed < 1000);
}

/* The receiver aborts while a message is arriving, and uses the buffer for something else. */
static void aborted(void)
{
    pthread_t thread;
    void* start;
    OK(ncclMemAlloc(&start, LARGE));
    memset(start, !rank, LARGE);
    if (rank == 0) {
        pass_until_failure(start);
        tell("failed");
        OK(ncclCommAbort(comm));
        return;
    }
    REQUIRE(pthread_create(&thread, NULL, abort_once_data_arrives, start) == 0);
    pass_until_failure(start);
    memset(start, 2, LARGE);
    await("failed");
    REQUIRE(pthread_join(thread, NULL) == 0 && is_all(start, LARGE, 2));
}

int main(int count, char** arguments)
{
    REQUIRE(chdir(arguments[1]) == 0);
    for (char** part = arguments + 2; part < arguments + count; part++) {
        OK(rcxCommInitWorld(&comm));
        OK(ncclCommUserRank(comm, &rank));
        if (!strcmp(*part, "eager")) eager();
        else if (!strcmp(*part, "reuse")) reuse();
        else if (!strcmp(*part, "forgotten")) forgotten();
        else if (!strcmp(*part, "plug-in")) plug_in();
        else if (!strcmp(*part, "mismatch")) mismatch();
        else if (!strcmp(*part, "aborted")) aborted();
        else REQUIRE(!"a known part");
    }
    return 0;
}
