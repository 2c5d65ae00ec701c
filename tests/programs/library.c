/* Puts the library into one situation, and prints what each rank saw.
 *
 *   library SCENARIO [ARGUMENTS]
 *
 * The program forks its own ranks, so that no launcher ends the job before a rank has reported.
 * RANKS is their number, and HOSTS the number of pretended hosts among which they are dealt.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <rcx.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                  \
    do {                                                                                    \
        if (!(condition)) {                                                                 \
            fprintf(stderr, "rank %d, line %d: %s: %s\n", rank, __LINE__, #condition,       \
                    ncclGetLastError(NULL));                                                \
            exit(1);                                                                        \
        }                                                                                   \
    } while (0)
#define OK(call) REQUIRE((call) == ncclSuccess)
#define ROOM (1 << 20)

static int rank, ranks;
static ncclUniqueId id;
static char** arguments;
/* Every rank starts with the end to write to, and so holds it open while it lives. */
static int lifeline[2];
static float input[ROOM], output[ROOM];

static int setting(const char* name, int otherwise)
{
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void report(ncclResult_t result)
{
    printf("%d: %d %s\n", rank, result, result == ncclSuccess ? "" : ncclGetLastError(NULL));
}

static ncclComm_t join(void)
{
    ncclComm_t comm;
    OK(ncclCommInitRank(&comm, ranks, id, rank));
    return comm;
}

static ncclResult_t sum(ncclComm_t comm, size_t count)
{
    return ncclAllReduce(input, output, count, ncclFloat, ncclSum, comm, NULL);
}

static void checked_sum(ncclComm_t comm, size_t count)
{
    int size;
    OK(ncclCommCount(comm, &size));
    for (size_t i = 0; i < count; i++)
        input[i] = i % 1000, output[i] = -1;
    OK(sum(comm, count));
    for (size_t i = 0; i < count; i++)
        REQUIRE(output[i] == size * (i % 1000));
}

/* Unchecked: news of a later call's failure can overtake it, and the next call repeats that. */
static void warm_up(ncclComm_t comm, size_t count)
{
    sum(comm, count);
}

static ncclResult_t settled(ncclComm_t comm)
{
    ncclResult_t state;
    do
        OK(ncclCommGetAsyncError(comm, &state));
    while (state == ncclInProgress && usleep(200) == 0);
    return state;
}

/* WHAT ODD_COUNT COUNT: in the second call, rank 0 differs from the others. */
static void mismatch(void)
{
    const char* what = rank == 0 ? arguments[0] : "";
    size_t count = atol(arguments[rank == 0 ? 1 : 2]);
    ncclComm_t comm = join();
    warm_up(comm, 3);
    ncclResult_t result;
    if (!strcmp(what, "collective"))
        result = ncclAllGather(input, output, count, ncclFloat, comm, NULL);
    else if (!strcmp(arguments[0], "root"))
        result = ncclBroadcast(input, output, count, ncclFloat, rank == 0 ? 0 : 1, comm, NULL);
    else
        result = ncclAllReduce(input, output, count, strcmp(what, "type") ? ncclFloat : ncclInt,
                               strcmp(what, "op") ? ncclSum : ncclMax, comm, NULL);
    /* A rank that had nobody to hear from finds out in its next call. */
    if (result == ncclSuccess && (count == 0 || !strcmp(arguments[0], "root")))
        result = sum(comm, 3);
    report(result);
    REQUIRE(sum(comm, 3) == result && settled(comm) == result);
    OK(ncclCommDestroy(comm));
}

/* Each of two ranks only sends, in its last call. */
/* CALLS END: rank 1 takes itself for the root of that many broadcasts, and the others rank 0. Then
 * they "finalize", "destroy" or only "exit". */
static void two_roots(void)
{
    ncclComm_t comm = join();
    warm_up(comm, 4);
    ncclResult_t result = ncclSuccess;
    for (int calls = atoi(arguments[0]); calls > 0 && result == ncclSuccess; calls--)
        result = ncclBroadcast(input, output, 4, ncclFloat, rank == 1, comm, NULL);
    if (result == ncclSuccess && !strcmp(arguments[1], "exit"))
        return;
    if (result == ncclSuccess)
        result = strcmp(arguments[1], "destroy") ? ncclCommFinalize(comm) : ncclCommDestroy(comm);
    report(result);
}

/* WHAT ORDER: only rank 0 makes a last call. It ends its communicator "first" or "last". */
static void surplus(void)
{
    ncclComm_t comms[ranks];
    if (rank > 0)
        return;
    /* One thread drives all ranks, so that their order is certain. */
    OK(ncclGroupStart());
    for (int each = 0; each < ranks; each++)
        OK(ncclCommInitRank(&comms[each], ranks, id, each));
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int each = 0; each < ranks; each++)
        OK(ncclBroadcast(input, output + 4 * each, 4, ncclFloat, 0, comms[each], NULL));
    OK(ncclGroupEnd());
    if (!strcmp(arguments[0], "send"))
        OK(ncclSend(input, 4, ncclFloat, ranks / 2, comms[0], NULL));
    else if (!strcmp(arguments[0], "broadcast"))
        OK(ncclBroadcast(input, output, 4, ncclFloat, 0, comms[0], NULL));
    else
        OK(sum(comms[0], 0));
    ncclResult_t result = ncclSuccess;
    for (int turn = 0; turn < ranks && result == ncclSuccess; turn++)
        result = ncclCommDestroy(comms[(turn + !strcmp(arguments[1], "last")) % ranks]);
    report(result);
}

