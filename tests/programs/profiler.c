/* A profiler's library, for both NVTX and ROCTX, which prints the ranges that it is given. */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int depth;

int roctxRangePushA(const char* title) {
    printf("%*s%s\n", 2 * depth, "", title);
    return depth++;
}

int roctxRangePop(void) { return --depth; }

__attribute__((destructor)) static void report(void) { printf("%d left open\n", depth); }

static nvtxDomainHandle_t create(const char* name) { return (nvtxDomainHandle_t)strdup(name); }

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* range) {
    if (strcmp((const char*)domain, "rcx") != 0 || range->version != NVTX_VERSION ||
        range->size != sizeof *range || range->messageType != NVTX_MESSAGE_TYPE_ASCII ||
        range->colorType != NVTX_COLOR_UNKNOWN || range->payloadType != NVTX_PAYLOAD_UNKNOWN) {
        abort();
    }
    return roctxRangePushA(range->message.ascii);
}

static int pop(nvtxDomainHandle_t domain) {
    if (strcmp((const char*)domain, "rcx") != 0) abort();
    return roctxRangePop();
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
    const NvtxExportTableCallbacks* callbacks = get_table(NVTX_ETID_CALLBACKS);
    const NvtxExportTableVersionInfo* info = get_table(NVTX_ETID_VERSIONINFO);
    if (callbacks->struct_size != sizeof *callbacks || info->struct_size != sizeof *info ||
        info->version != NVTX_VERSION) {
        abort();
    }
    info->SetInjectionNvtxVersion(NVTX_VERSION);

    /* Real ones fill every slot. */
    const unsigned sizes[NVTX_CB_MODULE_SIZE] = {
        [NVTX_CB_MODULE_CORE] = NVTX_CBID_CORE_SIZE,     [NVTX_CB_MODULE_CUDA] = NVTX_CBID_CUDA_SIZE,
        [NVTX_CB_MODULE_OPENCL] = NVTX_CBID_OPENCL_SIZE, [NVTX_CB_MODULE_CUDART] = NVTX_CBID_CUDART_SIZE,
        [NVTX_CB_MODULE_CORE2] = NVTX_CBID_CORE2_SIZE,   [NVTX_CB_MODULE_SYNC] = NVTX_CBID_SYNC_SIZE};
    NvtxFunctionTable table;
    unsigned size;
    for (int module = 1; module < NVTX_CB_MODULE_SIZE; module++) {
        if (!callbacks->GetModuleFunctionTable(module, &table, &size) || size != sizes[module]) abort();
        for (unsigned slot = 1; slot < size; slot++) *table[slot] = abort;
    }
    if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_SIZE, &table, &size)) abort();

    callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, NULL);
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
