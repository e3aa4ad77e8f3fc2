// What operations.py names, beside CUDA's own functions and those of captures.cuh.
#pragma once
#include "device/captures.cuh"

namespace tw::attention {

TW_DEVICE i64 within(i64 index, i64 size) { return min(min(u64(index), u64(index) + u64(size)), u64(size) - 1); }

// Rounded down. The multiplier comes without its top bit.
TW_DEVICE int quotient(int x, int multiplier, int shift) {
  const int sign = x >> 31;
  return int(__umulhi(u32(x ^ sign) << 1, u32(multiplier) | 1u << 31) >> shift) ^ sign;
}

TW_DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-LOG2_E * x)); }

}  // namespace tw::attention
