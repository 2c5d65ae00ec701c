/* A silent MPI job in which one rank, the victim, misbehaves: mpi_trouble MODE VICTIM STEP
 * The modes checkpoint, evaluate and uneven are healthy, and the job then ends by itself. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { SECONDS = 4 };

static void in_sleep(void) { sleep(1000); }

static void in_poll(void) {
    while (access("never", F_OK) != 0) usleep(500000);
}

static void in_spin(void) {
    static volatile int is_ready;
    while (!is_ready) continue;
}

/* A stop through ptrace would make this call fail. */
static void in_epoll(void) {
    struct epoll_event event;
    epoll_wait(epoll_create1(0), &event, 1, -1);
    abort();
}

static void in_stop(void) { raise(SIGSTOP); }

static void linger(void) { usleep(1500000); }

static void in_fail(void) {
    fputs("bad batch\n", stderr);
    atexit(linger);
    exit(7);
}

static void in_crash(void) { raise(SIGKILL); }

static void in_checkpoint(void) {
    static char piece[1 << 16];
    FILE* file = tmpfile();
    for (time_t end = time(NULL) + SECONDS; time(NULL) < end; usleep(20000))
        if (!file || write(fileno(file), piece, sizeof piece) < 0) exit(2);
}

static void in_evaluate(void) {
    volatile double sum = 0;
    for (time_t end = time(NULL) + SECONDS; time(NULL) < end;)
        for (int term = 1; term < 1000000; term++) sum += 1.0 / term;
    (void)sum;
}

static void in_uneven(void) { usleep(100000); }

static const struct {
    const char* name;
    void (*act)(void);
} MODES[] = {
    {"sleep", in_sleep}, {"poll", in_poll},   {"spin", in_spin},
    {"epoll", in_epoll}, {"stop", in_stop},   {"fail", in_fail},
    {"crash", in_crash}, {"uneven", in_uneven}, {"checkpoint", in_checkpoint},
    {"evaluate", in_evaluate},
};

int main(int argc, char** argv) {
    int rank, one = 1, sum;
    size_t mode = 0;
    while (strcmp(MODES[mode].name, argv[1]) != 0) mode++;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 10 * SECONDS; step++) {
        if (rank == atoi(argv[2]) && (step == atoi(argv[3]) || MODES[mode].act == in_uneven))
            MODES[mode].act();
        MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
