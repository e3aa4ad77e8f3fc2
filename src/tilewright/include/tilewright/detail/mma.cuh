// The warp-wide tensor-core product of Ampere and later, and the loads that feed it.
#pragma once
#include <tilewright/detail/fragment.cuh>
#include <tilewright/detail/numeric.cuh>

namespace tw::mma {

// As `Slice::load`, with each of the four 8 x 8 fragments transposed.
TW_DEVICE void load_transposed(Slice& slice, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(slice.pairs[0]), "=r"(slice.pairs[1]), "=r"(slice.pairs[2]), "=r"(slice.pairs[3])
               : "r"(address)
               : "memory");
}

// clang-format off
#define TW_DEFINE_MMA(Element, TYPE)                                                                   \
  TW_DEVICE void m16n8k16(Element, float* d, const u32* a, const u32* b) {                             \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"                         \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                  \
  }
TW_DEFINE_MMA(Float16, "f16")
TW_DEFINE_MMA(BFloat16, "bf16")
// clang-format on

// Adds a b to the 16 columns of d that make its slice number `slice`. `b` holds eight columns, then the other eight.
template <class Element, int N>
TW_DEVICE void accumulate(Accumulator<N>& d, int slice, const Slice& a, const Slice& b) {
  m16n8k16(Element(), d.values + slice * 8, a.pairs, b.pairs);
  m16n8k16(Element(), d.values + slice * 8 + 4, a.pairs, b.pairs + 2);
}

// Goes through a product's depth of SLICES, STEP of them at a time: first `load` for each, then `multiply` for each.
// With AHEAD, a step's loads come before the multiplications of the step before it.
template <int SLICES, int STEP, bool AHEAD, class Load, class Multiply>
TW_DEVICE void in_steps(Load load, Multiply multiply) {
  constexpr int LEAD = AHEAD ? STEP : 0;
#pragma unroll
  for (int first = -LEAD; first < SLICES; first += STEP) {
#pragma unroll
    for (int slice = first + LEAD; slice < first + LEAD + STEP; ++slice) {
      if (slice < SLICES) load(slice);
    }
#pragma unroll
    for (int slice = first; slice < first + STEP; ++slice) {
      if (slice >= 0 && slice < SLICES) multiply(slice);
    }
  }
}

}  // namespace tw::mma
