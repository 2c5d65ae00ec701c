/* A job in which one rank, the victim, goes wrong in a chosen way: misbehave MODE VICTIM */
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <rcx.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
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

/* Each of these is two seconds of work that shows in only one way. */
enum { PIECES = 100, PIECE = 256 << 10, PAUSE = 20000 };

static void write_checkpoint(void) {
    FILE* file = tmpfile();
    for (int piece = 0; piece < PIECES; piece++, usleep(PAUSE))
        if (!file || write(fileno(file), data, sizeof data) < 0) exit(2);
}

static void map_checkpoint(void) {
    FILE* file = tmpfile();
    if (!file || ftruncate(fileno(file), PIECES * PIECE) != 0) exit(2);
    char* map = mmap(NULL, PIECES * PIECE, PROT_WRITE, MAP_SHARED, fileno(file), 0);
    for (int piece = 0; piece < PIECES; piece++, usleep(PAUSE)) memset(map + piece * PIECE, 1, PIECE);
}

static void upload(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    struct sockaddr* named = (struct sockaddr*)&address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, named, length) || listen(listener, 1)) exit(2);
    if (getsockname(listener, named, &length) || connect(client, named, length)) exit(2);
    int server = accept(listener, NULL, NULL);
    for (int piece = 0; piece < PIECES; piece++, usleep(PAUSE)) {
        for (int part = 0; part < 4; part++) {
            send(client, data, sizeof data, 0);
            recv(server, data, sizeof data, MSG_WAITALL);
        }
    }
}

static void evaluate(void) {
    for (int piece = 0; piece < PIECES; piece++, usleep(PAUSE)) puts("batch");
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

static sem_t rung;

static void ring(int unused) {
    (void)unused;
    sem_post(&rung);
}

static void* send_late(void* unused) {
    while (sem_wait(&rung) != 0) continue;
    check(ncclSend(data, 1, ncclFloat, 1, second, NULL));
    return unused;
}

static pthread_t beside(void* (*work)(void*)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL) != 0) exit(2);
    return thread;
}

/* Ranks 0 and 1 wait for each other in different communicators, until a signal wakes a thread of 0. */
static void cross(void) {
    check(rcxCommInitWorld(&second));
    if (rank == 1) {
        check(ncclRecv(data + 1, 1, ncclFloat, 0, second, NULL));
        check(ncclSend(data, 1, ncclFloat, 0, comm, NULL));
        return;
    }
    sem_init(&rung, 0, 0);
    signal(SIGALRM, ring);
    alarm(7);
    pthread_t thread = beside(send_late);
    check(ncclRecv(data + 1, 1, ncclFloat, 1, comm, NULL));
    pthread_join(thread, NULL);
}

enum { LAST_WORDS = 200 << 10 };

static void receive_late(void) {
    static char message[LAST_WORDS];
    struct pollfd input = {.fd = 0, .events = POLLIN};
    check(ncclRecv(message, 1, ncclChar, 1, comm, NULL));
    poll(&input, 1, -1);
    check(ncclRecv(message, sizeof message, ncclChar, 1, comm, NULL));
    printf("received %d\n", message[sizeof message - 1]);
}

/* Rank 1 sends more than the receiver's socket holds, and exits. Rank 0 receives it in an exit
 * handler, once it has input. */
static int last_words(void) {
    static char message[LAST_WORDS] = {[LAST_WORDS - 1] = 7};
    if (rank == 0) return 0;
    check(ncclSend(message, 1, ncclChar, 0, comm, NULL));
    check(ncclSend(message, sizeof message, ncclChar, 0, comm, NULL));
    puts("sent");
    return 0;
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
    if (is("last-words") && rank == 0) atexit(receive_late);
    become_a_witness();
    if (victim_is("exit-before-init")) return 0;
    if (victim_is("hang-before-init")) hang();
    check(rcxCommInitWorld(&comm));
    if (is("exit-after-init")) _exit(3);
    check(allreduce(1));
    check(allreduce(1));
    puts("ready");

    if (is("two-roots")) return ncclBcast(data, 16, ncclFloat, rank, comm, NULL) != ncclSuccess;
    if (is("last-words")) return last_words();
    if (victim_is("hang")) hang();
    if (victim_is("leave")) return 0;
    if (victim_is("shrink")) raise(SIGKILL);
    if (victim_is("checkpoint")) write_checkpoint();
    if (victim_is("mapped-checkpoint")) map_checkpoint();
    if (victim_is("upload")) upload();
    if (victim_is("evaluate")) evaluate();
    if (victim_is("die-slowly")) {
        ncclCommAbort(comm);
        fputs("bad batch\n", stderr);
        usleep(600000);
        return 7;
    }
    if (victim_is("outlive")) hang();
    if (is("shrink") || is("outlive")) go_on_without_the_victim();
    if (is("cross-late")) cross();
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
