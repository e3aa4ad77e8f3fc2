// Copies of 16 bytes from global to shared memory, by each thread for itself, and from global memory to L2.
#pragma once
#include <tilewright/detail/base.cuh>

namespace tw {

constexpr int CHUNK_BYTES = 16;

struct alignas(CHUNK_BYTES) Chunk {
  u32 words[4];
};

// Writes zeros, and reads nothing, unless `present`. ASYNC bypasses the registers and ends at `wait_for_copies`.
template <bool ASYNC>
TW_DEVICE void copy_chunk(void* shared, const void* global, bool present) {
  if constexpr (ASYNC) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(present ? CHUNK_BYTES : 0)
                 : "memory");
  } else {
    *static_cast<Chunk*>(shared) = present ? *static_cast<const Chunk*>(global) : Chunk{};
  }
}

// Afterwards the whole block sees what each of its threads has copied.
template <bool ASYNC>
TW_DEVICE void wait_for_copies() {
  if constexpr (ASYNC) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// One thread of each block calls it after its last load, when the memory would idle until the next kernel has started.
// It needs compute capability 9.0.
TW_DEVICE void prefetch_for_next_kernel(const char* from, int bytes) {
  constexpr int RUN = 8192;
#pragma unroll 1
  for (int at = blockIdx.x * RUN; at + RUN <= bytes; at += gridDim.x * RUN) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from + at), "n"(RUN));
  }
}

}  // namespace tw
