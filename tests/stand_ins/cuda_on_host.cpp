// Runs a CUDA kernel that uses only shared memory and block barriers on the CPU, one host thread for each of its own.
// Build with -DSOURCE='"file.cu"' and -DKERNEL=name.
#include <pthread.h>

#include <cmath>
#include <thread>
#include <vector>

#include "kernel_parameters.h"

struct Index {
  unsigned x, y;
};
static thread_local Index threadIdx, blockIdx;
static Index gridDim;
static pthread_barrier_t barrier;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() pthread_barrier_wait(&barrier)
#define __fmaf_rn std::fmaf
#define __fdividef(a, b) ((a) / (b))

#include SOURCE

extern "C" void launch(unsigned width, unsigned height, unsigned threads, const char* parameters) {
  gridDim = {width, height};
  pthread_barrier_init(&barrier, nullptr, threads);
  std::vector<std::thread> block;
  for (unsigned thread = 0; thread < threads; ++thread) {
    block.emplace_back([=] {
      threadIdx = {thread, 0};
      for (unsigned index = 0; index < width * height; ++index) {
        blockIdx = {index % width, index / width};
        call(KERNEL, parameters);
        __syncthreads();  // the next block reuses the shared memory
      }
    });
  }
  for (auto& thread : block) thread.join();
  pthread_barrier_destroy(&barrier);
}
