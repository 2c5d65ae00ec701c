/* Counts a program's work requests and completions, whichever library makes them, and disturbs them
 * on demand. Link it into the program with -rdynamic: it then sees each provider hand libibverbs
 * its functions.
 *
 *   SPY_WRONG_KEY=FILE   when FILE appears, it is removed and one message goes with a wrong rkey
 *   SPY_REORDER=1        a message's second half lands first, and queue pairs overtake each other
 */
#define _GNU_SOURCE
#include "verbs_spy.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

atomic_ulong spied_work_requests, spied_completions;

static struct ibv_context_ops real;
static const char* wrong_key;
static int reorders;

static int post_send(struct ibv_qp* pair, struct ibv_send_wr* first, struct ibv_send_wr** bad)
{
    for (struct ibv_send_wr* it = first; it; it = it->next) spied_work_requests++;
    if (first->opcode != IBV_WR_RDMA_WRITE_WITH_IMM || first->num_sge != 1 || first->sg_list->length < 1024)
        return real.post_send(pair, first, bad);

    struct ibv_send_wr request = *first;
    struct ibv_sge part = *first->sg_list;
    request.sg_list = &part;
    if (wrong_key && unlink(wrong_key) == 0) request.wr.rdma.rkey ^= 0x55;
    if (reorders) {
        uint32_t half = part.length / 2;
        struct ibv_sge rest = {part.addr + half, part.length - half, part.lkey};
        struct ibv_send_wr early = {.sg_list = &rest, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .wr = request.wr};
        early.wr.rdma.remote_addr += half;
        part.length = half;
        int code = real.post_send(pair, &early, bad);
        if (code) return code;
    }
    return real.post_send(pair, &request, bad);
}

static int poll_cq(struct ibv_cq* queue, int room, struct ibv_wc* completions)
{
    if (reorders) {
        /* Each queue is mute for a quarter of the time, in periods of 4 ms that differ between queues. */
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        if (((unsigned)(now.tv_nsec >> 22) ^ queue->handle * 40503u) * 2654435761u >> 30 == 0) return 0;
    }
    int count = real.poll_cq(queue, room, completions);
    if (count > 0) spied_completions += count;
    return count;
}

void verbs_set_ops(struct verbs_context* context, const void* functions)
{
    void (*set)(struct verbs_context*, const void*) =
        dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), "verbs_set_ops");
    set(context, functions);
    struct ibv_context_ops* ops = &context->context.ops;
    /* libibverbs first sets its own functions, which only fail. The provider's come last. */
    if (ops->post_send == post_send) return;
    real = *ops;
    ops->post_send = post_send;
    ops->poll_cq = poll_cq;
    wrong_key = getenv("SPY_WRONG_KEY");
    reorders = getenv("SPY_REORDER") != NULL;
}
