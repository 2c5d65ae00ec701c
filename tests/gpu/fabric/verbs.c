/* A stand-in for libibverbs.so.1, with what Soft-RoCE cannot show: LIDs, reordering and GPUDirect.
 *
 * Processes share their queues in one file, and a sender copies into its peer's memory. A packet
 * reaches only the queue pair with the right LID. Work requests start at random moments, so queue
 * pairs overtake each other, and a write's second half lands before its first. It aborts when a rule
 * is broken. These variables add faults:
 *
 *   STAND_IN_DMA_BUF, STAND_IN_PEERMEM  how that way to GPU memory behaves: works, absent, refuses,
 *                                       corrupts, stale-writes, stale-reads or silent
 *   STAND_IN_LATE_WRITES                the GPU sees an adapter's writes only after the adapter reads
 *   STAND_IN_RAILS_FAIL                 N,M: rails 0 and 1 fail after that many writes to other
 *                                       hosts' GPUs, and the last write gets no acknowledgement
 *   STAND_IN_SWITCH_FAILS               the adapters of a failed rail still reach themselves
 *   STAND_IN_RAILS_MEET                 an adapter also reaches those of the other rail
 *   STAND_IN_BAR1                       a process can register GPU memory only this many times
 *
 * With NCCL_TOPO_FILE set, an adapter corrupts what it writes to a GPU on the other switch of
 * topology.xml, as ACS can, unless STAND_IN_NO_ACS is set.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#define RULE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "a rule is broken: %s\n", #condition), abort()))

enum { ADAPTERS = 2, MOST_OBJECTS = 16384, DEPTH = 256, LARGEST_IN_ORDER = 8192 };
typedef enum { WORKS, ABSENT, REFUSES, CORRUPTS, STALE_WRITES, STALE_READS, SILENT } Behaviour;

typedef struct {
    int process, lid;
    unsigned access, uses, late_count;
    bool is_gpu;
    Behaviour behaviour;
    uint64_t start, bytes, moved;
    /* In its process: the memory, and where writes wait that the GPU does not see yet. */
    char *memory, *late;
    struct { uint32_t offset, bytes; } late_writes[DEPTH];
} Region;

/* A queue pair and its completion queue. */
typedef struct {
    int lid, peer_lid, peer, receives;
    enum ibv_qp_state state;
    unsigned access;
    uint64_t receive_id;
    _Atomic unsigned added, taken;
    struct { uint64_t id; uint32_t status, immediate; } completions[DEPTH];
} Queue;

static struct {
    unsigned region_count, queue_count, gpu_writes[ADAPTERS];
    bool has_failed[ADAPTERS];
    Region regions[MOST_OBJECTS];
    Queue queues[MOST_OBJECTS];
}* fabric;

/* The part of a queue pair that only its process has. */
typedef struct {
    struct ibv_qp qp;
    struct ibv_cq cq;
    unsigned posted, started;
    struct { struct ibv_send_wr request; struct ibv_sge local; } waiting[DEPTH];
} Pair;

static struct ibv_device devices[ADAPTERS] = {{.name = "ib0"}, {.name = "ib1"}};
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int file;
static unsigned seed, gpu_regions, sent_from_gpu, sent_to_gpu;
static bool is_holding;
/* One whose next write is being held. */
static Pair* held;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
    while (flock(file, LOCK_EX)) RULE(errno == EINTR);
}

static void unlock(void)
{
    flock(file, LOCK_UN);
    pthread_mutex_unlock(&mutex);
}

__attribute__((destructor)) static void report(void)
{
    if (fabric) fprintf(stderr, "fabric: %u writes from a GPU, %u to a GPU\n", sent_from_gpu, sent_to_gpu);
}

static int lid_of(struct ibv_context* context)
{
    unsigned host = 0;
    for (const char* it = getenv("RCX_HOST_ID"); it && *it; it++) host = host * 31 + *it;
    return (1 + host % 10000) * ADAPTERS + (context->device - devices);
}

