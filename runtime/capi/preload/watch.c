/* librcx-watch.so, which `rcx run --runtime watch` preloads. It passes each NCCL or RCCL call on to
 * the program's own library, and tells librcx.so about it, which keeps the record.
 *
 * The two are apart because librcx.so exports every NCCL name: preloaded, it would also take the
 * calls that are not passed on here. So it is loaded privately, at the first call. */
#define _GNU_SOURCE
#define RCX_NO_GPU_HEADERS
#include <dlfcn.h>
#include <link.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* These three mirror ../src/interpose/hooks.rs. */
enum kind {
    ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, REDUCE, GATHER, SCATTER,
    ALL_TO_ALL_V, SEND, RECEIVE
};

struct call {
    ncclComm_t comm;
    size_t count;
    int kind, type, op, root_or_peer;
};

struct hooks {
    void (*call)(const struct call*);
    void (*refused)(const struct call*, ncclResult_t);
    void (*group_start)(void);
    void (*group_end)(int runs);
    void (*group_ended)(ncclResult_t);
    void* (*join)(const void* id, size_t id_bytes, int rank, int ranks);
    void* (*split)(ncclComm_t parent, int color);
    void* (*shrink)(ncclComm_t parent, const int* excluded, int count, int flags);
    void (*made)(void* record, ncclComm_t* place, ncclComm_t comm, ncclResult_t);
    void (*polled)(ncclComm_t);
    void (*broken)(ncclComm_t);
    void* (*closing)(ncclComm_t);
    void (*closed)(void* record);
};

typedef int (*describe_t)(ncclComm_t, int* rank, int* ranks);

/* Identifies the vendor's library: every version exports it, and this library does not. */
#define VENDOR_SYMBOL "ncclCommCount"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static void* vendor;
/* This is null where there is no recorder page to write to. */
static const struct hooks* hooks;
/* The vendors' libraries build some calls from others, which must not count. */
static __thread int depth;

struct nth_object {
    int left;
    char path[PATH_MAX];
};

static int copy_nth_path(struct dl_phdr_info* object, size_t size, void* data) {
    struct nth_object* nth = data;
    (void)size;
    return nth->left-- == 0 && snprintf(nth->path, sizeof nth->path, "%s", object->dlpi_name) >= 0;
}

/* Finds the vendor's library among all loaded objects. Python loads its modules' libraries with
 * RTLD_LOCAL, where RTLD_NEXT does not look. */
static void* find_vendor(void) {
    for (int index = 1;; index++) {
        /* The paths are fetched one at a time, because dlopen inside the callback can deadlock. */
        struct nth_object nth = {.left = index};
        if (!dl_iterate_phdr(copy_nth_path, &nth)) return NULL;
        void* object = dlopen(nth.path, RTLD_LAZY | RTLD_NOLOAD);
        if (object && dlsym(object, VENDOR_SYMBOL)) return object;
        if (object) dlclose(object);
    }
}

static void* lookup(const char* name) {
    void* function = dlsym(RTLD_NEXT, name);
    return function || !vendor ? function : dlsym(vendor, name);
}

/* Gets the rank and the size. Returns 0 until the communicator's init has ended. */
static int describe(ncclComm_t comm, int* rank, int* ranks) {
    __typeof__(&ncclCommGetAsyncError) get_state = lookup("ncclCommGetAsyncError");
    __typeof__(&ncclCommUserRank) get_rank = lookup("ncclCommUserRank");
    __typeof__(&ncclCommCount) get_ranks = lookup("ncclCommCount");
    ncclResult_t state = ncclInProgress;
    return get_state && get_rank && get_ranks && get_state(comm, &state) == ncclSuccess &&
           state == ncclSuccess && get_rank(comm, rank) == ncclSuccess &&
           get_ranks(comm, ranks) == ncclSuccess;
}

