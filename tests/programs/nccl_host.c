// A stand-in for NCCL that does nothing but drive a profiler plug-in, as NCCL's releases do, and a
// small training job on top of it. It aborts if the plug-in breaks the interface's rules.
//
// usage: nccl_host RELEASE eager|graph|mixed SCENARIO VICTIM SHARED_FILE
//
// RELEASE is 2.26 or later. The logger and ncclGetVersion are those of the library that
// STAND_IN_LIBRARY names. Without one, the logger is in this program, as if NCCL were linked into it.
//
// The launching thread announces eager calls, and a driver's thread the calls of a graph's replay.
// A third thread plays the GPU and the proxy: it reports a kernel's channels, and ends them once
// every rank's has started, which it sees in SHARED_FILE.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()))

enum { GROUP = 1, COLLECTIVE = 2, MESSAGE = 4, KERNEL = 64, GROUP_API = 256, KERNEL_STOP = 22 };
enum { CHANNELS = 3, MOST_RANKS = 16, QUEUE = 256 };

// Byte offsets in an event's description, from offsetof on the headers of NCCL 2.26 to 2.30. Version
// 3 has the communicator's name and hash before a call's other details.
enum { PARENT = 8, RANK = 16, DETAILS = 24, V3_HASH = 32, V3_DETAILS = 40, DESCRIPTION = 136 };
enum { SEQUENCE = 0, FUNCTION = 8, COUNT = 32, ROOT = 40, TYPE = 48 };
enum { MESSAGE_FUNCTION = 0, MESSAGE_TYPE = 16, MESSAGE_COUNT = 24, PEER = 32 };
enum { CHANNEL = 0, TIMER = 8 };

static struct {
    const char* name;
    void* init;
    int (*start)(void*, void**, void*);
    int (*stop)(void*);
    int (*state)(void*, int, void*);
    int (*finalize)(void*);
}* plugin;

struct comm {
    int index, rank, size;
    void* context;
    uint64_t sequences[2], launches;
};

struct call {
    const char *function, *type;
    size_t count;
    int root_or_peer;
};

// A launch on the rank's one stream, after `work` microseconds of other kernels.
struct launch {
    struct comm* comm;
    void* events[2];
    int calls;
    uint64_t number;
    long work;
};

static int release, version, mask, rank, size;
static bool uses_graphs, network_hangs;
static _Atomic uint64_t (*arrivals)[MOST_RANKS];
static struct launch stream[QUEUE];
static unsigned enqueued, synchronized;
static sem_t to_run, have_run, to_replay, have_replayed;
static void* logger;

// NCCL leaves the rest of a description as it finds it.
static char* describe(char* event, uint64_t kind, void* parent, int comm_rank) {
    memset(event, 0xa5, DESCRIPTION);
    memcpy(event, &kind, version >= 5 ? 8 : 1);
    memcpy(event + PARENT, &parent, 8);
    memcpy(event + RANK, &comm_rank, 4);
    return event + (version == 3 ? V3_DETAILS : DETAILS);
}

static void* start(struct comm* comm, char* event) {
    void* handle = event;
    REQUIRE(plugin->start(comm->context, &handle, event) == 0 && handle != event);
    return handle;
}

static void stop(void* handle) { REQUIRE(!handle || plugin->stop(handle) == 0); }

// The GPU's timer has its own zero.
static uint64_t gpu_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec + 987654) * 1000000000ull + now.tv_nsec;
}

static void* run_gpu(void* unused) {
    for (unsigned next = 0;; next++) {
        while (sem_wait(&to_run)) {}
        struct launch* launch = &stream[next % QUEUE];
        struct comm* comm = launch->comm;
        launch->work < 0 ? pause() : usleep(launch->work);
        _Alignas(8) char event[DESCRIPTION];
        void* kernels[2 * CHANNELS] = {0};
        uint64_t time = gpu_time();
        for (int i = 0; mask & KERNEL && i < launch->calls * CHANNELS; i++) {
            char* details = describe(event, KERNEL, launch->events[i / CHANNELS], 0);
            details[CHANNEL] = i % CHANNELS;
            memcpy(details + TIMER, &time, 8);
            kernels[i] = start(comm, event);
        }
        arrivals[comm->index][comm->rank] = launch->number;
        for (int peer = 0; peer < comm->size; peer++)
            while (arrivals[comm->index][peer] < launch->number) usleep(2000);
        if (network_hangs && comm->index == 0 && launch->number == 4) pause();
        time = gpu_time();
        for (int i = 2 * CHANNELS - 1; i >= 0; i--) {
            REQUIRE(!kernels[i] || plugin->state(kernels[i], KERNEL_STOP, &time) == 0);
            stop(kernels[i]);
        }
        sem_post(&have_run);
    }
    return unused;
}

