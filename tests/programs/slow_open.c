// A preloaded stand-in for a file system that hangs. The first open of a file named $SLOW_FILE takes
// five seconds, and leaves the file LIBRARY.$SLOW_FILE to show that it did.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    const char *slow = getenv("SLOW_FILE");
    if (slow && strcmp(basename(path), slow) == 0) {
        char mark[4096];
        snprintf(mark, sizeof mark, "%s.%s", getenv("LD_PRELOAD"), slow);
        int made = openat(AT_FDCWD, mark, O_CREAT | O_EXCL | O_WRONLY, 0600);
        if (made >= 0) close(made), sleep(5);
    }
    return openat(AT_FDCWD, path, flags, mode);
}