static void start(void) {
    vendor = find_vendor();
    Dl_info self;
    char path[PATH_MAX];
    if (!dladdr(&once, &self)) return;
    const char* name = strrchr(self.dli_fname, '/');
    int folder = name ? (int)(name + 1 - self.dli_fname) : 0;
    snprintf(path, sizeof path, "%.*s../librcx.so", folder, self.dli_fname);
    void* rcx = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const struct hooks* (*begin)(describe_t) = rcx ? dlsym(rcx, "rcxWatchBegin") : NULL;
    if (!begin) {
        fprintf(stderr, "rcx: warning: this rank's calls go unwatched: %s\n", dlerror());
    } else if (dlsym(rcx, VENDOR_SYMBOL) != lookup(VENDOR_SYMBOL)) {
        /* Otherwise the program runs on librcx.so, which records its own calls. */
        hooks = begin(describe);
    }
}

static void* resolve(void** known, const char* name) {
    void* function = __atomic_load_n(known, __ATOMIC_ACQUIRE);
    if (function) return function;
    pthread_once(&once, start);
    function = lookup(name);
    if (!function) fprintf(stderr, "rcx: the program's NCCL or RCCL has no %s\n", name);
    __atomic_store_n(known, function, __ATOMIC_RELEASE);
    return function;
}

