/* Runs MSCCL files by handle, on two ranks that one thread drives, and prints what comes out.
 *
 *   own_files COUNT OP FILE [FILE_OF_RANK_1]     without a file: a plain allreduce
 *
 * Built with -DPLUG_IN it is a scheduler, which takes FILE_FOR_PLUG_IN for allreduces of 6 or more.
 */
#include <rcx.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef PLUG_IN

struct question {
    const void* buffers_and_arrays[6];
    size_t count;
    int type, root, peer, op, function, rank, ranks;
    bool scheduled;
    mscclAlgoHandle_t handle;
    uint64_t earlier_calls;
};

static ncclResult_t init(void)
{
    return puts("init") > 0 ? ncclSuccess : ncclSystemError;
}

static ncclResult_t select_algorithm(struct question* it)
{
    printf("asked: function %d, count %zu, op %d, rank %d of %d\n", it->function, it->count, it->op,
           it->rank, it->ranks);
    it->scheduled = it->count >= 6;
    return mscclLoadAlgo(getenv("FILE_FOR_PLUG_IN"), &it->handle, it->rank);
}

static ncclResult_t teardown(void)
{
    return puts("teardown") > 0 ? ncclSuccess : ncclSystemError;
}

const struct {
    const char* name;
    ncclResult_t (*init)(void);
    ncclResult_t (*select)(struct question*);
    ncclResult_t (*teardown)(void);
} mscclScheduler = {"test", init, select_algorithm, teardown};

#else

#define OK(call)            \
    if (call != ncclSuccess) \
    return 1

int main(int argc, char** argv)
{
    size_t count = atol(argv[1]);
    ncclRedOp_t op = atoi(argv[2]);
    ncclComm_t comms[2];
    int* outputs[2];
    OK(ncclCommInitAll(comms, 2, NULL));
    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
        int* input = malloc(count * sizeof *input);
        outputs[rank] = malloc(count * sizeof *input);
        for (size_t i = 0; i < count; i++)
            input[i] = 2 * i + 10000000 * rank, outputs[rank][i] = -1;
        if (argc == 3) {
            OK(ncclAllReduce(input, outputs[rank], count, ncclInt, op, comms[rank], NULL));
            continue;
        }
        mscclAlgoHandle_t file;
        OK(mscclLoadAlgo(argv[argc > 4 ? 3 + rank : 3], &file, rank));
        OK(mscclRunAlgo(input, NULL, NULL, outputs[rank], NULL, NULL, count, ncclInt, 0, 0, op, file,
                        comms[rank], NULL));
        OK(mscclUnloadAlgo(file));
    }
    OK(ncclGroupEnd());
    for (int rank = 0; rank < 2; rank++) {
        for (size_t i = 0; i < count; i++)
            printf("%d%c", outputs[rank][i], i + 1 < count ? ' ' : '\n');
        OK(ncclCommDestroy(comms[rank]));
    }
    return 0;
}

#endif
