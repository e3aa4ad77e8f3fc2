// The half-precision types and the approximate float32 instructions.
#pragma once
#include <tilewright/base.cuh>

namespace tw {

// Kernels never compute on a single half: they move them in pairs and multiply them on tensor cores.
struct Float16 {
  static TW_DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct BFloat16 {
  static TW_DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

constexpr int HALF_BYTES = 2;
constexpr float LN_2 = 0.69314718056f;

TW_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

TW_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TW_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace tw