static void uneven_message(void)
{
    ncclComm_t comm = join();
    if (rank == 0)
        OK(ncclSend(input, 5, ncclFloat, 1, comm, NULL));
    report(rank == 0 ? sum(comm, 1) : ncclRecv(output, 6, ncclFloat, 0, comm, NULL));
}

/* HOW: the last rank leaves, and the others call again. */
static void lost(void)
{
    ncclComm_t comm = join();
    warm_up(comm, ROOM);
    if (rank == ranks - 1) {
        pid_t parent = getppid();
        /* A data loader that outlives its rank, until the whole program has ended. */
        if (!strcmp(arguments[0], "forks") && fork() == 0) {
            close(STDOUT_FILENO), close(STDERR_FILENO);
            while (kill(parent, 0) == 0)
                usleep(1000);
            _exit(0);
        }
        if (!strcmp(arguments[0], "aborts"))
            OK(ncclCommAbort(comm));
        _exit(0);
    }
    double start = now();
    report(sum(comm, ROOM));
    REQUIRE(now() - start < 5);

    ncclComm_t rest;
    OK(ncclCommShrink(comm, (int[]){ranks - 1}, 1, &rest, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommDestroy(comm));
    checked_sum(rest, 1000);
    OK(ncclCommDestroy(rest));
}

/* Rank 1 never calls, and stays until it has been told of the failure. */
static void stall(void)
{
    ncclComm_t comm = join();
    ncclResult_t result = rank == 1 ? ncclSuccess : sum(comm, 4);
    while (result == ncclSuccess && usleep(1000) == 0)
        result = settled(comm);
    report(result);
}

static void absent(void)
{
    ncclComm_t comm = (ncclComm_t)1;
    report(ncclCommInitRank(&comm, ranks + 1, id, rank));
    REQUIRE(comm == NULL);
}

/* VARIABLE VALUE: set on the last rank only. */
static void odd_setting(void)
{
    if (rank == ranks - 1)
        setenv(arguments[0], arguments[1], 1);
    ncclComm_t comm;
    report(ncclCommInitRank(&comm, ranks, id, rank));
}

static void* abort_soon(void* comm)
{
    usleep(20000);
    double start = now();
    OK(ncclCommAbort(comm));
    REQUIRE(now() - start < 1);
    return NULL;
}

/* Nobody ever sends what the ranks wait for. */
static void aborted(void)
{
    ncclComm_t comm = join();
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, abort_soon, comm) == 0);
    ncclResult_t result = ncclRecv(output, 1, ncclFloat, (rank + 1) % ranks, comm, NULL);
    pthread_join(thread, NULL);
    REQUIRE(result != ncclSuccess && sum(comm, 1) == ncclInvalidArgument);
}

static float* guarded;
enum { LENT = 16384 };

/* Holds rank 1 in the middle of a call, until rank 0 has given it up and gone. */
static void wait_for_lender(int signal)
{
    char byte;
    if (signal == SIGSEGV && read(lifeline[0], &byte, 1) == 0)
        mprotect(guarded, 2 * LENT * sizeof(float), PROT_READ | PROT_WRITE);
}

