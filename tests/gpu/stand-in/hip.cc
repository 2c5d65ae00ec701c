// A stand-in for libamdhip64.so.7: the stand-in driver behind HIP's API.
//
// It is compiled against HIP's headers, so its signatures, numbers and layouts are the real ones.
// It keeps the habits of HIP that can break a library written for CUDA, and ends the process where
// the real one would go wrong silently. STAND_IN_ARCHITECTURE names its GPUs; the default is gfx950.

#include <elf.h>
#include <hip/hip_runtime_api.h>

#include <bit>
#include <set>
#include <string>
#include <utility>

#include "driver.cc"

struct ihipEvent_t {
    Event* event;
    bool has_timing, was_recorded = false;
    Stream* last_stream = nullptr;
};

// Those that a library adds by hand, and without an event a stream's last node.
struct hipGraphNode {
    hipEvent_t event;
    bool records;
};

namespace {

thread_local hipError_t last_error;
auto& coherent = *new std::set<void*>;
auto& streams = *new std::set<Stream*>;
// The streams on which captures began, and those that HIP takes for each stream's branches.
auto& origins = *new std::set<Stream*>;
auto& branches = *new std::multimap<Stream*, Stream*>;
auto& last_node = *new std::map<Stream*, hipGraphNode_t>;

void insist(bool holds, const char* rule) {
    if (holds) return;
    fprintf(stderr, "the stand-in HIP library: %s\n", rule);
    abort();
}

// Any call starts HIP, and a thread that has chosen no device has the first.
void start() {
    initialized = true;
    if (!current) current = &state.contexts[0];
}

// The two APIs number their errors alike.
hipError_t finish(int status) {
    if (status != hipSuccess && status != hipErrorNotReady) last_error = hipError_t(status);
    return hipError_t(status);
}

#define RETURN(status) return start(), finish(status)

Stream* of(hipStream_t stream) { return reinterpret_cast<Stream*>(stream); }
char** of(void** out) { return reinterpret_cast<char**>(out); }
bool exists(int device) { return unsigned(device) < GPUS; }

auto locked(auto action) {
    Lock lock(state.mutex);
    return action();
}

bool is_capturing(Stream* stream) {
    return locked([&] { return streams.count(stream) && stream->capture; });
}

// Needs the lock.
void end_branches(Stream* stream, std::set<Stream*> above) {
    insist(above.insert(stream).second, "ending the capture would recurse for ever");
    while (auto branch = branches.extract(stream)) end_branches(branch.mapped(), above);
}

std::string architecture() {
    const char* name = getenv("STAND_IN_ARCHITECTURE");
    return name ? name : "gfx950";
}

template <class T>
T pointer_attribute(int attribute, void* address) {
    T value{};
    void* answers[] = {&value};
    cuPointerGetAttributes(1, &attribute, answers, static_cast<char*>(address));
    return value;
}

}  // namespace

hipError_t hipInit(unsigned flags) { RETURN(flags ? hipErrorInvalidValue : hipSuccess); }
hipError_t hipRuntimeGetVersion(int* out) { RETURN(answer(out, HIP_VERSION)); }
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipDrvGetErrorString(hipError_t status, const char** text) {
    return hipError_t(cuGetErrorString(status, text));
}

hipError_t hipGetDeviceCount(int* out) { RETURN(cuDeviceGetCount(out)); }
hipError_t hipGetDevice(int* out) { RETURN(cuCtxGetDevice(out)); }
hipError_t hipSetDevice(int device) {
    RETURN(exists(device) ? cuCtxSetCurrent(&state.contexts[device]) : INVALID_DEVICE);
}
hipError_t hipDeviceGetPCIBusId(char* out, int length, int device) {
    RETURN(cuDeviceGetPCIBusId(out, length, device));
}
// As the partitions of one card do, they all have the same.
hipError_t hipDeviceGetUuid(hipUUID* out, hipDevice_t) { RETURN(cuDeviceGetUuid_v2(out->bytes, 0)); }

