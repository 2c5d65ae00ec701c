#pragma once

#include <vector>

#ifdef __HIP_PLATFORM_AMD__
constexpr int THREADS_PER_BLOCK = 256;
constexpr int WARP_SIZE = 64;
#else
constexpr int THREADS_PER_BLOCK = 8;
constexpr int WARP_SIZE = 2;
#endif

extern const unsigned long ARGUMENT_BYTES;

// Runs the kernel to its end on the calling thread.
void run_kernel(unsigned blocks, const std::vector<char>& arguments);

// Returns where the GPU finds an address. It differs for memory that adapters may register.
char* as_seen_by_gpu(const char* address);