static Behaviour behaviour_of(const char* variable)
{
    const char* names[] = {"works", "absent", "refuses", "corrupts", "stale-writes", "stale-reads", "silent"};
    Behaviour found = WORKS;
    while (getenv(variable) && strcmp(getenv(variable), names[found])) RULE(found++ < SILENT);
    return found;
}

static void complete(Queue* queue, uint64_t id, enum ibv_wc_status status, uint32_t immediate)
{
    RULE(queue->added - queue->taken < DEPTH);
    queue->completions[queue->added % DEPTH] = (typeof(queue->completions[0])){id, status, immediate};
    queue->added++;
}

static void flush_receives(Queue* queue)
{
    for (; queue->state == IBV_QPS_ERR && queue->receives; queue->receives--)
        complete(queue, queue->receive_id, IBV_WC_WR_FLUSH_ERR, 0);
}

/* All that the adapter has written to this process. */
static void land_late_writes(int lid)
{
    for (Region* it = fabric->regions + 1; it <= fabric->regions + fabric->region_count; it++) {
        if (it->lid != lid || !it->late_count || it->process != getpid()) continue;
        for (unsigned i = 0; i < it->late_count; i++) {
            const uint32_t offset = it->late_writes[i].offset;
            memcpy(it->memory + offset, it->late + offset, it->late_writes[i].bytes);
        }
        it->late_count = 0;
    }
}

static Region* region_at(uint32_t key, int lid, uint64_t address, uint32_t bytes)
{
    Region* it = &fabric->regions[key];
    RULE(it->lid == lid && it->start <= address && address + bytes <= it->start + it->bytes);
    return it;
}

static bool copy_to(int process, char* to, char* from, size_t bytes)
{
    return process_vm_writev(process, &(struct iovec){from, bytes}, 1, &(struct iovec){to, bytes}, 1, 0) >= 0;
}

/* Returns false if the target's process has gone. */
static bool write_data(Region* from, Region* to, const struct ibv_sge* local, uint64_t address)
{
    const uint32_t offset = address - to->start, bytes = local->length, half = bytes / 2;
    RULE(from->process == getpid() && to->access & IBV_ACCESS_REMOTE_WRITE);
    if (from->behaviour == STALE_READS && !from->uses++) memcpy(from->late, from->memory, from->bytes);
    char* data = (from->behaviour == STALE_READS ? from->late : from->memory) + (local->addr - from->start);
    if (to->behaviour == STALE_WRITES && to->uses++) return true;
    char* target = to->memory + offset;
    if (to->is_gpu && getenv("STAND_IN_LATE_WRITES")) {
        RULE(to->late_count < DEPTH);
        to->late_writes[to->late_count++] = (typeof(to->late_writes[0])){offset, bytes};
        target = to->late + offset;
    }
    if (!copy_to(to->process, target + half, data + half, bytes - half)) return false;
    if (to->behaviour == CORRUPTS) copy_to(to->process, target + bytes - 1, &(char){~data[bytes - 1]}, 1);
    return copy_to(to->process, target, data, half);
}

static bool fails_now(int rail)
{
    unsigned limits[ADAPTERS] = {0};
    if (getenv("STAND_IN_RAILS_FAIL")) sscanf(getenv("STAND_IN_RAILS_FAIL"), "%u,%u", limits, limits + 1);
    return fabric->has_failed[rail] = ++fabric->gpu_writes[rail] == limits[rail];
}