hipError_t hipDeviceGetAttribute(int* out, hipDeviceAttribute_t attribute, int device) {
    if (!exists(device)) RETURN(hipErrorInvalidDevice);
    if (attribute == hipDeviceAttributeWarpSize) RETURN(answer(out, WARP_SIZE));
    if (attribute == hipDeviceAttributeMultiprocessorCount) RETURN(answer(out, 6));
    RETURN(hipErrorInvalidValue);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* out, int) {
    memset(out, '?', sizeof *out);
    strcpy(out->gcnArchName, (architecture() + ":sramecc+:xnack-").c_str());
    RETURN(hipSuccess);
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned) {
    static std::atomic<bool> enabled[GPUS][GPUS];
    start();
    if (!exists(peer) || peer == gpu() || !reaches(peer)) RETURN(hipErrorInvalidDevice);
    RETURN(enabled[gpu()][peer].exchange(true) ? hipErrorPeerAccessAlreadyEnabled : hipSuccess);
}

hipError_t hipMalloc(void** out, size_t bytes) { RETURN(cuMemAlloc_v2(of(out), bytes)); }

// The oldest architecture plays a GPU without uncached memory.
hipError_t hipExtMallocWithFlags(void** out, size_t bytes, unsigned flags) {
    if (flags != (architecture() == "gfx90a" ? hipDeviceMallocFinegrained : hipDeviceMallocUncached))
        RETURN(hipErrorInvalidValue);
    const hipError_t status = hipMalloc(out, bytes);
    Lock lock(state.mutex);
    if (status == hipSuccess) coherent.insert(*out);
    return status;
}

// The HSA runtime's, which the real library brings with it.
extern "C" int hsa_amd_portable_export_dmabuf(void* start, size_t bytes, int* out, uint64_t* offset) {
    insist(locked([&] { return coherent.count(start); }), "kernels miss an adapter's writes to ordinary memory");
    *offset = 0;
    return cuMemGetHandleForAddressRange(out, static_cast<char*>(start), bytes, 1, 0);
}

hipError_t hipMallocManaged(void** out, size_t bytes, unsigned flags) {
    RETURN(flags == hipMemAttachGlobal ? cuMemAllocManaged(of(out), bytes, flags) : INVALID_VALUE);
}
hipError_t hipHostMalloc(void** out, size_t bytes, unsigned flags) {
    RETURN(cuMemHostAlloc(of(out), bytes, flags));
}
hipError_t hipFree(void* address) {
    locked([&] { coherent.erase(address); });
    RETURN(cuMemFree_v2(static_cast<char*>(address)));
}
hipError_t hipHostFree(void* address) { RETURN(cuMemFreeHost(static_cast<char*>(address))); }
hipError_t hipHostRegister(void* address, size_t bytes, unsigned flags) {
    RETURN(cuMemHostRegister_v2(static_cast<char*>(address), bytes, flags));
}
hipError_t hipHostUnregister(void* address) {
    RETURN(cuMemHostUnregister(static_cast<char*>(address)));
}
hipError_t hipHostGetDevicePointer(void** out, void* address, unsigned flags) {
    RETURN(cuMemHostGetDevicePointer_v2(of(out), static_cast<char*>(address), flags));
}
hipError_t hipMemGetInfo(size_t* free_bytes, size_t* all_bytes) {
    RETURN(cuMemGetInfo_v2(free_bytes, all_bytes));
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
    if (kind != hipMemcpyDefault) RETURN(hipErrorInvalidMemcpyDirection);
    RETURN(cuMemcpyAsync(static_cast<char*>(to), static_cast<const char*>(from), bytes, of(stream)));
}
hipError_t hipMemsetD8Async(void* to, unsigned char value, size_t bytes, hipStream_t stream) {
    RETURN(cuMemsetD8Async(static_cast<char*>(to), value, bytes, of(stream)));
}

// The answers are as narrow as the real ones, and managed memory counts as the host's.
hipError_t hipDrvPointerGetAttributes(unsigned count, hipPointer_attribute* attributes,
                                      void** answers, void* address) {
    if (!address) RETURN(hipErrorInvalidValue);
    const unsigned kind = pointer_attribute<unsigned>(2, address);
    const bool is_managed = pointer_attribute<unsigned>(8, address);
    for (unsigned i = 0; i < count; i++) {
        const auto give = [&]<class T>(T value) { *static_cast<T*>(answers[i]) = value; };
        switch (attributes[i]) {
        case HIP_POINTER_ATTRIBUTE_MEMORY_TYPE:
            give(!kind                          ? hipMemoryTypeUnregistered
                 : kind == PINNED || is_managed ? hipMemoryTypeHost
                                                : hipMemoryTypeDevice);
            break;
        case HIP_POINTER_ATTRIBUTE_IS_MANAGED: give(is_managed); break;
        case HIP_POINTER_ATTRIBUTE_BUFFER_ID: give(uint32_t(pointer_attribute<size_t>(7, address))); break;
        case HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR: give(pointer_attribute<size_t>(11, address)); break;
        case HIP_POINTER_ATTRIBUTE_RANGE_SIZE: give(uint32_t(pointer_attribute<size_t>(12, address))); break;
        default: break;
        }
    }
    RETURN(hipSuccess);
}

