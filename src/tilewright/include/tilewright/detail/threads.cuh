// How threads, warps and kernels take their turns.
#pragma once
#include <tilewright/detail/base.cuh>

namespace tw {

constexpr int WARP_SIZE = 32;
constexpr int WARPGROUP_WARPS = 4;
constexpr int WARPGROUP_SIZE = WARPGROUP_WARPS * WARP_SIZE;
constexpr u32 ALL_LANES = 0xffffffff;

TW_DEVICE u32 thread_in_block() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

// The same value, now known to the compiler to be equal across the warp, so it can live in a uniform register.
TW_DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// True in one lane of the warp, the same one each time.
TW_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Named barriers. Number 0 belongs to __syncthreads.
TW_DEVICE void sync_named(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
TW_DEVICE void arrive_named(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The number of this thread's warpgroup in the block, and a barrier for its threads, which is named number + 1.
TW_DEVICE int warpgroup() { return uniform(thread_in_block() / WARPGROUP_SIZE); }
TW_DEVICE void warpgroup_sync() { sync_named(thread_in_block() / WARPGROUP_SIZE + 1, WARPGROUP_SIZE); }

// A warpgroup hands registers to the block's pool, or takes them from it, until each thread has REGISTERS.
template <int REGISTERS>
TW_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
TW_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A flag between blocks. What a block wrote before it set the flag is seen by whoever has waited for that.
TW_DEVICE void set_flag(u64* flag, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
TW_DEVICE void wait_for_flag(const u64* flag, u64 value) {
  asm volatile(
      "{.reg .pred p; .reg .u64 seen;"
      "RETRY: ld.acquire.gpu.global.u64 seen, [%0]; setp.ne.u64 p, seen, %1; @p bra RETRY;}"
      :
      : "l"(flag), "l"(value)
      : "memory");
}

// For kernels launched with `overlap`, which may touch global memory only after the wait.
TW_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
TW_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace tw
