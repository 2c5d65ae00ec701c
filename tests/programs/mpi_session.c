/* An MPI program that uses a session and never calls MPI_Init. */
#include <mpi.h>
#include <stdio.h>

static int sum_over(MPI_Group group, const char* tag) {
    int rank, sum;
    MPI_Comm comm;
    MPI_Comm_create_from_group(group, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    MPI_Comm_free(&comm);
    return sum;
}

int main(void) {
    int rank, first = 0;
    MPI_Session session;
    MPI_Group all, rest;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Group_rank(all, &rank);
    MPI_Group_excl(all, 1, &first, &rest);
    int of_rest = rank == first ? -1 : sum_over(rest, "rest");
    printf("rank %d: %d %d\n", rank, of_rest, sum_over(all, "all"));
    MPI_Group_free(&rest);
    MPI_Group_free(&all);
    return MPI_Session_finalize(&session);
}
