// A stand-in for libcuda.so.1, for tests on machines without a GPU.
//
// Device memory is shared memory and a stream is a thread. It keeps the real driver's rules that
// can hang or break a library: freeing waits for every stream, a process cannot open its own
// handle, and work needs a context. With STAND_IN_NO_PEER_ACCESS set, its GPUs cannot map each
// other's memory. With STAND_IN_NO_MPS set, it has one GPU, on which processes take turns.
// With STAND_IN_ONE_GPU set, it has one on which they run at once.
// With STAND_IN_LOSES_PEER_STORES set, a mapping of another GPU's memory succeeds, but stores to it
// never arrive, as behind ACS. STAND_IN_HANGS and STAND_IN_CORRUPTS name a CUDA_VISIBLE_DEVICES
// under which kernels never end, or each copy flips a bit.
//
// With STAND_IN_GPUDIRECT set to a compute capability's major number, adapters can register device
// memory. From then on the CPU cannot touch rcx's own part of it, as on a real GPU. With
// STAND_IN_ONE_QUEUE set, a copy waits for all running kernels, as when streams share a hardware queue.
// With STAND_IN_SLOW_FREES set, a free takes a while, and a launch meanwhile fails.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "kernel.h"

namespace {

enum Status {
    SUCCESS,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    NOT_INITIALIZED,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    NOT_FOUND = 500,
    NOT_READY = 600,
    NOT_SUPPORTED = 801,
    CAPTURE_ISOLATION = 905
};
enum Kind { PINNED = 1, DEVICE, MANAGED };

constexpr int GPUS = 8;
constexpr size_t CAPACITY = 1ull << 36;

using Task = std::function<void()>;
struct Stream;
// Each node enqueues its task when the graph is launched.
using Graph = std::vector<std::function<void(Stream&)>>;

std::atomic<size_t> last_stream_id;
// A reset destroys what all GPUs' contexts have. To destroy it again ends the process.
std::atomic<size_t> resets;

struct Stream {
    const size_t resets_before = resets;
    const size_t id = ++last_stream_id;
    std::deque<Task> tasks;
    std::shared_ptr<Graph> capture;
    bool has_thread = false, destroyed = false;
};

struct Event {
    const size_t resets_before = resets;
    std::shared_ptr<bool> reached = std::make_shared<bool>(true);
    std::shared_ptr<Graph> capture;
};

struct Context {
    Stream default_stream;
};

// What a handle of the virtual memory management points to.
struct Physical {
    int file, gpu, handle_types;
    size_t bytes;
    bool is_for_rdma = false;
    // Its handles and its mappings.
    int references = 1;
};

struct Allocation {
    size_t bytes;
    Kind kind;
    int file, gpu;
    bool imported = false;
    size_t id = 0;
    // Set for a mapping of virtual memory.
    Physical* physical = nullptr;
    // A second mapping, for kernels and copies.
    char* for_gpu = nullptr;
    // Only the program's buffers are, and kernels use those at their first address.
    bool was_looked_up = false;
};

struct IpcHandle {
    int process, file, gpu, unused[11];
    size_t bytes;
};

// Never destroyed, since streams may still run when the process exits.
struct State {
    std::mutex mutex;
    std::condition_variable changed;
    Context contexts[GPUS];
    std::map<char*, Allocation> allocations;
    std::map<char*, size_t> reservations;
    std::set<Physical*> physicals;
    // The streams that events have brought into each capture.
    std::multimap<Graph*, Stream*> joined;
    std::map<size_t, char*> freed;
    size_t last_allocation_id = 0;
    int unfinished_tasks[GPUS] = {};
}& state = *new State;

using Lock = std::unique_lock<std::mutex>;
std::atomic<bool> initialized;
std::atomic<int> running_kernels, slow_frees;
thread_local Context* current;
const bool has_gpudirect = getenv("STAND_IN_GPUDIRECT");

int gpu() { return current - state.contexts; }
Stream& resolve(Stream* stream) { return size_t(stream) <= 2 ? current->default_stream : *stream; }

void serve(Stream* stream, int gpu) {
    for (Lock lock(state.mutex);;) {
        state.changed.wait(lock, [&] { return !stream->tasks.empty() || stream->destroyed; });
        if (stream->tasks.empty()) return delete stream;
        Task& task = stream->tasks.front();
        lock.unlock();
        task();
        lock.lock();
        stream->tasks.pop_front();
        state.unfinished_tasks[gpu]--;
        state.changed.notify_all();
    }
}

// These three need the lock.
void push(Stream& stream, Task task) {
    stream.tasks.push_back(std::move(task));
    state.unfinished_tasks[gpu()]++;
    if (!stream.has_thread) std::thread(serve, &stream, gpu()).detach();
    stream.has_thread = true;
    state.changed.notify_all();
}

void push_record(Stream& stream, Event* event) {
    event->reached = std::make_shared<bool>(stream.tasks.empty());
    if (*event->reached) return;
    push(stream, [reached = event->reached] {
        Lock lock(state.mutex);
        *reached = true;
    });
}

void push_wait(Stream& stream, Event* event) {
    if (*event->reached) return;
    push(stream, [reached = event->reached] {
        Lock lock(state.mutex);
        state.changed.wait(lock, [&] { return *reached; });
    });
}

Status submit(Stream* handle, std::function<void(Stream&)> node) {
    if (!current) return INVALID_CONTEXT;
    Lock lock(state.mutex);
    Stream& stream = resolve(handle);
    stream.capture ? stream.capture->push_back(node) : node(stream);
    return SUCCESS;
}

Status enqueue(Stream* handle, Task task) {
    return submit(handle, [=](Stream& stream) { push(stream, task); });
}

Status note(char* start, Allocation allocation) {
    Lock lock(state.mutex);
    allocation.id = ++state.last_allocation_id;
    return state.allocations.emplace(start, allocation).second ? SUCCESS : INVALID_VALUE;
}

Status map(char** out, Allocation allocation, char* reserved = nullptr) {
    const bool loses_stores = allocation.gpu != gpu() && getenv("STAND_IN_LOSES_PEER_STORES");
    const int flags = (loses_stores ? MAP_PRIVATE : MAP_SHARED) | (reserved ? MAP_FIXED : 0);
    const int access = allocation.physical ? PROT_NONE : PROT_READ | PROT_WRITE;
    void* start = mmap(reserved, allocation.bytes, access, flags, allocation.file, 0);
    if (start == MAP_FAILED) return close(allocation.file), OUT_OF_MEMORY;
    return note(*out = static_cast<char*>(start), allocation);
}

// Like the real driver, it gives the next allocation of a size the address that was freed last.
char* take_freed_address(size_t bytes) {
    Lock lock(state.mutex);
    auto node = state.freed.extract(bytes);
    return node ? node.mapped() : nullptr;
}

Status allocate(char** out, size_t bytes, Kind kind) {
    if (!current) return INVALID_CONTEXT;
    if (bytes > CAPACITY) return OUT_OF_MEMORY;
    int file = memfd_create("stand-in", MFD_CLOEXEC);
    if (ftruncate(file, bytes)) return OUT_OF_MEMORY;
    Allocation allocation{bytes, kind, file, gpu()};
    if (kind == DEVICE && has_gpudirect)
        allocation.for_gpu = (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return map(out, allocation, take_freed_address(bytes));
}

Status release(char* start) {
    if (!current) return INVALID_CONTEXT;
    if (getenv("STAND_IN_SLOW_FREES")) slow_frees++, usleep(50 * 1000), slow_frees--;
    Lock lock(state.mutex);
    state.changed.wait(lock, [] { return state.unfinished_tasks[gpu()] == 0; });
    const auto found = state.allocations.find(start);
    if (found == state.allocations.end() && resets) abort();
    if (found == state.allocations.end() || found->second.physical) return INVALID_VALUE;
    auto node = state.allocations.extract(found);
    if (node.mapped().file < 0) return SUCCESS;
    if (node.mapped().for_gpu && state.freed.emplace(node.mapped().bytes, start).second)
        mmap(start, node.mapped().bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    else
        munmap(start, node.mapped().bytes);
    if (node.mapped().for_gpu) munmap(node.mapped().for_gpu, node.mapped().bytes);
    close(node.mapped().file);
    return SUCCESS;
}

bool reaches(int other) { return other == gpu() || !getenv("STAND_IN_NO_PEER_ACCESS"); }

bool has_fault(const char* fault) {
    const char *victim = getenv(fault), *visible = getenv("CUDA_VISIBLE_DEVICES");
    return victim && visible && !strcmp(victim, visible);
}

template <class T, class Value>
Status answer(T* out, Value value) {
    if (!initialized) return NOT_INITIALIZED;
    *out = value;
    return SUCCESS;
}

}  // namespace

char* as_seen_by_gpu(const char* address) {
    char* same = const_cast<char*>(address);
    if (!has_gpudirect) return same;
    Lock lock(state.mutex);
    auto found = state.allocations.upper_bound(same);
    if (found == state.allocations.begin()) return same;
    const auto& [start, it] = *--found;
    return it.for_gpu && same < start + it.bytes ? it.for_gpu + (same - start) : same;
}

#define API extern "C" int

API cuInit(unsigned) { return initialized = true, SUCCESS; }
API cuGetErrorString(int status, const char** text) {
    *text = status == PEER_ACCESS_UNSUPPORTED ? "peer access is not supported"
                                              : "the stand-in driver refused";
    return SUCCESS;
}

API cuDeviceGetCount(int* out) {
    return answer(out, getenv("STAND_IN_NO_MPS") || getenv("STAND_IN_ONE_GPU") ? 1 : GPUS);
}
API cuDeviceGetAttribute(int* out, int attribute, int) {
    if (attribute == 133) return answer(out, !getenv("STAND_IN_NO_MPS"));
    if (attribute == 110 || attribute == 116 || attribute == 124) return answer(out, has_gpudirect);
    if (const char* generation = getenv("STAND_IN_GPUDIRECT"); generation && attribute == 75)
        return answer(out, atoi(generation));
    return answer(out, attribute == 10 ? WARP_SIZE : 12);
}
API cuDeviceGetPCIBusId(char* out, int length, int gpu) {
    return snprintf(out, length, "0000:F%d:00.0", gpu), SUCCESS;
}
API cuDeviceGetUuid_v2(char* out, int gpu) { return memset(out, gpu + 1, 16), SUCCESS; }

API cuDevicePrimaryCtxRetain(Context** out, unsigned gpu) {
    return gpu < GPUS ? answer(out, &state.contexts[gpu]) : INVALID_DEVICE;
}
// Virtual memory belongs to no context, and stays. Streams must be idle, or blocked for ever.
API cuDevicePrimaryCtxReset_v2(int) {
    Lock lock(state.mutex);
    std::erase_if(state.allocations, [](const auto& it) { return !it.second.physical; });
    state.unfinished_tasks[gpu()] = 0;
    return resets++, SUCCESS;
}
API cuCtxGetCurrent(Context** out) { return answer(out, current); }
API cuCtxSetCurrent(Context* context) { return answer(&current, context); }
API cuCtxGetId(Context* context, size_t* out) {
    return answer(out, resets * GPUS + (context - state.contexts));
}
API cuCtxGetDevice(int* out) { return current ? answer(out, gpu()) : INVALID_CONTEXT; }
API cuCtxEnablePeerAccess(Context* peer, unsigned) {
    return reaches(peer - state.contexts) ? SUCCESS : PEER_ACCESS_UNSUPPORTED;
}

API cuMemAlloc_v2(char** out, size_t bytes) { return allocate(out, bytes, DEVICE); }
API cuMemAllocManaged(char** out, size_t bytes, unsigned) { return allocate(out, bytes, MANAGED); }
API cuMemHostAlloc(char** out, size_t bytes, unsigned) { return allocate(out, bytes, PINNED); }
API cuMemFree_v2(char* start) { return release(start); }
API cuMemFreeHost(char* start) { return release(start); }
API cuMemHostRegister_v2(char* start, size_t bytes, unsigned) {
    return current ? note(start, {bytes, PINNED, -1, gpu()}) : INVALID_CONTEXT;
}
API cuMemHostGetDevicePointer_v2(char** out, char* start, unsigned) { return answer(out, start); }
API cuMemHostUnregister(char* start) { return release(start); }
API cuIpcCloseMemHandle(char* start) { return release(start); }
API cuMemcpyAsync(char* to, const char* from, size_t bytes, Stream* stream) {
    to = as_seen_by_gpu(to), from = as_seen_by_gpu(from);
    if (has_fault("STAND_IN_CORRUPTS"))
        return enqueue(stream, [=] { *static_cast<char*>(memcpy(to, from, bytes)) ^= 1; });
    const bool has_one_queue = getenv("STAND_IN_ONE_QUEUE");
    return enqueue(stream, [=] {
        while (has_one_queue && running_kernels) usleep(1000);
        memcpy(to, from, bytes);
    });
}
API cuMemsetD8Async(char* to, unsigned char value, size_t bytes, Stream* stream) {
    return enqueue(stream, [=] { memset(to, value, bytes); });
}

API cuMemGetInfo_v2(size_t* free_bytes, size_t* all_bytes) {
    Lock lock(state.mutex);
    *free_bytes = *all_bytes = CAPACITY;
    for (const auto& [start, it] : state.allocations) *free_bytes -= it.physical ? 0 : it.bytes;
    for (const Physical* it : state.physicals) *free_bytes -= it->bytes;
    return SUCCESS;
}

API cuPointerGetAttributes(unsigned count, const int* attributes, void** answers, char* address) {
    Lock lock(state.mutex);
    auto found = state.allocations.upper_bound(address);
    bool known = found != state.allocations.begin() &&
                 (--found, address < found->first + found->second.bytes);
    if (known) found->second.was_looked_up = true;
    const Allocation it = known ? found->second : Allocation{};
    // For virtual memory, the range is the whole reservation.
    std::pair<char*, size_t> range{known ? found->first : nullptr, it.bytes};
    if (it.physical) range = *--state.reservations.upper_bound(address);
    for (unsigned i = 0; i < count; i++) {
        auto small = [&](unsigned value) { *static_cast<unsigned*>(answers[i]) = value; };
        auto large = [&](size_t value) { *static_cast<size_t*>(answers[i]) = value; };
        switch (attributes[i]) {
        case 2: small(std::min(it.kind, DEVICE)); break;
        case 7: large(it.id); break;
        case 8: small(it.kind == MANAGED); break;
        case 9: small(it.gpu); break;
        case 10: small(it.kind == DEVICE && !it.imported); break;
        case 11: large(size_t(range.first)); break;
        case 12: large(range.second); break;
        default: return INVALID_VALUE;
        }
    }
    return SUCCESS;
}

API cuIpcGetMemHandle(IpcHandle* out, char* start) {
    Lock lock(state.mutex);
    auto found = state.allocations.find(start);
    if (found == state.allocations.end()) return INVALID_VALUE;
    const Allocation& it = found->second;
    if (it.kind != DEVICE || it.imported) return INVALID_VALUE;
    return answer(out, IpcHandle{getpid(), it.file, it.gpu, {}, it.bytes});
}

API cuIpcOpenMemHandle_v2(char** out, IpcHandle handle, unsigned) {
    if (!current || handle.process == getpid()) return INVALID_CONTEXT;
    if (!reaches(handle.gpu)) return PEER_ACCESS_UNSUPPORTED;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    return file < 0 ? INVALID_VALUE : map(out, {handle.bytes, DEVICE, file, handle.gpu, true});
}

// The allocation's own file stands for the dma-buf.
API cuMemGetHandleForAddressRange(int* out, char* start, size_t bytes, int kind, size_t flags) {
    if (!current) return INVALID_CONTEXT;
    Lock lock(state.mutex);
    auto found = state.allocations.find(start);
    if (kind != 1 || flags || found == state.allocations.end()) return INVALID_VALUE;
    const Allocation& it = found->second;
    if (it.kind != DEVICE || bytes != (it.bytes + 4095) / 4096 * 4096) return INVALID_VALUE;
    if (it.for_gpu && !it.was_looked_up) mprotect(start, bytes, PROT_NONE);
    return answer(out, fcntl(it.file, F_DUPFD_CLOEXEC, 0));
}

// For the stand-ins of adapters, in the place of nvidia-peermem. Returns where they reach the
// allocation, or null if the address is not of device memory.
extern "C" char* stand_in_pin_for_adapter(char* start) {
    Lock lock(state.mutex);
    auto found = state.allocations.find(start);
    if (found == state.allocations.end() || !found->second.for_gpu) return nullptr;
    if (!found->second.was_looked_up) mprotect(start, found->second.bytes, PROT_NONE);
    return found->second.for_gpu;
}

// Virtual memory management. A descriptor is a file, whose name holds the number of its GPU. As in
// the real driver, a mapping starts without access, unmapping waits for no stream, and the value of
// a handle that was released may come back.
struct Properties {
    int kind, handle_types, location_kind, gpu;
    void* for_windows;
    unsigned char compression, is_for_rdma, unused[6];
};
struct Access {
    int location_kind, gpu, flags;
};
constexpr size_t GRANULARITY = 2 << 20;

static Status add_physical(Physical** out, Physical it) {
    Lock lock(state.mutex);
    return answer(out, *state.physicals.insert(new Physical(it)).first);
}

// These two need the lock.
static void drop_reference(Physical* it) {
    if (!state.physicals.count(it)) abort();
    if (--it->references > 0) return;
    close(it->file);
    state.physicals.erase(it);
    delete it;
}

static const std::pair<char* const, Allocation>* allocation_at(char* address) {
    auto found = state.allocations.upper_bound(address);
    if (found == state.allocations.begin()) return nullptr;
    return --found, address < found->first + found->second.bytes ? &*found : nullptr;
}

API cuMemGetAllocationGranularity(size_t* out, const Properties*, unsigned) {
    return answer(out, GRANULARITY);
}
API cuMemCreate(Physical** out, size_t bytes, const Properties* it, size_t) {
    if (!bytes || bytes % GRANULARITY || it->kind != 1 || it->location_kind != 1) return INVALID_VALUE;
    if (it->is_for_rdma && !has_gpudirect) return INVALID_DEVICE;
    if (bytes > CAPACITY) return OUT_OF_MEMORY;
    const int file = memfd_create(std::to_string(it->gpu).c_str(), MFD_CLOEXEC);
    if (ftruncate(file, bytes)) return OUT_OF_MEMORY;
    return add_physical(out, {file, it->gpu, it->handle_types, bytes, it->is_for_rdma != 0});
}
API cuMemRelease(Physical* handle) {
    Lock lock(state.mutex);
    return drop_reference(handle), SUCCESS;
}
API cuMemRetainAllocationHandle(Physical** out, char* address) {
    Lock lock(state.mutex);
    const auto* found = allocation_at(address);
    if (!found || !found->second.physical) return INVALID_VALUE;
    found->second.physical->references++;
    return answer(out, found->second.physical);
}
API cuMemGetAllocationPropertiesFromHandle(Properties* out, Physical* handle) {
    return answer(out, Properties{1, handle->handle_types, 1, handle->gpu, nullptr, 0, 0, {}});
}
API cuMemGetAddressRange_v2(char** start, size_t* bytes, char* address) {
    if (!current) return INVALID_CONTEXT;
    Lock lock(state.mutex);
    const auto* found = allocation_at(address);
    return found ? (*start = found->first, answer(bytes, found->second.bytes)) : NOT_FOUND;
}
API cuMemExportToShareableHandle(int* out, Physical* handle, int type, size_t) {
    if (type != 1 || !(handle->handle_types & 1)) return INVALID_VALUE;
    return answer(out, fcntl(handle->file, F_DUPFD_CLOEXEC, 0));
}
API cuMemImportFromShareableHandle(Physical** out, size_t file, int) {
    const std::string name = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file));
    const int owner = std::stoi(name.substr(strlen("/memfd:")));
    const size_t bytes = lseek(file, 0, SEEK_END);
    return add_physical(out, {fcntl(file, F_DUPFD_CLOEXEC, 0), owner, 1, bytes});
}
API cuMemAddressReserve(char** out, size_t bytes, size_t, size_t, size_t) {
    if (!bytes || bytes % GRANULARITY) return INVALID_VALUE;
    void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    Lock lock(state.mutex);
    return state.reservations[*out = static_cast<char*>(start)] = bytes, SUCCESS;
}
API cuMemAddressFree(char* start, size_t bytes) {
    Lock lock(state.mutex);
    const auto found = state.reservations.find(start);
    const auto mapped = state.allocations.lower_bound(start);
    if (found == state.reservations.end() || found->second != bytes) return INVALID_VALUE;
    if (mapped != state.allocations.end() && mapped->first < start + bytes) return INVALID_VALUE;
    state.reservations.erase(found);
    return munmap(start, bytes), SUCCESS;
}
API cuMemMap(char* start, size_t bytes, size_t offset, Physical* handle, size_t) {
    if (offset || bytes != handle->bytes) return NOT_SUPPORTED;
    Lock lock(state.mutex);
    auto reserved = state.reservations.upper_bound(start);
    if (reserved == state.reservations.begin() || allocation_at(start)) return INVALID_VALUE;
    if (--reserved, start + bytes > reserved->first + reserved->second) return INVALID_VALUE;
    handle->references++;
    lock.unlock();
    Allocation allocation{bytes, DEVICE, handle->file, handle->gpu, true, 0, handle};
    if (handle->is_for_rdma)
        allocation.for_gpu = (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, handle->file, 0);
    return map(&start, allocation, start);
}
API cuMemSetAccess(char* start, size_t bytes, const Access* access, size_t count) {
    if (count != 1 || access->location_kind != 1 || access->flags != 3) return INVALID_VALUE;
    Lock lock(state.mutex);
    for (char* at = start; at != start + bytes;) {
        const auto found = state.allocations.find(at);
        if (found == state.allocations.end() || !found->second.physical) return INVALID_VALUE;
        if (access->gpu != found->second.gpu && getenv("STAND_IN_NO_PEER_ACCESS"))
            return PEER_ACCESS_UNSUPPORTED;
        at += found->second.bytes;
    }
    return mprotect(start, bytes, PROT_READ | PROT_WRITE), SUCCESS;
}
API cuMemUnmap(char* start, size_t bytes) {
    Lock lock(state.mutex);
    const auto found = state.allocations.find(start);
    if (found == state.allocations.end() || !found->second.physical) return INVALID_VALUE;
    if (found->second.bytes != bytes) return INVALID_VALUE;
    mmap(start, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    if (found->second.for_gpu) munmap(found->second.for_gpu, bytes);
    drop_reference(found->second.physical);
    state.allocations.erase(found);
    return SUCCESS;
}

API cuStreamCreate(Stream** out, unsigned) {
    return current ? answer(out, new Stream) : INVALID_CONTEXT;
}

API cuStreamDestroy_v2(Stream* stream) {
    if (stream->resets_before != resets) abort();
    Lock lock(state.mutex);
    stream->destroyed = true;
    if (!stream->has_thread) delete stream;
    state.changed.notify_all();
    return SUCCESS;
}

API cuStreamGetId(Stream* stream, size_t* out) {
    return current ? answer(out, resolve(stream).id) : INVALID_CONTEXT;
}

API cuStreamSynchronize(Stream* stream) {
    Lock lock(state.mutex);
    state.changed.wait(lock, [&] { return resolve(stream).tasks.empty(); });
    return SUCCESS;
}

API cuStreamWaitValue64_v2(Stream* stream, const size_t* flag, size_t value, unsigned) {
    return enqueue(stream, [=] {
        for (int polls = 0; long(__atomic_load_n(flag, __ATOMIC_ACQUIRE) - value) < 0; polls++)
            usleep(polls < 200 ? 20 : 1000);
    });
}

API cuStreamWriteValue64_v2(Stream* stream, size_t* flag, size_t value, unsigned) {
    return enqueue(stream, [=] { __atomic_store_n(flag, value, __ATOMIC_RELEASE); });
}

API cuEventCreate(Event** out, unsigned) { return answer(out, new Event); }
API cuEventDestroy_v2(Event* event) {
    if (event->resets_before != resets) abort();
    return delete event, SUCCESS;
}

API cuEventQuery(Event* event) {
    if (event->resets_before != resets) return INVALID_CONTEXT;
    Lock lock(state.mutex);
    return *event->reached ? SUCCESS : NOT_READY;
}

// A captured graph is a plain list, so an event inside one only has to bring a stream into it.
API cuEventRecordWithFlags(Event* event, Stream* handle, unsigned external) {
    if (external && !resolve(handle).capture) return INVALID_VALUE;
    event->capture = external ? nullptr : resolve(handle).capture;
    return event->capture ? SUCCESS
                          : submit(handle, [=](Stream& stream) { push_record(stream, event); });
}

API cuEventRecord(Event* event, Stream* handle) { return cuEventRecordWithFlags(event, handle, 0); }

API cuStreamWaitEvent(Stream* handle, Event* event, unsigned external) {
    if (external && !resolve(handle).capture) return INVALID_VALUE;
    if (event->capture) {
        Lock lock(state.mutex);
        state.joined.emplace(event->capture.get(), &resolve(handle));
        return answer(&resolve(handle).capture, event->capture);
    }
    if (resolve(handle).capture && !external) return CAPTURE_ISOLATION;
    return submit(handle, [=](Stream& stream) { push_wait(stream, event); });
}

API cuThreadExchangeStreamCaptureMode(int*) { return SUCCESS; }
API cuStreamBeginCapture_v2(Stream* stream, int) {
    return answer(&stream->capture, std::make_shared<Graph>());
}

API cuStreamGetCaptureInfo_v2(Stream* stream, int* status, size_t* id, void*, void*, void*) {
    if (!current) return INVALID_CONTEXT;
    *id = size_t(resolve(stream).capture.get());
    return answer(status, *id != 0);
}

// The graph is never freed, so that its address stays a unique id.
API cuStreamEndCapture(Stream* stream, Graph** out) {
    Lock lock(state.mutex);
    Graph* graph = (new auto(std::move(stream->capture)))->get();
    while (auto other = state.joined.extract(graph)) other.mapped()->capture = nullptr;
    return answer(out, graph);
}
API cuGraphInstantiateWithFlags(Graph** out, Graph* graph, unsigned long long) {
    return answer(out, graph);
}

API cuGraphLaunch(Graph* graph, Stream* stream) {
    for (const auto& node : *graph) submit(stream, node);
    return SUCCESS;
}

API cuModuleLoadData(void** out, const char*) {
    return current ? answer(out, &state) : INVALID_CONTEXT;
}
API cuModuleGetFunction(void** out, void* module, const char*) { return answer(out, module); }
API cuFuncGetAttribute(int* out, int, void*) { return answer(out, THREADS_PER_BLOCK); }
API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* out, void*, int, size_t) {
    return answer(out, 1);
}