/* Returns the request's status, or -1 if it never ends. */
static int carry_out(int number, const struct ibv_send_wr* request, const struct ibv_sge* local)
{
    Queue *own = &fabric->queues[number], *peer = &fabric->queues[own->peer];
    const int rail = own->lid % ADAPTERS;
    if (own->state == IBV_QPS_ERR) return IBV_WC_WR_FLUSH_ERR;
    const bool is_cut_off = fabric->has_failed[rail] && !(own->lid == peer->lid && getenv("STAND_IN_SWITCH_FAILS"));
    const bool is_routed = own->peer_lid % ADAPTERS == rail || getenv("STAND_IN_RAILS_MEET");
    if (is_cut_off || !is_routed || peer->lid != own->peer_lid ||
        peer->peer != number || peer->state != IBV_QPS_RTS)
        return IBV_WC_RETRY_EXC_ERR;
    int status = IBV_WC_SUCCESS;
    if (local->length) {
        const uint64_t address = request->wr.rdma.remote_addr;
        Region* near = region_at(local->lkey, own->lid, local->addr, local->length);
        Region* far = region_at(request->wr.rdma.rkey, peer->lid, address, local->length);
        if (request->opcode == IBV_WR_RDMA_READ) {
            RULE(far->process == getpid() && far->access & peer->access & IBV_ACCESS_REMOTE_READ);
            land_late_writes(far->lid);
            return status;
        }
        if (far->behaviour == SILENT || (is_holding && far->is_gpu)) return -1;
        if (!write_data(near, far, local, address)) return IBV_WC_RETRY_EXC_ERR;
        if (own->lid != peer->lid) {
            near->moved += local->length, far->moved += local->length;
            sent_from_gpu += near->is_gpu, sent_to_gpu += far->is_gpu;
            if (far->is_gpu && fails_now(rail)) status = IBV_WC_RETRY_EXC_ERR;
        }
    }
    if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
        /* Switches route such a write on one path only. */
        RULE(local->length <= LARGEST_IN_ORDER && peer->receives-- > 0);
        complete(peer, peer->receive_id, IBV_WC_SUCCESS, request->imm_data);
    }
    return status;
}

static void start_some(Pair* pair)
{
    Queue* queue = &fabric->queues[pair->qp.qp_num];
    while (pair->started < pair->posted && rand_r(&seed) % 4) {
        const struct ibv_send_wr* request = &pair->waiting[pair->started % DEPTH].request;
        const int status = carry_out(pair->qp.qp_num, request, &pair->waiting[pair->started % DEPTH].local);
        if (status < 0 && is_holding) held = pair;
        if (status < 0) return;
        pair->started++;
        if (status || request->send_flags & IBV_SEND_SIGNALED) complete(queue, request->wr_id, status, 0);
        if (status) queue->state = IBV_QPS_ERR;
        flush_receives(queue);
    }
}

static int post_send(struct ibv_qp* qp, struct ibv_send_wr* request, struct ibv_send_wr** bad)
{
    Pair* pair = (Pair*)qp;
    RULE(bad && !request->next && request->num_sge <= 1 && pair->posted - pair->started < DEPTH);
    lock();
    pair->waiting[pair->posted % DEPTH].request = *request;
    pair->waiting[pair->posted++ % DEPTH].local = request->num_sge ? *request->sg_list : (struct ibv_sge){0};
    start_some(pair);
    return unlock(), 0;
}

static int post_recv(struct ibv_qp* qp, struct ibv_recv_wr* request, struct ibv_recv_wr** bad)
{
    Queue* queue = &fabric->queues[qp->qp_num];
    RULE(bad && !request->next && !request->num_sge);
    lock();
    queue->receive_id = request->wr_id, queue->receives++;
    flush_receives(queue);
    return unlock(), 0;
}

static int poll_cq(struct ibv_cq* cq, int room, struct ibv_wc* out)
{
    Pair* pair = cq->cq_context;
    Queue* queue = &fabric->queues[pair->qp.qp_num];
    if (pair->started < pair->posted) lock(), start_some(pair), unlock();
    if (!room || queue->taken == queue->added) return 0;
    typeof(queue->completions[0]) it = queue->completions[queue->taken % DEPTH];
    *out = (struct ibv_wc){.wr_id = it.id, .status = it.status, .imm_data = it.immediate};
    queue->taken++;
    return 1;
}

int ibv_fork_init(void) { return 0; }

