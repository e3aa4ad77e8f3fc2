// What operations.py names, beside CUDA's own functions and those of captures.cuh.
#pragma once
#include "device/captures.cuh"

namespace tw::attention {

TW_DEVICE i64 within(i64 index, i64 size) { return min(min(u64(index), u64(index) + u64(size)), u64(size) - 1); }

TW_DEVICE bool below(int x, int end) { return u32(x) < u32(end); }
TW_DEVICE bool below(i64 x, i64 end) { return u64(x) < u64(end); }

// Of an x that is not negative. The multiplier comes without its top bit.
TW_DEVICE int quotient(int x, int multiplier, int shift) {
  return __umulhi(u32(x) << 1, u32(multiplier) | 1u << 31) >> shift;
}

TW_DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-LOG2_E * x)); }

}  // namespace tw::attention
