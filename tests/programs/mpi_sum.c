/* An ordinary MPI program. With the argument "abort", "desert" or "misaddress", rank 1 does that.
 * With "sockets", each rank prints how many share its socket. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char** argv) {
    int rank, size, neighbours, sum, known, *program;
    char host[256] = "";
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &program, &known);
    if (rank == 1 && argc > 1 && !strcmp(argv[1], "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
    if (rank == 1 && argc > 1 && !strcmp(argv[1], "desert")) _exit(0);
    if (rank == 1 && argc > 1 && !strcmp(argv[1], "misaddress"))
        MPI_Send(&rank, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
#ifdef OPEN_MPI
    if (argc > 1 && !strcmp(argv[1], "sockets")) {
        MPI_Comm_split_type(MPI_COMM_WORLD, OMPI_COMM_TYPE_SOCKET, 0, MPI_INFO_NULL, &node);
        MPI_Comm_size(node, &neighbours);
        printf("%d\n", neighbours);
        return MPI_Finalize();
    }
#endif
    if (argc > 1) pause();

    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host - 1);
    printf("rank %d of %d, program %d, sum %d, %d on %s\n", rank, size, known ? *program : -1, sum,
           neighbours, host);
    return MPI_Finalize();
}