static struct {
    struct launch* launch;
    const struct call* calls;
} replay;

// All of a launch's events start before any stops, and its kernels name them after that.
static void announce(struct launch* launch, const struct call* calls) {
    struct comm* comm = launch->comm;
    _Alignas(8) char event[DESCRIPTION];
    describe(event, GROUP, NULL, 0);
    void* group = start(comm, event);
    for (int i = 0; i < launch->calls; i++) {
        const struct call* call = &calls[i];
        if ((release == 29 || release == 30) && !strcmp(call->function, "Broadcast")) continue;
        bool is_message = !strcmp(call->function, "Send") || !strcmp(call->function, "Recv");
        char* details = describe(event, is_message ? MESSAGE : COLLECTIVE, group, comm->rank);
        uint64_t hash = 1000 + comm->index, *sequence = &comm->sequences[*call->function == 'B'];
        if (version == 3) memcpy(event + V3_HASH, &hash, 8);
        if (!is_message) memcpy(details + SEQUENCE, sequence, 8);
        if (!is_message && (!uses_graphs || mask & KERNEL)) ++*sequence;
        memcpy(details + (is_message ? MESSAGE_FUNCTION : FUNCTION), &call->function, 8);
        memcpy(details + (is_message ? MESSAGE_TYPE : TYPE), &call->type, 8);
        memcpy(details + (is_message ? MESSAGE_COUNT : COUNT), &call->count, 8);
        memcpy(details + (is_message ? PEER : ROOT), &call->root_or_peer, 4);
        launch->events[i] = start(comm, event);
    }
    for (int i = 0; i < launch->calls; i++) stop(launch->events[i]);
    stop(group);
}

static void* run_driver(void* unused) {
    for (;; sem_post(&have_replayed)) {
        while (sem_wait(&to_replay)) {}
        announce(replay.launch, replay.calls);
    }
    return unused;
}

static void launch(struct comm* comm, long work, int count, const struct call* calls) {
    struct launch* launch = &stream[enqueued++ % QUEUE];
    *launch = (struct launch){comm, {0}, count, ++comm->launches, work};
    if (plugin && version >= 5 && !uses_graphs) {
        // This comes whenever a later event is asked for.
        _Alignas(8) char event[DESCRIPTION];
        describe(event, GROUP_API, NULL, 0);
        void* handle = start(comm, event);
        REQUIRE(!handle || plugin->state(handle, KERNEL_STOP + 1, NULL) == 0);
        stop(handle);
    }
    // Without kernel events, only ranks that use the network see a replay.
    if (plugin && uses_graphs && (mask & KERNEL || comm->rank == 0)) {
        replay.launch = launch, replay.calls = calls;
        sem_post(&to_replay);
        while (sem_wait(&have_replayed)) {}
    } else if (plugin && !uses_graphs) {
        announce(launch, calls);
    }
    sem_post(&to_run);
}

static void synchronize(void) {
    for (; synchronized < enqueued; synchronized++)
        while (sem_wait(&have_run)) {}
}

static void* init(void* argument) {
    struct comm* comm = argument;
    uint64_t hash = 1000 + comm->index;
    int (*v3)(void**, int*) = plugin->init;
    int (*v4)(void**, int*, char*, uint64_t, int, int, int, void*) = plugin->init;
    int (*v5)(void**, uint64_t, int*, char*, int, int, int, void*) = plugin->init;
    REQUIRE(0 == (version == 3   ? v3(&comm->context, &mask)
                  : version == 4 ? v4(&comm->context, &mask, NULL, hash, 1, comm->size, comm->rank, logger)
                                 : v5(&comm->context, hash, &mask, NULL, 1, comm->size, comm->rank, logger)));
    return NULL;
}

