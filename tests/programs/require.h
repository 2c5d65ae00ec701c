/* Checks that end a test program with the line and the library's last error. Include it after
 * nccl.h or rcx.h. */
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition)                                                                      \
    do {                                                                                        \
        if (!(condition)) {                                                                     \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, ncclGetLastError(NULL)); \
            exit(1);                                                                            \
        }                                                                                       \
    } while (0)
#define OK(call) REQUIRE((call) == ncclSuccess)