static ncclResult_t lend(const float* lent, ncclComm_t comm)
{
    return strcmp(arguments[0], "allgather") == 0
               ? ncclAllGather(lent, guarded, LENT, ncclFloat, comm, NULL)
               : ncclAllReduce(lent, guarded, LENT, ncclFloat, ncclSum, comm, NULL);
}

static void withdrawn_loan(void)
{
    ncclComm_t comm = join();
    float* lent;
    pthread_t thread;
    OK(ncclMemAlloc((void**)&lent, LENT * sizeof(float)));
    guarded = mmap(NULL, 2 * LENT * sizeof(float), PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(lend(lent, comm));
    if (rank == 0) {
        REQUIRE(pthread_create(&thread, NULL, abort_soon, comm) == 0);
    } else {
        close(lifeline[1]);
        signal(SIGSEGV, wait_for_lender);
        mprotect(guarded, 2 * LENT * sizeof(float), PROT_NONE);
    }
    REQUIRE(lend(lent, comm) != ncclSuccess);
    REQUIRE(rank != 0 || pthread_join(thread, NULL) == 0);
}

static void non_blocking(void)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm, part, stuck;
    REQUIRE(ncclCommInitRankConfig(&comm, ranks, id, rank, &config) == ncclInProgress);
    OK(settled(comm));
    input[0] = 2;
    REQUIRE(sum(comm, 1) == ncclInProgress);
    OK(settled(comm));
    REQUIRE(output[0] == 2 * ranks);
    /* PyTorch waits on the parent, and a rank without a colour has nothing else to wait on. */
    for (int time = 0; time < 20; time++) {
        int color = rank == 0 ? NCCL_SPLIT_NOCOLOR : 0, size;
        REQUIRE(ncclCommSplit(comm, color, 0, &part, NULL) == ncclInProgress);
        OK(settled(comm));
        REQUIRE(rank == 0 || (ncclCommCount(part, &size) == ncclSuccess && size == ranks - 1));
        OK(ncclCommDestroy(part));
    }
    REQUIRE(ncclCommSplit(comm, rank % 2, 0, &part, NULL) == ncclInProgress);
    OK(settled(comm));
    REQUIRE(ncclCommFinalize(part) == ncclInProgress);
    OK(settled(part));
    OK(ncclCommDestroy(part));
    OK(ncclCommDestroy(comm));

    OK(ncclGetUniqueId(&id));
    REQUIRE(ncclCommInitRankConfig(&stuck, 2, id, 0, &config) == ncclInProgress);
    REQUIRE(sum(stuck, 1) == ncclInvalidArgument && ncclCommDestroy(stuck) == ncclInvalidArgument);
    OK(ncclCommAbort(stuck));
}

/* One process has both ranks, and rank 1 never takes part. */
static void abandoned(void)
{
    ncclComm_t comms[2], part, alone;
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    for (int is_split = 0; is_split < 2; is_split++) {
        REQUIRE(ncclCommInitAll(comms, 2, NULL) == ncclInProgress);
        OK(settled(comms[0]));
        if (is_split) {
            REQUIRE(ncclCommSplit(comms[0], 0, 0, &part, NULL) == ncclInProgress);
            OK(ncclCommAbort(part));
            report(settled(comms[0]));
        } else {
            REQUIRE(sum(comms[0], 1) == ncclInProgress);
        }
        int flags = NCCL_SHRINK_ABORT;
        REQUIRE(ncclCommShrink(comms[0], (int[]){1}, 1, &alone, NULL, flags) == ncclInProgress);
        OK(settled(alone));
        OK(ncclCommAbort(comms[0]));
        OK(ncclCommAbort(comms[1]));
    }
}

/* Rank 1 revokes, and stays until rank 0 has noticed and shrinks with it. */
static void revoked(void)
{
    ncclComm_t comm = join(), again;
    if (rank == 1)
        OK(ncclCommRevoke(comm, 0));
    else
        report(ncclRecv(output, 1, ncclFloat, 1, comm, NULL));
    OK(ncclCommShrink(comm, NULL, 0, &again, NULL, 0));
    checked_sum(again, 10);
}

/* Rank 1 never takes a message that is larger than its window, so rank 0 must not get to leave. */
static void late_receiver(void)
{
    ncclComm_t comm = join();
    OK(rank == 0 ? ncclSend(input, 1, ncclFloat, 1, comm, NULL)
                 : ncclRecv(output, 1, ncclFloat, 0, comm, NULL));
    if (rank == 0) {
        OK(ncclSend(input, ROOM / 4, ncclFloat, 1, comm, NULL));
        report(ncclCommFinalize(comm));
    } else {
        while (settled(comm) == ncclSuccess)
            usleep(1000);
    }
}

