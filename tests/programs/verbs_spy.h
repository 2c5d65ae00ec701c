/* What verbs_spy.c has counted in this process. */
#include <stdatomic.h>

extern atomic_ulong spied_work_requests, spied_completions;
