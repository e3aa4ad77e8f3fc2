// Copies of 16 bytes from global to shared memory, by each thread for itself.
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

}  // namespace tw