hipError_t hipMemGetAddressRange(void** first, size_t* bytes, void* address) {
    if (!pointer_attribute<unsigned>(2, address)) RETURN(hipErrorNotFound);
    *first = pointer_attribute<void*>(11, address);
    RETURN(answer(bytes, pointer_attribute<size_t>(12, address)));
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* out, void* address) {
    insist(locked([&] { return coherent.count(address); }), "peers would read stale data from cached memory");
    RETURN(cuIpcGetMemHandle(reinterpret_cast<IpcHandle*>(out), static_cast<char*>(address)));
}
hipError_t hipIpcOpenMemHandle(void** out, hipIpcMemHandle_t handle, unsigned flags) {
    if (flags != hipIpcMemLazyEnablePeerAccess) RETURN(hipErrorInvalidValue);
    RETURN(cuIpcOpenMemHandle_v2(of(out), std::bit_cast<IpcHandle>(handle), flags));
}
hipError_t hipIpcCloseMemHandle(void* address) {
    RETURN(cuIpcCloseMemHandle(static_cast<char*>(address)));
}

hipError_t hipStreamCreateWithFlags(hipStream_t* out, unsigned flags) {
    start();
    const int status = cuStreamCreate(reinterpret_cast<Stream**>(out), flags);
    locked([&] { streams.insert(of(*out)); });
    RETURN(status);
}
hipError_t hipStreamDestroy(hipStream_t stream) {
    locked([&] { streams.erase(of(stream)); });
    RETURN(cuStreamDestroy_v2(of(stream)));
}
hipError_t hipStreamSynchronize(hipStream_t stream) { RETURN(cuStreamSynchronize(of(stream))); }

hipError_t hipStreamWaitValue64(hipStream_t stream, void* flag, uint64_t value, unsigned how,
                                uint64_t mask) {
    insist(!is_capturing(of(stream)), "a replay would not wait for the value");
    if (how != hipStreamWaitValueGte || ~mask) RETURN(hipErrorInvalidValue);
    RETURN(cuStreamWaitValue64_v2(of(stream), static_cast<size_t*>(flag), value, 0));
}
hipError_t hipStreamWriteValue64(hipStream_t stream, void* flag, uint64_t value, unsigned) {
    insist(!is_capturing(of(stream)), "a replay would not write the value");
    RETURN(cuStreamWriteValue64_v2(of(stream), static_cast<size_t*>(flag), value, 0));
}

hipError_t hipEventCreateWithFlags(hipEvent_t* out, unsigned flags) {
    *out = new ihipEvent_t{nullptr, !(flags & hipEventDisableTiming)};
    RETURN(cuEventCreate(&(*out)->event, flags));
}
hipError_t hipEventDestroy(hipEvent_t event) {
    RETURN(cuEventDestroy_v2(std::unique_ptr<ihipEvent_t>(event)->event));
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    event->last_stream = of(stream);
    event->was_recorded = true;
    RETURN(cuEventRecordWithFlags(event->event, of(stream), 0));
}

hipError_t hipEventElapsedTime(float* out, hipEvent_t first, hipEvent_t second) {
    if (first != second || !first->has_timing || !first->was_recorded) RETURN(hipErrorInvalidHandle);
    *out = 0;
    RETURN(cuEventQuery(first->event));
}