/* rcx calls this once, before all else. */
enum ibv_fork_status ibv_is_fork_initialized(void)
{
    file = open(getenv("STAND_IN_FABRIC"), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    RULE(!ftruncate(file, sizeof *fabric));
    fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return IBV_FORK_UNNEEDED;
}

struct ibv_device** ibv_get_device_list(int* count)
{
    static struct ibv_device* list[] = {devices, devices + 1, NULL};
    return *count = ADAPTERS, list;
}

void ibv_free_device_list(struct ibv_device** list) { RULE(list); }
const char* ibv_get_device_name(struct ibv_device* device) { return device->name; }
int ibv_get_async_event(struct ibv_context* context, struct ibv_async_event* event) { return RULE(context && event), -1; }
void ibv_ack_async_event(struct ibv_async_event* event) { RULE(!event); }
const char* ibv_wc_status_str(enum ibv_wc_status status) { return status ? "a failure" : "success"; }

struct ibv_context* ibv_open_device(struct ibv_device* device)
{
    struct ibv_context* context = calloc(1, sizeof *context);
    context->device = device, context->async_fd = eventfd(0, EFD_CLOEXEC);
    context->ops = (struct ibv_context_ops){.post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq};
    return context;
}

int ibv_query_port(struct ibv_context* context, uint8_t port, struct _compat_ibv_port_attr* out)
{
    RULE(port == 1);
    *(struct ibv_port_attr*)out = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096, .lid = lid_of(context), .link_layer = IBV_LINK_LAYER_INFINIBAND};
    return 0;
}

struct ibv_pd* ibv_alloc_pd(struct ibv_context* context)
{
    struct ibv_pd* domain = calloc(1, sizeof *domain);
    return domain->context = context, domain;
}

/* `variable` is null for host memory. */
static struct ibv_mr* add_region(struct ibv_pd* domain, uint64_t start, size_t bytes, unsigned access, char* memory,
                                 const char* variable)
{
    const int lid = lid_of(domain->context);
    Behaviour behaviour = variable ? behaviour_of(variable) : WORKS;
    if (behaviour == REFUSES) return errno = EFAULT, NULL;
    if (variable && getenv("STAND_IN_BAR1") && ++gpu_regions > (unsigned)atoi(getenv("STAND_IN_BAR1"))) return errno = ENOSPC, NULL;
    const bool has_acs = getenv("NCCL_TOPO_FILE") && !getenv("STAND_IN_NO_ACS");
    if (variable && has_acs && atoi(getenv("RCX_LOCAL_RANK")) / 2 != lid % ADAPTERS) behaviour = CORRUPTS;
    struct ibv_mr* mr = calloc(1, sizeof *mr);
    lock();
    RULE(++fabric->region_count < MOST_OBJECTS);
    fabric->regions[mr->lkey = mr->rkey = fabric->region_count] = (Region){
        .process = getpid(), .lid = lid, .access = access, .is_gpu = variable, .behaviour = behaviour,
        .start = start, .bytes = bytes, .memory = memory, .late = variable ? malloc(bytes) : NULL};
    return unlock(), mr;
}

struct ibv_mr* ibv_reg_mr(struct ibv_pd* domain, void* start, size_t bytes, int access)
{
    void* cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char* (*pin)(char*) = dlsym(cuda ? cuda : RTLD_DEFAULT, "stand_in_pin_for_adapter");
    char* on_gpu = pin ? pin(start) : NULL;
    RULE(!on_gpu || getenv("STAND_IN_PEERMEM"));
    return add_region(domain, (uintptr_t)start, bytes, access, on_gpu ? on_gpu : start, on_gpu ? "STAND_IN_PEERMEM" : NULL);
}

struct ibv_mr* ibv_reg_dmabuf_mr(struct ibv_pd* domain, uint64_t offset, size_t bytes, uint64_t start, int dma_buf, int access)
{
    if (behaviour_of("STAND_IN_DMA_BUF") == ABSENT) return errno = EOPNOTSUPP, NULL;
    if (dma_buf < 0) return errno = EBADF, NULL;
    char* memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, dma_buf, offset);
    RULE(memory != MAP_FAILED && start % 4096 == offset % 4096);
    return add_region(domain, start, bytes, access, memory, "STAND_IN_DMA_BUF");
}