// Init runs on a thread of its own.
static struct comm create(int index, int comm_rank, int comm_size) {
    struct comm comm = {.index = index, .rank = comm_rank, .size = comm_size};
    pthread_t thread;
    REQUIRE(!plugin || (!pthread_create(&thread, NULL, init, &comm) && !pthread_join(thread, NULL)));
    return comm;
}

static void destroy(struct comm* comm) { REQUIRE(!plugin || plugin->finalize(comm->context) == 0); }

static void load(void) {
    const char* own = getenv("STAND_IN_LIBRARY");
    void* nccl = own ? dlopen(own, RTLD_NOW | RTLD_LOCAL) : NULL;
    REQUIRE(nccl || !own);
    logger = nccl ? dlsym(nccl, "logger") : (void*)load;
    if (nccl) *(int*)dlsym(nccl, "version") = 20000 + 100 * release + (release == 30 ? 7 : 0);
    const char* name = getenv("NCCL_PROFILER_PLUGIN");
    void* library = dlopen(name ? name : "libnccl-profiler.so", RTLD_NOW | RTLD_LOCAL);
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
    plugin = library ? dlsym(library, symbol) : NULL;
    printf("plug-in %s\n", plugin ? plugin->name : "none");
    fflush(stdout);
}

int main(int argc, char** argv) {
    REQUIRE(argc == 6);
    REQUIRE(sscanf(argv[1], "2.%d", &release) == 1);
    version = release < 29 ? release - 23 : 6;
    uses_graphs = !strcmp(argv[2], "graph");
    rank = atoi(getenv("RANK"));
    size = atoi(getenv("WORLD_SIZE"));
#define IS(name) (!strcmp(argv[3], name))
#define SUFFERS(name) (IS(name) && rank == atoi(argv[4]))
    network_hangs = IS("network");
    size_t bytes = MOST_RANKS * sizeof *arrivals;
    int file = open(argv[5], O_RDWR | O_CREAT, 0600);
    REQUIRE(file >= 0 && ftruncate(file, bytes) == 0);
    arrivals = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    load();
    pthread_t gpu, driver;
    REQUIRE(!sem_init(&to_replay, 0, 0) && !sem_init(&have_replayed, 0, 0));
    REQUIRE(!pthread_create(&driver, NULL, run_driver, NULL));
    REQUIRE(!sem_init(&to_run, 0, 0) && !sem_init(&have_run, 0, 0));
    REQUIRE(!pthread_create(&gpu, NULL, run_gpu, NULL));

    struct comm world = create(0, rank, size), pair = create(1 + rank / 2, rank % 2, 2);
    if (IS("events")) puts(mask & KERNEL ? "kernels" : "calls");
    for (int step = 1; step <= 6 || IS("slow"); step++) {
        if (SUFFERS("absent") && step == 4) synchronize(), pause();
        if (!strcmp(argv[2], "mixed")) uses_graphs = step == 2 || step == 3;
        long work = !IS("slow") ? 1000 : SUFFERS("slow") ? 300000 : 100000;
        size_t count = SUFFERS("mismatch") && step == 4 ? 4094 : 4096;
        // The ends of a message may differ in type, and only a root's buffer matters to NCCL.
        const char* type = pair.rank ? "ncclInt32" : "ncclFloat32";
        struct call swap[] = {{"Recv", type, 8, !pair.rank}, {"Send", type, 8, !pair.rank}};
        struct call sum[] = {{"AllReduce", "ncclBfloat16", count, rank}, {"Broadcast", "ncclInt8", 5, 1}};
        launch(&pair, work, 2, swap);
        launch(&world, SUFFERS("gpu") && step == 4 ? -1 : 0, step == 1 ? 2 : 1, sum);
        // A replay and then an eager call, which the victim announces in the other order.
        for (int i = 0; IS("reordered") && step == 4 && i < 2; i++) {
            uses_graphs = i == SUFFERS("reordered");
            sum[0].count = uses_graphs ? 100 : 200;
            launch(&world, 0, 1, sum);
            uses_graphs = false;
        }
        if (step % 2) synchronize();
    }
    synchronize();
    destroy(&pair);
    // A slot is used again, while the library still has handles of its last communicator.
    struct comm later = create(1 + size, rank, size);
    _Alignas(8) char event[DESCRIPTION];
    describe(event, KERNEL, stream[0].events[0], 0);
    if (plugin) REQUIRE(!start(&pair, event) && !start(&later, event));
    destroy(&later);
    destroy(&world);
}
