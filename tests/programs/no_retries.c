// A silent rank that takes a short write or EINTR for a failure. It spends most of its time running
// inside such calls, and exits with 0 after SECONDS.
//
// usage: no_retries SECONDS
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

static char buffer[8 << 20];

int main(int argc, char** argv) {
    int ends[2], rank = atoi(getenv("RANK"));
    if (argc != 2 || (rank % 2 ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends))) return 2;
    if (fork() == 0) {
        close(ends[1]);
        while (read(ends[0], buffer, sizeof buffer) > 0) {}
        return 0;
    }
    int events = epoll_create1(0);
    for (time_t end = time(NULL) + atoi(argv[1]); time(NULL) < end;) {
        ssize_t written = rank % 2 ? send(ends[1], buffer, sizeof buffer, 0)
                                   : write(ends[1], buffer, sizeof buffer);
        if (written != sizeof buffer) return printf("wrote %zd bytes\n", written), 1;
        struct epoll_event event;
        if (epoll_wait(events, &event, 1, 1) < 0) return perror("epoll_wait"), 1;
    }
}