/* For a program that is about to unmap `address`: as on a real adapter, the registrations of that
 * memory keep the old pages. Returns how many the process has ever had. */
int stand_in_keep_old_pages(char* address)
{
    int count = 0;
    lock();
    for (Region* it = fabric->regions + 1; it <= fabric->regions + fabric->region_count; it++) {
        if (it->process != getpid() || it->start != (uintptr_t)address) continue;
        if (it->lid) it->memory = memcpy(malloc(it->bytes), it->memory, it->bytes);
        count++;
    }
    return unlock(), count;
}

/* Of the present registrations of the GPU memory at `address`, or -1 if there is none. */
long stand_in_bytes_moved(char* address)
{
    long bytes = -1;
    lock();
    for (Region* it = fabric->regions + 1; it <= fabric->regions + fabric->region_count; it++) {
        if (it->process == getpid() && it->lid && (uintptr_t)address - it->start < it->bytes)
            bytes = (bytes < 0 ? 0 : bytes) + it->moved;
    }
    return unlock(), bytes;
}

/* Holds the process's writes to GPUs back, or lets them go and carries out one queue pair's.
 * Returns whether it has held any. */
int stand_in_hold_gpu_data(int holds)
{
    lock();
    is_holding = holds;
    while (!holds && held && held->started < held->posted) start_some(held);
    const int has_held = held != NULL;
    return unlock(), has_held;
}

int ibv_dereg_mr(struct ibv_mr* mr)
{
    lock();
    fabric->regions[mr->lkey].lid = 0;
    free(fabric->regions[mr->lkey].late), free(mr);
    return unlock(), 0;
}

struct ibv_cq* ibv_create_cq(struct ibv_context* context, int entries, void* owner, struct ibv_comp_channel* channel, int vector)
{
    RULE(entries <= DEPTH && !owner && !channel && !vector);
    Pair* pair = calloc(1, sizeof *pair);
    pair->qp.context = context, pair->cq.cq_context = pair;
    return &pair->cq;
}

int ibv_destroy_cq(struct ibv_cq* cq) { return free(cq->cq_context), 0; }

struct ibv_qp* ibv_create_qp(struct ibv_pd* domain, struct ibv_qp_init_attr* wanted)
{
    Pair* pair = wanted->send_cq->cq_context;
    RULE(wanted->send_cq == wanted->recv_cq && !pair->qp.qp_num);
    lock();
    RULE(++fabric->queue_count < MOST_OBJECTS);
    fabric->queues[pair->qp.qp_num = fabric->queue_count].lid = lid_of(domain->context);
    return unlock(), &pair->qp;
}

int ibv_modify_qp(struct ibv_qp* qp, struct ibv_qp_attr* attributes, int fields)
{
    Queue* queue = &fabric->queues[qp->qp_num];
    lock();
    if (fields & IBV_QP_ACCESS_FLAGS) queue->access = attributes->qp_access_flags;
    if (fields & IBV_QP_AV) {
        /* All ports are in one subnet. */
        RULE(!attributes->ah_attr.is_global);
        queue->peer_lid = attributes->ah_attr.dlid, queue->peer = attributes->dest_qp_num;
    }
    queue->state = attributes->qp_state;
    flush_receives(queue);
    /* A failed adapter cannot flush. Its writes land before the driver's next copy. */
    if (queue->state == IBV_QPS_ERR && fabric->has_failed[queue->lid % ADAPTERS]) land_late_writes(queue->lid);
    return unlock(), 0;
}

int ibv_destroy_qp(struct ibv_qp* qp)
{
    lock();
    fabric->queues[qp->qp_num].state = IBV_QPS_RESET;
    if (held == (Pair*)qp) held = NULL;
    return unlock(), 0;
}
