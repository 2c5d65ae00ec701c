/* Makes checked calls of many sizes until a file appears, and prints a line for each round.
 *
 *   traffic STOP-FILE
 *
 * In each call, each rank picks among ordinary, registered and ncclMemAlloc's buffers. Between
 * rounds it forks, as data loaders do.
 */
#include <rcx.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "require.h"

#define ROOM (1 << 18)

static unsigned ordinary[2 * ROOM], registered[2 * ROOM], *allocated, *input, *output;
static int rank, ranks;
static ncclComm_t comm;

/* A message that is lost, repeated or out of place gives other numbers. */
static void fill(size_t count, unsigned round)
{
    static unsigned draws;
    unsigned* kinds[] = {ordinary, registered, allocated, allocated};
    input = kinds[(++draws + 100 * rank) * 2654435761u >> 30];
    output = input + ROOM;
    for (size_t i = 0; i < count; i++) input[i] = (unsigned)i * 7 + round * 1000003 + rank;
    memset(output, 0, count * sizeof *output);
}

static void sum(size_t count, unsigned round)
{
    fill(count, round);
    if (round % 2) memcpy(output, input, count * sizeof *input);
    OK(ncclAllReduce(round % 2 ? output : input, output, count, ncclUint32, ncclSum, comm, NULL));
    for (size_t i = 0; i < count; i++)
        REQUIRE(output[i] == (input[i] - rank) * ranks + ranks * (ranks - 1) / 2);
}

static void shift(size_t count, unsigned round)
{
    int before = (rank + ranks - 1) % ranks;
    fill(count, round);
    OK(ncclGroupStart());
    OK(ncclSend(input, count, ncclUint32, (rank + 1) % ranks, comm, NULL));
    OK(ncclRecv(output, count, ncclUint32, before, comm, NULL));
    OK(ncclGroupEnd());
    for (size_t i = 0; i < count; i++) REQUIRE(output[i] == input[i] - rank + before);
}

static void fork_a_child(void)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        ncclCommAbort(comm);
        exit(0);
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

/* Half are large enough to go without a copy. */
static size_t some_count(void) { return rand() % 2 ? rand() % (1 << rand() % 14) : (1 << 14) + rand() % (1 << 16); }

int main(int count, char** arguments)
{
    void* registration;
    REQUIRE(count == 2);
    OK(rcxCommInitWorld(&comm));
    OK(ncclCommUserRank(comm, &rank));
    OK(ncclCommCount(comm, &ranks));
    OK(ncclMemAlloc((void**)&allocated, sizeof ordinary));
    OK(ncclCommRegister(comm, registered, sizeof registered, &registration));
    for (unsigned round = 0, stops = 0; !stops; round++) {
        sum(1 + some_count(), round);
        shift(some_count(), round);
        if (round % 16 == 1) fork_a_child();
        stops = round > 2 && access(arguments[1], F_OK) == 0;
        OK(ncclAllReduce(&stops, &stops, 1, ncclUint32, ncclMax, comm, NULL));
        printf("round %u\n", round);
        fflush(stdout);
    }
    OK(ncclCommDestroy(comm));
    return 0;
}
