/* Does what its arguments say, in order:
 *   rcx       makes a communicator of the job, adds up the ranks and prints "rank R of N: SUM"
 *   fork      starts a child that exits at once
 *   init, mpi, finalize (with -DWITH_MPI)   start MPI, add up the ranks with it, end it
 */
#include <rcx.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

static void check(ncclResult_t result) {
    if (result != ncclSuccess) exit(3);
}

/* Python programs call it too. */
void add_up_ranks(void) {
    ncclComm_t comm;
    int rank, size, sum;
    check(rcxCommInitWorld(&comm));
    check(ncclCommUserRank(comm, &rank));
    check(ncclCommCount(comm, &size));
    check(ncclAllReduce(&rank, &sum, 1, ncclInt, ncclSum, comm, NULL));
    check(ncclCommDestroy(comm));
    printf("rank %d of %d: %d\n", rank, size, sum);
    fflush(stdout);
}

int main(int argc, char** argv) {
    for (int i = 1; i < argc; i++) {
        if (!strcmp(argv[i], "rcx")) {
            add_up_ranks();
        } else if (!strcmp(argv[i], "fork")) {
            if (fork() == 0) exit(0);
            wait(NULL);
#ifdef WITH_MPI
        } else if (!strcmp(argv[i], "init")) {
            MPI_Init(NULL, NULL);
        } else if (!strcmp(argv[i], "mpi")) {
            int rank, size, sum;
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Comm_size(MPI_COMM_WORLD, &size);
            MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("rank %d of %d: %d\n", rank, size, sum);
            fflush(stdout);
        } else if (!strcmp(argv[i], "finalize")) {
            MPI_Finalize();
#endif
        } else {
            return 2;
        }
    }
    return 0;
}
