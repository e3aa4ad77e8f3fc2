// What every device header needs. No CUDA header is included anywhere, so NVRTC alone compiles the kernels.
#pragma once

#define TW_DEVICE __device__ __forceinline__

namespace tw {

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Instructions address shared memory by a 32-bit offset, not by a generic pointer.
TW_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The same value, with its origin hidden. The compiler likes to take an address apart and keep the pieces, or each
// constant offset from it, in registers of their own.
TW_DEVICE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}
template <class T>
TW_DEVICE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

TW_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

TW_DEVICE constexpr int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }
TW_DEVICE int clamp(int value, int lowest, int highest) { return min(max(value, lowest), highest); }

}  // namespace tw
