// Matrices of 16 rows spread over the registers of a warp, as tensor cores take and give them.
//
// A quad of four neighbouring lanes shares two rows, eight apart. Of every eight columns, each lane holds two.
#pragma once
#include <tilewright/detail/numeric.cuh>
#include <tilewright/detail/threads.cuh>

namespace tw {

constexpr int FRAGMENT_ROWS = 16;
constexpr int ROWS_PER_LANE = 2;
constexpr int SLICE_BYTES = 32;    // the depth of one tensor-core instruction
constexpr int SLICE_COLUMNS = 16;  // the same in halves

// Four warps together hold 64 rows. These are this thread's lane, and the first of its warp's rows.
TW_DEVICE u32 lane_in_warp() { return thread_in_block() % WARP_SIZE; }
TW_DEVICE u32 row_of_warp() { return thread_in_block() / WARP_SIZE % WARPGROUP_WARPS * FRAGMENT_ROWS; }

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

  // That address, for a warpgroup's slices whose corner is at this place in a tile.
  template <class Tile>
  static TW_DEVICE u32 address_in(const Tile& tile, u32 row, u32 column) {
    constexpr u32 CHUNK = SLICE_BYTES / 2 / sizeof(typename Tile::Element);
    const u32 lane = lane_in_warp();
    return shared_address(&tile(row + row_of_warp() + lane % FRAGMENT_ROWS, column + lane / FRAGMENT_ROWS * CHUNK));
  }
};

// 16 x COLUMNS float32 sums. Index it only with constants, or it moves to local memory.
template <int COLUMNS>
struct Accumulator {
  static_assert(COLUMNS % 8 == 0, "an accumulator has a multiple of 8 columns");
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

  // The rest is for the four warps of a warpgroup, and counts rows from 0 to 63.

  // Replaces each value with `change(value, row, column)`.
  template <class Change>
  TW_DEVICE void map(Change change) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
      const int r = i % ROWS_PER_LANE, n = i / ROWS_PER_LANE;
      at(r, n) = change(at(r, n), int(row_of_warp()) + row(lane_in_warp(), r), column(lane_in_warp(), n));
    }
  }

  // Rounds them to the tile's type. `first_column` is a multiple of 8.
  template <class Tile>
  TW_DEVICE void store(Tile& tile, u32 first_row = 0, u32 first_column = 0) const {
    using Element = Number<typename Tile::Element>;
    static_assert(IS_AMONG<Element, Float32, Float16, BFloat16, Float8, Float8E5M2>,
                  "an accumulator is stored as float32, float16, bfloat16 or FP8");
    static_assert(Tile::ROWS >= WARPGROUP_WARPS * FRAGMENT_ROWS && Tile::COLUMNS >= COLUMNS,
                  "the tile is smaller than the accumulator");
    if constexpr (sizeof(Element) == HALF_BYTES && COLUMNS % SLICE_COLUMNS == 0) {
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        rounded<Element>(slice).store(Slice::address_in(tile, first_row, first_column + slice * SLICE_COLUMNS));
      }
    } else {
#pragma unroll
      for (int i = 0; i < SIZE; i += 2) {
        auto pair = Element::pack(values[i], values[i + 1]);
        const u32 own_row = row_of_warp() + row(lane_in_warp(), i / 2 % ROWS_PER_LANE);
        reinterpret_cast<decltype(pair)&>(tile(first_row + own_row, first_column + column(lane_in_warp(), i / 4 * 2))) =
            pair;
      }
    }
  }
  template <class Part, class... Place>
  TW_DEVICE void store(const Part&&, Place...) const {
    static_assert(sizeof(Part) == 0, "a part is only an operand of mma: call store(tile, first_row, first_column)");
  }
};

// A warpgroup's 64 x COLUMNS values of type T, as the left operand of `wgmma::mma`.
template <class T, int COLUMNS>
struct Fragment {
  static_assert(IS_AMONG<Number<T>, Float16, BFloat16, Float8, Float8E5M2>,
                "a fragment holds float16, bfloat16 or FP8");
  static_assert(COLUMNS * sizeof(T) % SLICE_BYTES == 0, "a fragment has a multiple of 16 columns, or of 32 in FP8");
  static constexpr int SLICES = COLUMNS * sizeof(T) / SLICE_BYTES;

  Slice slices[SLICES];

  Fragment() = default;

  TW_DEVICE explicit Fragment(const Accumulator<COLUMNS>& sums) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if constexpr (sizeof(T) == HALF_BYTES) {
        slices[slice] = sums.template rounded<Number<T>>(slice);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          slices[slice].pairs[i] = four_bytes(sums.values + slice * 16 + i / 2 * 8 + i % 2 * 2);
        }
      }
    }
  }

  // `first_column` is a multiple of 16 bytes.
  template <class Tile>
  TW_DEVICE void load(const Tile& tile, u32 first_row = 0, u32 first_column = 0) {
    static_assert(IS_AMONG<Number<typename Tile::Element>, Number<T>>, "the tile and the fragment differ in type");
    static_assert(Tile::ROWS >= WARPGROUP_WARPS * FRAGMENT_ROWS && Tile::COLUMNS >= COLUMNS,
                  "the tile is smaller than the fragment");
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      slices[slice].load(Slice::address_in(tile, first_row, first_column + slice * (COLUMNS / SLICES)));
    }
  }

 private:
  // Of 16 columns, a lane has two pairs, eight apart. In FP8 it needs four neighbours, which two lanes have.
  static TW_DEVICE u32 four_bytes(const float* row) {
    const u32 own = Number<T>::pack(row[0], row[1]) | u32(Number<T>::pack(row[4], row[5])) << 16;
    const u32 lane = lane_in_warp(), first = lane % 2 * 2;
    const u32 low = __shfl_sync(ALL_LANES, own, first, 4), high = __shfl_sync(ALL_LANES, own, first + 1, 4);
    return __byte_perm(low, high, lane & 2 ? 0x7632 : 0x5410);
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