static void shifted_pieces(void)
{
    ncclComm_t comm = join();
    size_t counts[] = {2, 2}, offsets[] = {0, 2}, crowded[] = {0, 1};
    int buffer[5];
    for (int i = 0; i < 4; i++)
        buffer[i] = 100 * rank + i;
    OK(ncclAlltoAllv(buffer, counts, offsets, buffer + 1, counts, offsets, ncclInt, comm, NULL));
    printf("%d %d %d %d\n", buffer[1], buffer[2], buffer[3], buffer[4]);
    REQUIRE(ncclAlltoAllv(input, counts, offsets, output, counts, crowded, ncclInt, comm, NULL) ==
            ncclInvalidArgument);
}

static void forks(void)
{
    ncclComm_t comm = join();
    checked_sum(comm, 1000);
    if (fork() == 0) {
        REQUIRE(output[999] == 999 * ranks && sum(comm, 1) == ncclInvalidUsage);
        OK(ncclCommDestroy(comm));
        OK(ncclCommInitAll(&comm, 1, NULL));
        checked_sum(comm, 10);
        exit(0);
    }
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    checked_sum(comm, ROOM);
    OK(ncclCommDestroy(comm));
}

static volatile sig_atomic_t signals;
static pthread_t main_thread;

static void count_signal(int number)
{
    signals += pthread_equal(pthread_self(), main_thread) ? 1 : -1000000 * number;
}

static void interrupted(void)
{
    main_thread = pthread_self();
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
    ncclComm_t comm = join();
    for (size_t count = 1; count <= ROOM; count *= 4)
        checked_sum(comm, count);
    OK(ncclCommDestroy(comm));
    REQUIRE(signals > 0);
}

/* Rank 0 prints "ready" and waits for a line; before that, no link carries messages. */
static void paused(void)
{
    ncclComm_t comm = join();
    if (rank == 0)
        REQUIRE(puts("ready") > 0 && getchar() == '\n');
    OK(ncclGroupStart());
    OK(ncclSend(&rank, 1, ncclInt, (rank + 1) % ranks, comm, NULL));
    int left = -1;
    OK(ncclRecv(&left, 1, ncclInt, (rank + ranks - 1) % ranks, comm, NULL));
    OK(ncclGroupEnd());
    REQUIRE((left + 1) % ranks == rank);
    checked_sum(comm, ROOM);
    OK(ncclCommDestroy(comm));
}

static int entries(const char* path)
{
    DIR* directory = opendir(path);
    int count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static int shared_mappings(void)
{
    FILE* maps = fopen("/proc/self/maps", "r");
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, "memfd:rcx") != NULL;
    fclose(maps);
    return count;
}

static void make_and_destroy(int times)
{
    for (int time = 0; time < times; time++) {
        ncclComm_t comms[2];
        OK(ncclCommInitAll(comms, 2, NULL));
        OK(ncclGroupStart());
        OK(ncclSend(input, 100, ncclFloat, 1, comms[0], NULL));
        OK(ncclRecv(output, 100, ncclFloat, 0, comms[1], NULL));
        OK(ncclGroupEnd());
        OK(ncclCommDestroy(comms[0]));
        OK(time % 2 ? ncclCommAbort(comms[1]) : ncclCommDestroy(comms[1]));
        if (time % 100 == 0) {
            ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
            config.blocking = 0;
            OK(ncclGetUniqueId(&id));
            REQUIRE(ncclCommInitRankConfig(comms, 2, id, 0, &config) == ncclInProgress);
            OK(ncclCommAbort(comms[0]));
        }
    }
}

/* Threads end just after the call that lets them go. */
static void wait_for_threads(int descriptors)
{
    double start = now();
    while (entries("/proc/self/task") > 3 || entries("/proc/self/fd") > descriptors)
        REQUIRE(now() - start < 30 && usleep(1000) == 0);
}

static void leaks(void)
{
    int descriptors = entries("/proc/self/fd");
    mallopt(M_ARENA_MAX, 1);
    make_and_destroy(20);
    wait_for_threads(descriptors);
    size_t before = mallinfo2().uordblks;
    make_and_destroy(1000);
    wait_for_threads(descriptors);
    REQUIRE(shared_mappings() == 0);
    printf("%ld\n", (long)(mallinfo2().uordblks - before));
}