/* Defines a function that calls the vendor's between two statements. The second sees `result`. */
#define WATCHED(name, parameters, arguments, before, after)      \
    ncclResult_t name parameters {                               \
        static void* known;                                      \
        ncclResult_t(*next) parameters = resolve(&known, #name); \
        if (!next) return ncclInvalidUsage;                      \
        if (!hooks || depth > 0) return next arguments;          \
        depth++;                                                 \
        before;                                                  \
        ncclResult_t result = next arguments;                    \
        after;                                                   \
        depth--;                                                 \
        return result;                                           \
    }

#define CALL(name, parameters, arguments, kind, count, op, root_or_peer)               \
    WATCHED(name, parameters, arguments,                                               \
            struct call call = ((struct call){comm, count, kind, type, op, root_or_peer}); \
            hooks->call(&call), if (result != ncclSuccess) hooks->refused(&call, result))

#define LIST(...) __VA_ARGS__
#define BUFFERS const void *input, void *output, size_t count, ncclDataType_t type
#define QUEUE ncclComm_t comm, rcxStream_t stream

/* Defines a collective and its variant from NCCL 2.31, which also takes a configuration. */
#define COLLECTIVE(name, extra_parameters, extra, kind, op, root)                              \
    CALL(name, (BUFFERS, LIST extra_parameters QUEUE),                                         \
         (input, output, count, type, LIST extra comm, stream), kind, count, op, root)         \
    CALL(name##Config, (BUFFERS, LIST extra_parameters QUEUE, const ncclCollConfig_t* config), \
         (input, output, count, type, LIST extra comm, stream, config), kind, count, op, root)

COLLECTIVE(ncclAllReduce, (ncclRedOp_t op, ), (op, ), ALL_REDUCE, op, 0)
COLLECTIVE(ncclReduceScatter, (ncclRedOp_t op, ), (op, ), REDUCE_SCATTER, op, 0)
COLLECTIVE(ncclReduce, (ncclRedOp_t op, int root, ), (op, root, ), REDUCE, op, root)
COLLECTIVE(ncclAllGather, (), (), ALL_GATHER, 0, 0)
COLLECTIVE(ncclAlltoAll, (), (), ALL_TO_ALL, 0, 0)
COLLECTIVE(ncclBroadcast, (int root, ), (root, ), BROADCAST, 0, root)
COLLECTIVE(ncclGather, (int root, ), (root, ), GATHER, 0, root)
COLLECTIVE(ncclScatter, (int root, ), (root, ), SCATTER, 0, root)

CALL(ncclAllToAll, (BUFFERS, QUEUE), (input, output, count, type, comm, stream), ALL_TO_ALL, count, 0, 0)
CALL(ncclAllReduceWithBias, (BUFFERS, ncclRedOp_t op, QUEUE, const void* bias),
     (input, output, count, type, op, comm, stream, bias), ALL_REDUCE, count, op, 0)
CALL(ncclBcast, (void* buffer, size_t count, ncclDataType_t type, int root, QUEUE),
     (buffer, count, type, root, comm, stream), BROADCAST, count, 0, root)
CALL(ncclSend, (const void* input, size_t count, ncclDataType_t type, int peer, QUEUE),
     (input, count, type, peer, comm, stream), SEND, count, 0, peer)
CALL(ncclRecv, (void* output, size_t count, ncclDataType_t type, int peer, QUEUE),
     (output, count, type, peer, comm, stream), RECEIVE, count, 0, peer)

#define ALLTOALLV(name)                                                                            \
    CALL(name,                                                                                  \
         (const void* input, const size_t input_counts[], const size_t input_offsets[],         \
          void* output, const size_t output_counts[], const size_t output_offsets[],            \
          ncclDataType_t type, QUEUE),                                                          \
         (input, input_counts, input_offsets, output, output_counts, output_offsets, type, comm, \
          stream),                                                                              \
         ALL_TO_ALL_V, 0, 0, 0)

ALLTOALLV(ncclAlltoAllv)
ALLTOALLV(ncclAllToAllv)

WATCHED(ncclGroupStart, (void), (), , if (result == ncclSuccess) hooks->group_start())
WATCHED(ncclGroupEnd, (void), (), hooks->group_end(1), hooks->group_ended(result))
WATCHED(ncclGroupSimulateEnd, (ncclSimInfo_t* info), (info), hooks->group_end(0), )

#define MAKES(name, parameters, arguments, new_record)                \
    WATCHED(name, parameters, arguments, void* made = new_record,    \
            hooks->made(made, place, place ? *place : NULL, result))

MAKES(ncclCommInitRank, (ncclComm_t* place, int ranks, ncclUniqueId id, int rank),
      (place, ranks, id, rank), hooks->join(&id, sizeof id, rank, ranks))
MAKES(ncclCommInitRankConfig,
      (ncclComm_t* place, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config),
      (place, ranks, id, rank, config), hooks->join(&id, sizeof id, rank, ranks))
MAKES(ncclCommInitRankScalable,
      (ncclComm_t* place, int ranks, int rank, int id_count, ncclUniqueId* ids, ncclConfig_t* config),
      (place, ranks, rank, id_count, ids, config),
      ids && id_count > 0 ? hooks->join(ids, sizeof *ids, rank, ranks) : NULL)
MAKES(ncclCommSplit, (ncclComm_t comm, int color, int key, ncclComm_t* place, ncclConfig_t* config),
      (comm, color, key, place, config), hooks->split(comm, color))
MAKES(ncclCommShrink,
      (ncclComm_t comm, int* excluded, int count, ncclComm_t* place, ncclConfig_t* config, int flags),
      (comm, excluded, count, place, config, flags), hooks->shrink(comm, excluded, count, flags))

static void made_all(ncclComm_t* places, int ranks) {
    char id[16];
    if (getentropy(id, sizeof id) != 0) return;
    for (int rank = 0; rank < ranks; rank++) {
        hooks->made(hooks->join(id, sizeof id, rank, ranks), &places[rank], places[rank], ncclSuccess);
    }
}

WATCHED(ncclCommInitAll, (ncclComm_t* places, int ranks, const int* devices), (places, ranks, devices),
        , if (result == ncclSuccess) made_all(places, ranks))

WATCHED(ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t* state), (comm, state), ,
        if (result == ncclSuccess && *state == ncclSuccess) hooks->polled(comm))

/* The record leaves the registry first, since another thread may get the same handle before these
 * return. It is closed last, since they may wait for earlier calls. */
WATCHED(ncclCommDestroy, (ncclComm_t comm), (comm), void* record = hooks->closing(comm),
        hooks->closed(record))
WATCHED(ncclCommAbort, (ncclComm_t comm), (comm),
        hooks->broken(comm); void* record = hooks->closing(comm), hooks->closed(record))
WATCHED(ncclCommRevoke, (ncclComm_t comm, int flags), (comm, flags), hooks->broken(comm), )
