/* A net plug-in over Unix sockets that is strict about NCCL's rules, and as awkward as they allow.
 *
 * Build it with -DVERSION=8 to 12. It aborts when a rule is broken. It often answers "later", moves
 * data only inside test, and ends a send only after the receiver has taken it. PLUGIN_FAULT makes
 * it fail in init, refuse to connect, or corrupt what it receives, everywhere or in a dma-buf.
 *
 * PLUGIN_MEMORY gives its ptrSupport, for the stand-in driver's memory. What it receives there
 * appears only once a flush has ended. PLUGIN_FORCES_FLUSH sets that property.
 *
 * A connection may be closed with open requests only if its peer has gone, or with PLUGIN_ABANDONS.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define RULE(condition)                                                  \
    do {                                                                 \
        if (!(condition)) {                                              \
            fprintf(stderr, "a rule is broken: %s\n", #condition); \
            abort();                                                     \
        }                                                                \
    } while (0)
#define MOST_OPEN 32
#define SYSTEM_ERROR 2

#if VERSION == 8
typedef int Size;
#else
typedef size_t Size;
#endif
#if VERSION >= 10
#define FROM_V10(...) __VA_ARGS__,
#else
#define FROM_V10(...)
#endif
#if VERSION >= 11
#define CONTEXT void *context,
#define CHECK_CONTEXT RULE(context == &logger)
#else
#define CONTEXT
#define CHECK_CONTEXT
#endif

typedef void (*Logger)(int level, unsigned long flags, const char* file, int line, const char* format, ...);
typedef struct {
    char *name, *pci_path;
    uint64_t guid;
    int pointers, is_global;
#if VERSION >= 9
    int forces_flush;
#endif
    int speed, port;
    float latency;
    int most_comms, most_receives, device_type, device_version;
} Properties;
typedef struct {
    struct sockaddr address;
    socklen_t length;
    int calls;
    void* first_seen_at;
} Handle;
typedef struct Comm Comm;
typedef struct Region Region;
struct Region {
    Comm* comm;
    Region* next;
    char *start, *end;
    /* Of GPU memory: where the plug-in reaches it, and what waits for a flush. */
    char *window, *unflushed;
    /* The inode of its dma-buf, or 0. */
    ino_t dma_buf;
    int requests;
    long moved;
};
typedef struct {
    Comm* comm;
    char* data;
    int room, size;
    /* Of the size and the data together. */
    size_t moved;
    Region* region;
    int is_flush;
} Request;
struct Comm {
    int socket, is_send;
    atomic_int regions;
    int flushes, is_abandoned;
    unsigned long made, moved, acknowledged, ended;
    Request requests[MOST_OPEN];
};

static Logger logger;
static atomic_int has_ended, is_holding, has_held;
static Region* all_regions;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* Takes long, as a real one's destructors may. */
static void end(void)
{
    has_ended = 1;
    usleep(120000);
}

static int has_fault(const char* name)
{
    return getenv("PLUGIN_FAULT") && !strcmp(getenv("PLUGIN_FAULT"), name);
}

/* aws-ofi-nccl allocates on the calling thread's GPU, in a process that uses CUDA. */
static int lacks_gpu_context(void)
{
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *context = NULL;
    int (*current)(void**) = cuda ? dlsym(cuda, "cuCtxGetCurrent") : NULL;
    return current && current(&context) == 0 && !context;
}

static int is_later(void)
{
    static atomic_uint calls;
    return calls++ * 2654435761u >> 30 == 0;
}

#if VERSION >= 11
static int init(void** context, uint64_t id, int* traffic_class, Logger log, void* profile)
#elif VERSION == 10
static int init(Logger log, void* profile)
#else
static int init(Logger log)
#endif
{
    RULE(!logger);
    logger = log;
    atexit(end);
#if VERSION >= 11
    RULE(*traffic_class == -1);
    *context = &logger;
#endif
    log(3, 0, __FILE__, __LINE__, "%.1f Gb/s on %s", 1.5, "a float's far side");
    if (!has_fault("init")) return 0;
    log(2, 0, __FILE__, __LINE__, "no %s among %d of %zu %s", "provider", 3, (size_t)4, "devices");
    return SYSTEM_ERROR;
}

static int devices(int* count)
{
    RULE(logger);
    *count = 2;
    return 0;
}

static int get_properties(int device, Properties* properties)
{
    *properties = (Properties){.name = device ? "nic1" : "nic0", .port = 1, .latency = 1,
                               .most_comms = 1000, .most_receives = 1, .device_version = 7};
    properties->pointers = getenv("PLUGIN_MEMORY") ? atoi(getenv("PLUGIN_MEMORY")) : 1;
#if VERSION >= 9
    properties->forces_flush = !!getenv("PLUGIN_FORCES_FLUSH");
#endif
    return 0;
}

