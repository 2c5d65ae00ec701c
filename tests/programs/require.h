/* Checks that end a test program with the line and the library's last error. Include it after
 * nccl.h or rcx.h, or define LAST_ERROR for another library whose calls return 0. */
#include <stdio.h>
#include <stdlib.h>

#ifndef LAST_ERROR
#define LAST_ERROR ncclGetLastError(NULL)
#endif
#define REQUIRE(condition)                                                          \
    do {                                                                            \
        if (!(condition)) {                                                         \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, LAST_ERROR); \
            exit(1);                                                                \
        }                                                                           \
    } while (0)
#define OK(call) REQUIRE((call) == 0)
