/* Spins while a child sends it queued signals, and says whether it got them all. It runs until a
 * file named "enough" appears. */
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile long* counts;
enum { SENT, RECEIVED, IS_OVER };

static void count(int unused) {
    (void)unused;
    counts[RECEIVED]++;
}

int main(void) {
    counts = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    signal(SIGRTMIN, count);
    if (fork() == 0) {
        for (; access("enough", F_OK) != 0; usleep(50))
            counts[SENT] += sigqueue(getppid(), SIGRTMIN, (union sigval){0}) == 0;
        counts[IS_OVER] = 1;
        return 0;
    }
    puts("ready");
    fflush(stdout);
    while (!counts[IS_OVER]) continue;
    wait(NULL);
    printf("%ld lost\n", counts[SENT] - counts[RECEIVED]);
    return 0;
}
