// A silent rank that takes a short write or EINTR for a failure. It spends most of its time running
// inside such calls, and exits with 0 after SECONDS or once there is a file "enough". With "awaited",
// rank 0 waits for the others in an allreduce meanwhile.
//
// usage: no_retries SECONDS [awaited]
#define _GNU_SOURCE
#include <rcx.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static char buffer[8 << 20];

int main(int argc, char** argv) {
    int ends[2], rank = atoi(getenv("RANK"));
    if (argc < 2 || (rank % 2 ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends))) return 2;
    if (fork() == 0) {
        close(ends[1]);
        while (read(ends[0], buffer, sizeof buffer) > 0) {}
        return 0;
    }
    ncclComm_t comm = NULL;
    if (argc > 2 && rcxCommInitWorld(&comm) != ncclSuccess) return 2;
    int events = epoll_create1(0), seconds = comm && rank == 0 ? 0 : atoi(argv[1]);
    for (time_t end = time(NULL) + seconds; time(NULL) < end && access("enough", F_OK) != 0;) {
        ssize_t written = rank % 2 ? send(ends[1], buffer, sizeof buffer, 0)
                                   : write(ends[1], buffer, sizeof buffer);
        if (written != sizeof buffer) return printf("wrote %zd bytes\n", written), 1;
        struct epoll_event event;
        if (epoll_wait(events, &event, 1, 1) < 0) return perror("epoll_wait"), 1;
    }
    return comm && (ncclAllReduce(&rank, &rank, 1, ncclInt, ncclSum, comm, NULL) || ncclCommDestroy(comm));
}
