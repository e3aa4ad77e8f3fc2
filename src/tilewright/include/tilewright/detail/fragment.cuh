// Matrices of 16 rows spread over the registers of a warp, as tensor cores take and give them.
//
// A quad of four neighbouring lanes shares two rows, eight apart. Of every eight columns, each lane holds two.
#pragma once
#include <tilewright/detail/threads.cuh>

namespace tw {

constexpr int FRAGMENT_ROWS = 16;
constexpr int ROWS_PER_LANE = 2;
constexpr int SLICE_BYTES = 32;    // the depth of one tensor-core instruction
constexpr int SLICE_COLUMNS = 16;  // the same in halves

// 16 x 16 halves, in pairs.
struct Slice {
  u32 pairs[4];

  // Each lane names the address of one 16-byte chunk: row `lane % 16`, from column `lane / 16 * 8`.
  TW_DEVICE void load(u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
  }

  TW_DEVICE void store(u32 address) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
};

// 16 x COLUMNS float32 sums. Index it only with constants, or it moves to local memory.
template <int COLUMNS>
struct Accumulator {
  static constexpr int SIZE = COLUMNS / 2;
  static constexpr int PER_ROW = SIZE / ROWS_PER_LANE;
  static constexpr int SLICES = COLUMNS / SLICE_COLUMNS;

  float values[SIZE];

  // The i-th value that this lane holds of its r-th row, and where that lies in the matrix.
  TW_DEVICE float& at(int r, int i) { return values[i / 2 * 4 + r * 2 + i % 2]; }
  static TW_DEVICE int row(int lane, int r) { return lane / 4 + r * 8; }
  static TW_DEVICE int column(int lane, int i) { return lane % 4 * 2 + i / 2 * 8 + i % 2; }

  // As one 16-byte access takes them.
  TW_DEVICE float4 four(int i) const {
    return {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
  }

  TW_DEVICE void scale_rows(const float (&factors)[ROWS_PER_LANE]) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
      values[i] *= factors[i / 2 % ROWS_PER_LANE];
    }
  }

  template <class Element>
  TW_DEVICE Slice rounded(int slice) const {
    Slice result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      result.pairs[i] = Element::pack(values[slice * 8 + i * 2], values[slice * 8 + i * 2 + 1]);
    }
    return result;
  }
};

TW_DEVICE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

TW_DEVICE float quad_sum(float value) {
  value += __shfl_xor_sync(ALL_LANES, value, 1);
  return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// Word j of a quad's lane i becomes word i of its lane j.
TW_DEVICE void quad_transpose(u32 (&words)[4], int lane) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? received : words[i];
      words[i + bit] = upper ? words[i + bit] : received;
    }
  }
}

}  // namespace tw
