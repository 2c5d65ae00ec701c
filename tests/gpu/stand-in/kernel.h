#pragma once

#include <vector>

constexpr int THREADS_PER_BLOCK = 8;
constexpr int WARP_SIZE = 2;

// Runs the kernel to its end on the calling thread.
void run_kernel(unsigned blocks, const std::vector<char>& arguments);