// As in HIP 6, there are no flags.
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    if (flags) RETURN(hipErrorInvalidValue);
    if (!event->event->capture && is_capturing(event->last_stream))
        RETURN(hipErrorStreamCaptureIsolation);
    locked([&] {
        if (event->event->capture && !origins.count(of(stream)))
            branches.emplace(event->last_stream, of(stream));
    });
    RETURN(cuStreamWaitEvent(of(stream), event->event, 0));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
    RETURN(cuThreadExchangeStreamCaptureMode(reinterpret_cast<int*>(mode)));
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    locked([&] { origins.insert(of(stream)); });
    RETURN(cuStreamBeginCapture_v2(of(stream), mode));
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* out) {
    locked([&] { origins.erase(of(stream)), end_branches(of(stream), {}); });
    RETURN(cuStreamEndCapture(of(stream), reinterpret_cast<Graph**>(out)));
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* out, hipGraph_t graph, unsigned long long) {
    RETURN(cuGraphInstantiateWithFlags(reinterpret_cast<Graph**>(out), reinterpret_cast<Graph*>(graph), 0));
}
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
    RETURN(cuGraphLaunch(reinterpret_cast<Graph*>(graph), of(stream)));
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* id, hipGraph_t* graph,
                                      const hipGraphNode_t** last_nodes, size_t* count) {
    start();
    int is_active;
    size_t capture;
    cuStreamGetCaptureInfo_v2(of(stream), &is_active, &capture, nullptr, nullptr, nullptr);
    if (id) *id = capture;
    if (graph) *graph = hipGraph_t(capture);
    Lock lock(state.mutex);
    hipGraphNode_t& last = last_node[of(stream)];
    if (!last) last = new hipGraphNode{};
    if (last_nodes) *last_nodes = &last;
    if (count) *count = is_active;
    RETURN(answer(status, is_active ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone));
}

// A captured graph is a plain list, so a node joins it when a stream comes to depend on it.
hipError_t hipGraphAddEventRecordNode(hipGraphNode_t* out, hipGraph_t graph, const hipGraphNode_t*,
                                      size_t, hipEvent_t event) {
    RETURN(graph ? answer(out, new hipGraphNode{event, true}) : INVALID_VALUE);
}
hipError_t hipGraphAddEventWaitNode(hipGraphNode_t* out, hipGraph_t graph, const hipGraphNode_t*,
                                    size_t, hipEvent_t event) {
    RETURN(graph ? answer(out, new hipGraphNode{event, false}) : INVALID_VALUE);
}
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t* nodes,
                                              size_t count, unsigned flags) {
    if (!is_capturing(of(stream))) RETURN(hipErrorIllegalState);
    if (flags == hipStreamAddCaptureDependencies)
        RETURN(count == 1 && !nodes[0]->event ? hipSuccess : hipErrorInvalidValue);
    if (count != 1 || flags != hipStreamSetCaptureDependencies) RETURN(hipErrorInvalidValue);
    const std::unique_ptr<hipGraphNode> node(nodes[0]);
    node->event->was_recorded |= node->records;
    RETURN(node->records ? cuEventRecordWithFlags(node->event->event, of(stream), 1)
                         : cuStreamWaitEvent(of(stream), node->event->event, 1));
}

// The code is not run, but must be for this GPU.
hipError_t hipModuleLoadData(hipModule_t* out, const void* image) {
    const std::map<unsigned, std::string> machines{{0x3f, "gfx90a"}, {0x4c, "gfx942"}, {0x4f, "gfx950"}};
    insist(size_t(image) % alignof(Elf64_Ehdr) == 0, "the code object is misaligned");
    const Elf64_Ehdr& header = *static_cast<const Elf64_Ehdr*>(image);
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) || header.e_machine != EM_AMDGPU)
        RETURN(hipErrorInvalidImage);
    const auto machine = machines.find(header.e_flags & 0xff);
    if (machine == machines.end() || machine->second != architecture()) RETURN(hipErrorNoBinaryForGpu);
    RETURN(cuModuleLoadData(reinterpret_cast<void**>(out), ""));
}
hipError_t hipModuleGetFunction(hipFunction_t* out, hipModule_t module, const char* name) {
    RETURN(cuModuleGetFunction(reinterpret_cast<void**>(out), module, name));
}
hipError_t hipFuncGetAttribute(int* out, hipFunction_attribute attribute, hipFunction_t function) {
    if (attribute != HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) RETURN(hipErrorInvalidValue);
    RETURN(cuFuncGetAttribute(out, 0, function));
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* out, hipFunction_t function,
                                                              int threads, size_t bytes) {
    RETURN(cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, threads, bytes));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned, unsigned,
                                 unsigned threads, unsigned, unsigned, unsigned, hipStream_t stream,
                                 void** arguments, void** extra) {
    insist(last_error == hipSuccess, "the program would take an earlier error for its own");
    if (arguments || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
        extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != HIP_LAUNCH_PARAM_END)
        RETURN(hipErrorInvalidValue);
    insist(*static_cast<size_t*>(extra[3]) >= ARGUMENT_BYTES, "the whole argument would be read");
    RETURN(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, of(stream), nullptr, of(extra)));
}
