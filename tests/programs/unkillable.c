/* Preloaded, it makes `sleep` look like another user's process, which cannot be signalled. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

/* Without pidfds, every signal goes through kill(). */
long syscall(long number, long a, long b, long c, long d, long e, long f)
{
    long (*next)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    if (number != SYS_pidfd_open) return next(number, a, b, c, d, e, f);
    errno = ENOSYS;
    return -1;
}

int kill(int pid, int signal)
{
    char path[64], name[32] = "";
    snprintf(path, sizeof path, "/proc/%d/comm", pid);
    FILE *file = fopen(path, "r");
    if (file) {
        fread(name, 1, sizeof name - 1, file);
        fclose(file);
    }
    if (strcmp(name, "sleep\n") != 0) return syscall(SYS_kill, pid, signal, 0, 0, 0, 0);
    errno = EPERM;
    return -1;
}