static int listen_(CONTEXT int device, Handle* handle, void** listener)
{
    CHECK_CONTEXT;
    RULE(device == 0 || device == 1);
    RULE(!lacks_gpu_context());
    int file = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    memset(handle, 0, 128);
    handle->address.sa_family = AF_UNIX;
    handle->length = sizeof handle->address;
    /* The kernel chooses a short abstract name. */
    RULE(!bind(file, &handle->address, sizeof(sa_family_t)) && !listen(file, 1));
    getsockname(file, &handle->address, &handle->length);
    *listener = (void*)(intptr_t)file;
    return 0;
}

static Comm* new_comm(int file, int is_send)
{
    Comm* comm = calloc(1, sizeof *comm);
    comm->socket = file;
    comm->is_send = is_send;
    return comm;
}

#if VERSION == 10
static int connect_(int device, int* traffic_class, Handle* handle, Comm** comm, void** on_gpu)
#else
static int connect_(CONTEXT int device, Handle* handle, Comm** comm, void** on_gpu)
#endif
{
    CHECK_CONTEXT;
    RULE((device == 0 || device == 1) && on_gpu);
    if (has_fault("connect")) return SYSTEM_ERROR;
    if (!handle->calls++) handle->first_seen_at = handle;
    RULE(handle->first_seen_at == handle);
    *comm = NULL;
    if (handle->calls < 2000) return 0;
    int file = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (connect(file, &handle->address, handle->length)) return close(file), SYSTEM_ERROR;
    *comm = new_comm(file, 1);
    return 0;
}

static int accept_(void* listener, Comm** comm, void** on_gpu)
{
    RULE(on_gpu);
    int file = is_later() ? -1 : accept4((intptr_t)listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    *comm = file < 0 ? NULL : new_comm(file, 0);
    return 0;
}

static int offers(int kind) { return getenv("PLUGIN_MEMORY") && atoi(getenv("PLUGIN_MEMORY")) & kind; }

static int add_region(Comm* comm, char* data, size_t size, char* window, ino_t dma_buf, Region** region)
{
    RULE((uintptr_t)data % 4096 == 0 && !comm->is_abandoned);
    *region = malloc(sizeof **region);
    pthread_mutex_lock(&mutex);
    /* Real plug-ins cache registrations by address, and would return that of the freed memory. */
    for (Region* it = all_regions; it && dma_buf; it = it->next)
        RULE(it->dma_buf == dma_buf || it->end <= data || data + size <= it->start);
    **region = (Region){comm, all_regions, data, data + size, window, window ? malloc(size) : NULL, dma_buf};
    all_regions = *region;
    comm->regions++;
    return pthread_mutex_unlock(&mutex);
}

static int register_(Comm* comm, char* data, size_t size, int type, Region** region)
{
    if (type == 1) return add_region(comm, data, size, NULL, 0, region);
    char* (*pin)(char*) = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "stand_in_pin_for_adapter");
    RULE(type == 2 && offers(2) && pin(data) && !lacks_gpu_context());
    return add_region(comm, data, size, pin(data), 0, region);
}

static int register_dma_buf(Comm* comm, char* data, size_t size, int type, uint64_t offset, int file, Region** region)
{
    char* window = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    struct stat status;
    RULE(type == 2 && offers(4) && window != MAP_FAILED && !fstat(file, &status));
    return add_region(comm, data, size, window, status.st_ino, region);
}

static int deregister(Comm* comm, Region* region)
{
    struct pollfd peer = {comm->socket, POLLRDHUP};
    RULE(region->comm == comm && (!region->requests || getenv("PLUGIN_ABANDONS") || poll(&peer, 1, 0) == 1));
    if (region->requests) comm->is_abandoned = 1;
    pthread_mutex_lock(&mutex);
    Region** link = &all_regions;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    comm->regions--;
    free(region->unflushed), free(region);
    return pthread_mutex_unlock(&mutex);
}

/* Of the present registrations of the memory at `address`, or -1 if there is none. */
long stand_in_bytes_moved(char* address)
{
    long bytes = -1;
    pthread_mutex_lock(&mutex);
    for (Region* it = all_regions; it; it = it->next) {
        if (it->start <= address && address < it->end) bytes = (bytes < 0 ? 0 : bytes) + it->moved;
    }
    return pthread_mutex_unlock(&mutex), bytes;
}

/* Holds the process's sends from a GPU back, or lets them go. Returns whether it has held any. */
int stand_in_hold_gpu_data(int holds)
{
    is_holding = holds;
    return has_held;
}

