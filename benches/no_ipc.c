/* Preloaded, it makes CUDA say that it cannot share GPU memory between processes.
 *
 * Ranks that share a GPU ignore NCCL_P2P_DISABLE in NCCL, since their distance is none. With this and
 * NCCL_CUMEM_ENABLE=0, they go through host memory as they would on GPUs without peer access.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

enum { NOT_SUPPORTED = 801 };

static int (*driver_lookup)(const char *, void **, int, unsigned long long, void *);

static int refuse(void)
{
    return NOT_SUPPORTED;
}

/* CUDA's runtime finds all of the driver's functions through this one. */
static int lookup(const char *name, void **function, int version, unsigned long long flags,
                  void *found)
{
    int status = driver_lookup(name, function, version, flags, found);
    if (strcmp(name, "cuIpcGetMemHandle") == 0)
        *function = refuse;
    if (strcmp(name, "cuGetProcAddress") == 0 && version >= 12000)
        *function = lookup;
    return status;
}

void *dlsym(void *library, const char *name)
{
    void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    void *function = real(library, name);
    if (!function || strcmp(name, "cuGetProcAddress_v2") != 0)
        return function;
    driver_lookup = function;
    return lookup;
}