API cuLaunchKernel(void*, unsigned blocks, unsigned, unsigned, unsigned, unsigned, unsigned,
                   unsigned, Stream* stream, void*, char** extra) {
    if (blocks == 0 || slow_frees) return INVALID_VALUE;
    if (has_fault("STAND_IN_HANGS")) return enqueue(stream, pause);
    std::vector<char> arguments(extra[1], extra[1] + *reinterpret_cast<size_t*>(extra[3]));
    const Status status = enqueue(stream, [=] {
        running_kernels++;
        run_kernel(blocks, arguments);
        running_kernels--;
    });
    return status || !getenv("CUDA_LAUNCH_BLOCKING") ? status : cuStreamSynchronize(stream);
}

struct LaunchAttribute {
    int id;
    alignas(8) int value[16];
};
struct Launch {
    unsigned blocks[3], threads[3], shared_bytes;
    void* stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
};
API cuLaunchKernelEx(const Launch* it, void* function, void*, char** extra) {
    Stream* stream = static_cast<Stream*>(it->stream);
    int generation;
    cuDeviceGetAttribute(&generation, 75, 0);
    bool is_remote = false;
    for (unsigned i = 0; i < it->attribute_count; i++)
        is_remote |= it->attributes[i].id == 10 && it->attributes[i].value[0] == 1;
    // Stricter than the driver: a GPU that has memory sync domains must get the remote one.
    if (generation >= 9 ? !is_remote : it->attribute_count > 0) return INVALID_VALUE;
    return cuLaunchKernel(function, it->blocks[0], 1, 1, 0, 1, 1, 0, stream, nullptr, extra);
}
