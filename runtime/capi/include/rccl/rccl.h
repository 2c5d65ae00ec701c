/* RCCL's name for the header. nccl.h declares RCCL's additions too. */
#include "../nccl.h"
