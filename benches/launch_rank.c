/* A rank for timing launchers. Every mode starts by printing "rank R pid P".
 *
 *   launch_rank start     nothing more
 *   launch_rank lines N   prints N lines of 100 bytes
 *   launch_rank sum       checks one allreduce first; build it with -DWITH_RCX or -DWITH_MPI
 *   launch_rank idle      the same, and then sleeps for good
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINE = 100, BATCH = 600 };

#if defined WITH_RCX
#include <rcx.h>
static ncclComm_t comm;

static int sum_is_right(int rank) {
    int size, sum;
    return !rcxCommInitWorld(&comm) && !ncclCommCount(comm, &size) &&
           !ncclAllReduce(&rank, &sum, 1, ncclInt, ncclSum, comm, NULL) &&
           sum == size * (size - 1) / 2;
}

static int finish(void) { return ncclCommDestroy(comm); }
#elif defined WITH_MPI
#include <mpi.h>

static int sum_is_right(int rank) {
    int size, sum;
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    return sum == size * (size - 1) / 2;
}

static int finish(void) { return MPI_Finalize(); }
#else
static int sum_is_right(int rank) { return rank < 0; }

static int finish(void) { return 0; }
#endif

static int own_rank(void) {
    const char* names[] = {"RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"};
    for (int i = 0; i < 3; i++) {
        if (getenv(names[i])) return atoi(getenv(names[i]));
    }
    return 0;
}

static void print_lines(long count) {
    static char lines[BATCH][LINE];
    memset(lines, 'x', sizeof lines);
    for (int i = 0; i < BATCH; i++) lines[i][LINE - 1] = '\n';
    for (; count > 0; count -= BATCH) fwrite(lines, LINE, count < BATCH ? count : BATCH, stdout);
}

int main(int argc, char** argv) {
    if (argc < 2) return 2;
    int rank = own_rank(), idles = !strcmp(argv[1], "idle");
    int sums = idles || !strcmp(argv[1], "sum");
    if (sums && !sum_is_right(rank)) return 1;
    printf("rank %d pid %d\n", rank, getpid());
    fflush(stdout);
    if (argc > 2) print_lines(atol(argv[2]));
    while (idles) pause();
    return sums ? finish() : 0;
}
