/* cpu_bench.c's calls, through MPI, whose errors end the job. */
#include <limits.h>
#include <mpi.h>

static void join(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

static void leave(void)
{
    MPI_Finalize();
}

static void *allocate(size_t bytes)
{
    void *start;
    require(job.type == F32 && job.count <= INT_MAX, "MPI is timed on less than 8 GiB of f32");
    return posix_memalign(&start, 4096, bytes) == 0 ? start : NULL;
}

static void release(void *start)
{
    free(start);
}

static void barrier(void)
{
    MPI_Barrier(MPI_COMM_WORLD);
}

static void call(void)
{
    const void *in = job.op == INPLACE ? MPI_IN_PLACE : job.in;
    if (job.op == ALLREDUCE || job.op == INPLACE)
        MPI_Allreduce(in, job.out, job.block, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else if (job.op == ALLGATHER)
        MPI_Allgather(in, job.block, MPI_FLOAT, job.out, job.block, MPI_FLOAT, MPI_COMM_WORLD);
    else if (job.op == ALLTOALL)
        MPI_Alltoall(in, job.block, MPI_FLOAT, job.out, job.block, MPI_FLOAT, MPI_COMM_WORLD);
    else if (job.op == REDUCE_SCATTER)
        MPI_Reduce_scatter_block(in, job.out, job.block, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else
        MPI_Bcast(job.out, job.block, MPI_FLOAT, 0, MPI_COMM_WORLD);
}