static int start(Comm* comm, char* data, Size size, Region* region, Request** request)
{
    RULE(region->comm == comm && region->start <= data && data + size <= region->end && !comm->is_abandoned);
    RULE(!*request && comm->made - comm->ended + comm->flushes < MOST_OPEN);
    if (is_later()) return 0;
    if (region->window) data = (comm->is_send ? region->window : region->unflushed) + (data - region->start);
    *request = &comm->requests[comm->made++ % MOST_OPEN];
    **request = (Request){comm, data, size, size, 0, region};
    region->requests++;
    if (!comm->is_send) memset(data, 0xee, size < 64 ? size : 64);
    return 0;
}

static int isend(Comm* comm, char* data, Size size, int tag, void* region, FROM_V10(void* profiled) Request** request)
{
    RULE(comm->is_send && tag == 0);
    return start(comm, data, size, region, request);
}

static int irecv(Comm* comm, int count, char** data, Size* sizes, int* tags, void** regions,
                 FROM_V10(void** profiled) Request** request)
{
    RULE(!comm->is_send && count == 1 && tags[0] == 0);
    return start(comm, data[0], sizes[0], regions[0], request);
}

static int iflush(Comm* comm, int count, char** data, int* sizes, Region** regions, Request** request)
{
    Region* gpu = regions[0];
    RULE(!comm->is_send && count == 1 && gpu->comm == comm && gpu->window && gpu->start <= data[0] && data[0] + sizes[0] <= gpu->end);
    RULE(comm->made - comm->ended + comm->flushes++ < MOST_OPEN);
    *request = malloc(sizeof **request);
    **request = (Request){comm, data[0], .size = sizes[0], .region = gpu, .is_flush = 1};
    gpu->requests++;
    return 0;
}

static int test_flush(Request* request, int* is_done)
{
    Region* gpu = request->region;
    const size_t offset = request->data - gpu->start;
    *is_done = request->moved++ > 2;
    if (!*is_done) return 0;
    memcpy(gpu->window + offset, gpu->unflushed + offset, request->size);
    request->comm->flushes--, gpu->requests--;
    free(request);
    return 0;
}

/* Returns 0 once the socket would block, and -1 at its end. */
static int move(Comm* comm)
{
    while (comm->moved < comm->made) {
        Request* it = &comm->requests[comm->moved % MOST_OPEN];
        if (is_holding && comm->is_send && it->region->window) {
            has_held = 1;
            return 0;
        }
        int in_size = it->moved < sizeof(int);
        char* at = in_size ? (char*)&it->size + it->moved : it->data + it->moved - sizeof(int);
        size_t left = sizeof(int) + (in_size ? 0 : it->size) - it->moved;
        if (left == 0) {
            comm->moved++;
            if (comm->is_send) continue;
            if (it->size > 100 && (has_fault("corrupt") || (it->region->dma_buf && has_fault("dma-buf"))))
                it->data[100]++;
            send(comm->socket, "", 1, MSG_NOSIGNAL);
            comm->acknowledged++;
            continue;
        }
        RULE(in_size || it->size <= it->room);
        ssize_t count = comm->is_send ? send(comm->socket, at, left, MSG_NOSIGNAL) : recv(comm->socket, at, left, 0);
        if (count <= 0) return count < 0 && errno == EAGAIN ? 0 : -1;
        it->moved += count;
    }
    return 0;
}

static int test(Request* request, int* is_done, int* sizes)
{
    if (request->is_flush) return test_flush(request, is_done);
    Comm* comm = request->comm;
    RULE(!has_ended && comm && !comm->is_abandoned && request == &comm->requests[comm->ended % MOST_OPEN]);
    int is_broken = move(comm);
    char marks[MOST_OPEN];
    ssize_t count = comm->is_send ? recv(comm->socket, marks, sizeof marks, 0) : -1;
    if (count > 0) comm->acknowledged += count;
    *is_done = comm->ended < comm->acknowledged;
    if (!*is_done) return is_broken || count == 0 ? SYSTEM_ERROR : 0;
    if (!comm->is_send) sizes[0] = request->size;
    request->region->moved += request->size, request->region->requests--;
    request->comm = NULL;
    comm->ended++;
    return 0;
}

static int close_comm(Comm* comm, int is_send)
{
    RULE(comm->is_send == is_send && (comm->made == comm->ended || comm->is_abandoned) && !comm->regions);
    close(comm->socket);
    free(comm);
    return 0;
}

static int close_send(Comm* comm) { return close_comm(comm, 1); }
static int close_receive(Comm* comm) { return close_comm(comm, 0); }
static int close_listener(void* listener) { return close((intptr_t)listener); }

#define SYMBOL_OF(version) ncclNetPlugin_v##version
#define SYMBOL(version) SYMBOL_OF(version)
const void* SYMBOL(VERSION)[22] = {
    "Awkward", init, devices, get_properties, listen_, connect_, accept_, register_, register_dma_buf,
    deregister, isend, irecv, iflush, test, close_send, close_receive, close_listener,
};
