/* A job in which one rank, the victim, goes wrong in a chosen way: misbehave MODE VICTIM */
#include <fcntl.h>
#include <pthread.h>
#include <rcx.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char* mode;
static int rank, size, victim;
static ncclComm_t comm, second;
static float data[4096];
static char term_note[4096];

static int is(const char* name) { return strcmp(mode, name) == 0; }

static int victim_is(const char* name) { return rank == victim && is(name); }

static __attribute__((noinline)) void hang(void) {
    for (;;) pause();
}

static void check(ncclResult_t result) {
    if (result == ncclSuccess) return;
    if (*term_note) hang();
    exit(1);
}

static void note_term(int number) {
    creat(term_note, 0600);
    _exit(128 + number);
}

/* With TERM_NOTES set, an even rank outlives its errors, and makes a file there when TERM comes. */
static void become_a_witness(void) {
    const char* directory = getenv("TERM_NOTES");
    if (!directory || rank % 2 != 0) return;
    snprintf(term_note, sizeof term_note, "%s/%d", directory, rank);
    signal(SIGTERM, note_term);
}

static ncclResult_t allreduce(size_t count) {
    return ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, NULL);
}

/* Like a data loader's. One of them leaves the rank's session. */
static void start_workers(void) {
    for (int worker = 0; worker < 2; worker++) {
        if (fork() != 0) continue;
        if (worker == 1) setsid();
        hang();
    }
}

static void write_checkpoint(void) {
    FILE* file = tmpfile();
    for (int piece = 0; piece < 100; piece++) {
        if (!file || write(fileno(file), data, sizeof data) < 0) exit(2);
        usleep(20000);
    }
}

static void pass_around(void) {
    check(ncclGroupStart());
    check(ncclSend(data, 1, ncclFloat, (rank + 1) % size, comm, NULL));
    check(ncclRecv(data + 1, 1, ncclFloat, (rank + size - 1) % size, comm, NULL));
    check(ncclGroupEnd());
}

static void go_on_without_the_victim(void) {
    if (allreduce(1) == ncclSuccess) exit(2);
    check(ncclCommShrink(comm, &victim, 1, &comm, NULL, NCCL_SHRINK_ABORT));
    data[0] = 1;
    check(allreduce(1));
    printf("survivors %g\n", data[0]);
    exit(0);
}

static void* keep_busy(void* unused) {
    for (;;) usleep(10000);
    return unused;
}

static void* join_main(void* main_thread) {
    pthread_join((pthread_t)main_thread, NULL);
    return NULL;
}

static void* send_late(void* unused) {
    sleep(6);
    check(ncclSend(data, 1, ncclFloat, 1, second, NULL));
    return unused;
}

static pthread_t beside(void* (*work)(void*)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, (void*)pthread_self()) != 0) exit(2);
    return thread;
}

/* Ranks 0 and 1 wait for each other in different communicators, unless a thread of 0 steps in. */
static void cross(void) {
    check(rcxCommInitWorld(&second));
    pthread_t thread = beside(victim_is("cross-late") ? send_late : join_main);
    check(ncclRecv(data + 1, 1, ncclFloat, 1 - rank, rank ? second : comm, NULL));
    if (rank == 1) check(ncclSend(data, 1, ncclFloat, 0, comm, NULL));
    if (rank == 0) pthread_join(thread, NULL);
}

int main(int argc, char** argv) {
    if (argc != 3) return 2;
    mode = argv[1];
    victim = atoi(argv[2]);
    rank = atoi(getenv("RCX_RANK"));
    size = atoi(getenv("RCX_SIZE"));
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("rank %d pid %d\n", rank, getpid());

    if (is("loop")) start_workers();
    become_a_witness();
    if (victim_is("exit-before-init")) return 0;
    if (victim_is("hang-before-init")) hang();
    check(rcxCommInitWorld(&comm));
    if (is("exit-after-init")) _exit(3);
    check(allreduce(1));
    check(allreduce(1));
    puts("ready");

    if (victim_is("hang")) hang();
    if (victim_is("leave")) return 0;
    if (victim_is("shrink")) raise(SIGKILL);
    if (victim_is("checkpoint")) write_checkpoint();
    if (victim_is("die-slowly")) {
        ncclCommAbort(comm);
        fputs("bad batch\n", stderr);
        usleep(600000);
        return 7;
    }
    if (victim_is("outlive")) hang();
    if (is("shrink") || is("outlive")) go_on_without_the_victim();
    if (is("cross") || is("cross-late")) cross();
    if (is("busy-deadlock")) beside(keep_busy);
    if (is("deadlock") || is("busy-deadlock"))
        check(ncclRecv(data, 1, ncclFloat, (rank + 1) % size, comm, NULL));
    if (is("mismatch")) {
        allreduce(rank == victim ? 4096 : 4094);
        hang();
    }
    while (is("loop")) {
        check(allreduce(4096));
        usleep(5000);
    }
    check(allreduce(4096));
    pass_around();
    check(ncclCommDestroy(comm));
    return 0;
}