/* IDs that wait to be used share a thread and its descriptors, and each stays good. */
static void unused_ids(void)
{
    ncclUniqueId first, other;
    ncclComm_t comm;
    OK(ncclGetUniqueId(&first));
    int threads = entries("/proc/self/task"), descriptors = entries("/proc/self/fd");
    for (int made = 0; made < 300; made++)
        OK(ncclGetUniqueId(&other));
    REQUIRE(entries("/proc/self/task") == threads && entries("/proc/self/fd") == descriptors);
    OK(ncclCommInitRank(&comm, 1, other, 0));
    OK(ncclCommDestroy(comm));
    OK(ncclCommInitRank(&comm, 1, first, 0));
    OK(ncclCommDestroy(comm));
}

static long resident_kilobytes(void)
{
    long pages = 0;
    FILE* file = fopen("/proc/self/statm", "r");
    REQUIRE(fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * (sysconf(_SC_PAGESIZE) / 1024);
}

/* Prints the kilobytes that a communicator adds, after calls that fill every buffer. */
static void footprint(void)
{
    memset(input, 0, sizeof input);
    memset(output, 0, sizeof output);
    long before = resident_kilobytes();
    ncclComm_t comm = join();
    size_t share = ROOM / ranks, counts[ranks], offsets[ranks];
    for (int peer = 0; peer < ranks; peer++)
        counts[peer] = share, offsets[peer] = peer * share;
    for (int time = 0; time < 3; time++) {
        OK(ncclAlltoAllv(input, counts, offsets, output, counts, offsets, ncclFloat, comm, NULL));
        OK(sum(comm, ROOM - 1));
        OK(ncclAllGather(input, output, share, ncclFloat, comm, NULL));
        OK(ncclAlltoAll(input, output, share, ncclFloat, comm, NULL));
        OK(ncclGroupStart());
        for (int peer = 0; peer < ranks; peer++) {
            OK(ncclSend(input + peer * share, share, ncclFloat, peer, comm, NULL));
            OK(ncclRecv(output + peer * share, share, ncclFloat, peer, comm, NULL));
        }
        OK(ncclGroupEnd());
    }
    printf("%ld\n", resident_kilobytes() - before);
}

static void bad_arguments(void)
{
    ncclComm_t comm = join(), other;
    int number;
    ncclRedOp_t op;
    ncclConfig_t blank = {0};
    report(sum(NULL, 1));
    report(ncclAllReduce(NULL, output, 1, ncclFloat, ncclSum, comm, NULL));
    report(ncclAllReduce(input, input + 1, 2, ncclFloat, ncclSum, comm, NULL));
    report(sum(comm, -1));
    report(ncclAllReduce(input, output, 1, ncclNumTypes, ncclSum, comm, NULL));
    report(ncclAllReduce(input, output, 1, ncclFloat, ncclNumOps, comm, NULL));
    report(ncclBroadcast(input, output, 1, ncclFloat, -1, comm, NULL));
    report(ncclSend(input, 1, ncclFloat, 1, comm, NULL));
    report(ncclSend(input, 1, ncclFloat, 0, comm, NULL));
    report(ncclGroupEnd());
    report(ncclCommInitRank(&other, 2, id, 2));
    report(ncclCommInitRank(&other, 1, (ncclUniqueId){{0}}, 0));
    report(ncclCommInitRankConfig(&other, 1, id, 0, &blank));
    report(ncclMemFree(input));
    OK(ncclRedOpCreatePreMulSum(&op, &(float){3}, ncclFloat, ncclScalarHostImmediate, comm));
    report(ncclAllReduce(input, output, 1, ncclInt, op, comm, NULL));
    extern ncclResult_t ncclDevCommCreate(ncclComm_t, void*, void*);
    report(ncclDevCommCreate(comm, NULL, NULL));

    /* An error cancels its group, however deeply that is nested. */
    input[0] = 1, output[0] = 0;
    OK(ncclGroupStart());
    OK(ncclGroupStart());
    OK(sum(comm, 1));
    REQUIRE(sum(NULL, 1) == ncclInvalidArgument);
    OK(ncclGroupEnd());
    REQUIRE(ncclGroupEnd() == ncclInvalidArgument && output[0] == 0);

    /* An op is copied when a call is made, and a lone rank still scales. */
    OK(ncclGroupStart());
    OK(ncclAllReduce(input, output, 1, ncclFloat, op, comm, NULL));
    OK(ncclRedOpDestroy(op, comm));
    OK(ncclGroupEnd());
    REQUIRE(output[0] == 3);

    OK(ncclGetVersion(&number));
    REQUIRE(number == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
    OK(ncclCommDestroy(NULL));
    OK(ncclCommDestroy(comm));
    report(ncclCommCount(comm, &number));
}

/* The rest of a communicator's life. */
static void lifecycle(void)
{
    ncclUniqueId ids[2] = {id};
    ncclComm_t comm, parts[2];
    OK(ncclGetUniqueId(&ids[1]));
    OK(ncclCommInitRankScalable(&comm, ranks, rank, 2, ids, NULL));
    OK(ncclGroupStart());
    OK(ncclCommSplit(comm, 7, -rank, &parts[0], NULL));
    OK(ncclCommSplit(comm, rank == 0 ? NCCL_SPLIT_NOCOLOR : 0, 0, &parts[1], NULL));
    OK(ncclGroupEnd());
    int reversed;
    OK(ncclCommUserRank(parts[0], &reversed));
    REQUIRE(reversed == ranks - 1 - rank && (parts[1] == NULL) == (rank == 0));

    ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    OK(sum(comm, ROOM));
    OK(ncclGroupSimulateEnd(&simulation));
    REQUIRE(simulation.estimatedTime > 0);

    int* buffer;
    void* registration;
    ncclWindow_t window;
    OK(ncclMemAlloc((void**)&buffer, ranks * sizeof *buffer));
    OK(ncclCommRegister(comm, buffer, sizeof *buffer, &registration));
    OK(ncclCommWindowRegister(comm, buffer, sizeof *buffer, &window, NCCL_WIN_DEFAULT));
    OK(ncclAllGather(&rank, buffer, 1, ncclInt, parts[0], NULL));
    REQUIRE(buffer[0] == ranks - 1 && buffer[ranks - 1] == 0);
    void* in_window;
    OK(ncclWinGetUserPtr(comm, window, &in_window));
    REQUIRE(in_window == buffer);
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclCommDeregister(comm, registration));
    REQUIRE(ncclCommDeregister(comm, registration) == ncclInvalidArgument);
    OK(ncclMemFree(buffer));

    OK(ncclCommFinalize(comm));
    OK(ncclCommDestroy(comm));
    for (int part = 0; part < 2; part++) {
        if (parts[part])
            checked_sum(parts[part], 5000);
        OK(ncclCommDestroy(parts[part]));
    }
}

#define SCENARIO(name) {#name, name}
static const struct {
    const char* name;
    void (*run)(void);
} SCENARIOS[] = {
    SCENARIO(mismatch), SCENARIO(two_roots),    SCENARIO(uneven_message), SCENARIO(lost),
    SCENARIO(stall),    SCENARIO(absent),       SCENARIO(odd_setting),    SCENARIO(aborted),
    SCENARIO(forks),    SCENARIO(non_blocking), SCENARIO(interrupted),    SCENARIO(paused),
    SCENARIO(leaks),    SCENARIO(footprint),    SCENARIO(bad_arguments),  SCENARIO(lifecycle),
    SCENARIO(revoked),  SCENARIO(abandoned),    SCENARIO(shifted_pieces), SCENARIO(late_receiver),
    SCENARIO(surplus), SCENARIO(withdrawn_loan), SCENARIO(unused_ids),
};

int main(int argc, char** argv)
{
    size_t index = 0;
    while (argc < 2 || strcmp(argv[1], SCENARIOS[index].name))
        REQUIRE(++index < sizeof SCENARIOS / sizeof *SCENARIOS);
    arguments = argv + 2;
    ranks = setting("RANKS", 1);
    setvbuf(stdout, NULL, _IOLBF, 0);
    OK(ncclGetUniqueId(&id));
    REQUIRE(pipe(lifeline) == 0);
    for (rank = 0; rank < ranks; rank++) {
        if (fork() == 0) {
            char host[16];
            snprintf(host, sizeof host, "%d", rank * setting("HOSTS", 1) / ranks);
            setenv("RCX_HOST_ID", host, 1);
            SCENARIOS[index].run();
            return 0;
        }
    }
    close(lifeline[1]);
    int failed = 0;
    for (int status; wait(&status) > 0;)
        if (status != 0)
            failed = WEXITSTATUS(status) == 124 ? 124 : 1;
    return failed;
}
