// Hopper's warpgroup matrix products: 64 rows at a time, 16 to each warp, running while the threads go on.
#pragma once
#include <tilewright/detail/wgmma_instruction.cuh>
#include <tilewright/tile.cuh>

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "wgmma needs a Hopper GPU: compute capability 9.0, and no later one"
#endif

namespace tw {

// ROWS x COLUMNS of a tile, as an operand of `mma`. With TRANSPOSED, the operand is their transpose.
template <class Whole, int ROWS, int COLUMNS, bool TRANSPOSED = false>
struct TilePart {
  const Whole& tile;
  u32 offset;  // in bytes
};

namespace detail {

template <class T, int ROWS, int COLUMNS, int SWIZZLE>
TW_DEVICE auto as_part(const Tile<T, ROWS, COLUMNS, SWIZZLE>& tile) {
  return TilePart<Tile<T, ROWS, COLUMNS, SWIZZLE>, ROWS, COLUMNS>{tile, 0};
}
template <class Whole, int ROWS, int COLUMNS, bool TRANSPOSED>
TW_DEVICE auto as_part(TilePart<Whole, ROWS, COLUMNS, TRANSPOSED> part) {
  return part;
}
template <class Other>
TW_DEVICE auto as_part(const Other&) {
  static_assert(sizeof(Other) == 0,
                "expected a tile or a part of one; only mma's a may be in registers, as a Fragment");
}

template <int ROWS, class Whole, int ALL_ROWS, int COLUMNS, bool TRANSPOSED>
TW_DEVICE auto row_part(TilePart<Whole, ALL_ROWS, COLUMNS, TRANSPOSED> of, int index) {
  static_assert(!TRANSPOSED, "take the part first, and then transpose it");
  static_assert(ROWS <= ALL_ROWS && ROWS % SWIZZLE_ROWS == 0, "a part has a multiple of 8 of the tile's rows");
  return TilePart<Whole, ROWS, COLUMNS>{of.tile, of.offset + index * ROWS * Whole::ROW_BYTES};
}

template <int COLUMNS, class Whole, int ROWS, int ALL_COLUMNS, bool TRANSPOSED>
TW_DEVICE auto column_part(TilePart<Whole, ROWS, ALL_COLUMNS, TRANSPOSED> of, int index) {
  static_assert(!TRANSPOSED, "take the part first, and then transpose it");
  static_assert(COLUMNS <= ALL_COLUMNS, "the part is wider than the tile");
  static_assert(COLUMNS == ALL_COLUMNS || COLUMNS % Whole::PANEL_WIDTH == 0 || Whole::PANEL_WIDTH % COLUMNS == 0,
                "a part's rows must be a multiple of the swizzle's bytes, or divide them");
  return TilePart<Whole, ROWS, COLUMNS>{of.tile, of.offset + Whole::column_offset(index * COLUMNS)};
}

template <class Whole, int ROWS, int COLUMNS, bool TRANSPOSED>
TW_DEVICE auto transposed(TilePart<Whole, ROWS, COLUMNS, TRANSPOSED> of) {
  return TilePart<Whole, ROWS, COLUMNS, !TRANSPOSED>{of.tile, of.offset};
}

}  // namespace detail

// Of a tile or a part of one. `index` counts parts: rows 64 to 127 are `row_part<64>(tile, 1)`. Nothing is moved.
template <int ROWS, class Matrix>
TW_DEVICE auto row_part(const Matrix& matrix, int index) {
  return detail::row_part<ROWS>(detail::as_part(matrix), index);
}
template <int COLUMNS, class Matrix>
TW_DEVICE auto column_part(const Matrix& matrix, int index) {
  return detail::column_part<COLUMNS>(detail::as_part(matrix), index);
}
template <class Matrix>
TW_DEVICE auto transposed(const Matrix& matrix) {
  return detail::transposed(detail::as_part(matrix));
}

// Of an accumulator it is a copy, which costs nothing if `index` is known when compiling.
template <int COLUMNS, int ALL_COLUMNS>
TW_DEVICE Accumulator<COLUMNS> column_part(const Accumulator<ALL_COLUMNS>& sums, int index) {
  static_assert(COLUMNS <= ALL_COLUMNS && COLUMNS % 8 == 0, "a part has a multiple of 8 of the accumulator's columns");
  Accumulator<COLUMNS> part;
#pragma unroll
  for (int i = 0; i < part.SIZE; ++i) {
    part.values[i] = sums.values[index * part.SIZE + i];
  }
  return part;
}

namespace wgmma {

constexpr int ROWS = WARPGROUP_WARPS * FRAGMENT_ROWS;

TW_DEVICE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TW_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the latest PENDING products are done, so that their operands may change.
template <int PENDING>
TW_DEVICE void wait_for_operands() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The same, with `result` among them.
template <int PENDING, int N>
TW_DEVICE void wait(Accumulator<N>& result) {
  wait_for_operands<PENDING>();
#pragma unroll
  for (int i = 0; i < result.SIZE; ++i) {
    asm volatile("" : "+f"(result.values[i])::"memory");  // keeps the compiler from reading it any earlier
  }
}

namespace detail {

// An operand as the instruction takes it: SIDE x DEPTH, a slice of the depth at a time.
template <class Whole, int SIDE_, int DEPTH_, bool DOWN_>
struct InShared {
  using Element = Number<typename Whole::Element>;
  static constexpr int SIDE = SIDE_, DEPTH = DEPTH_;
  static constexpr bool DOWN = DOWN_;  // the depth runs down the tile's rows
  static constexpr bool IN_REGISTERS = false;
  static_assert(Whole::SWIZZLE != 0, "mma needs a swizzled tile, whose rows are a multiple of 32 bytes");

  static constexpr u32 MODE = Whole::SWIZZLE == 128 ? 1 : Whole::SWIZZLE == 64 ? 2 : 3;
  Descriptor<MODE << 30 | SWIZZLE_ROWS * Whole::SWIZZLE / 16> first;

  TW_DEVICE InShared(const Whole& tile, u32 offset)
      : first{((shared_address(&tile) & 0x3ffff) / 16 | Whole::PANEL_BYTES / 16 << 16) + offset / 16} {}

  TW_DEVICE auto operator[](int slice) const {
    const int depth = slice * SLICE_BYTES / sizeof(Element);
    return first + (DOWN ? depth * Whole::ROW_BYTES : Whole::column_offset(depth));
  }
};

template <class T, int SLICES>
struct InRegisters {
  using Element = T;
  static constexpr int SIDE = ROWS, DEPTH = SLICES * SLICE_BYTES / sizeof(T);
  static constexpr bool DOWN = false, IN_REGISTERS = true;

  const Slice (&slices)[SLICES];

  TW_DEVICE const Slice& operator[](int slice) const { return slices[slice]; }
};

template <bool IS_B, class Whole, int R, int C, bool TRANSPOSED>
TW_DEVICE auto in_shared(TilePart<Whole, R, C, TRANSPOSED> part) {
  constexpr bool DOWN = IS_B != TRANSPOSED;
  return InShared<Whole, DOWN ? C : R, DOWN ? R : C, DOWN>(part.tile, part.offset);
}

// Bare slices are taken to hold the other operand's type.
template <class Other, int SLICES>
TW_DEVICE auto left_operand(const Slice (&slices)[SLICES]) {
  return InRegisters<Other, SLICES>{slices};
}
template <class Other, class T, int COLUMNS>
TW_DEVICE auto left_operand(const Fragment<T, COLUMNS>& fragment) {
  return left_operand<Number<T>>(fragment.slices);
}
template <class Other, class Matrix>
TW_DEVICE auto left_operand(const Matrix& matrix) {
  return in_shared<false>(tw::detail::as_part(matrix));
}

template <int N, class A, class B>
TW_DEVICE void multiply(Accumulator<N>& d, A a, B b, bool accumulate) {
  using Left = typename A::Element;
  using Right = typename B::Element;
  constexpr bool HALVES = IS_AMONG<Left, Float16, BFloat16> && IS_AMONG<Right, Left>;
  constexpr bool FP8 = IS_AMONG<Left, Float8, Float8E5M2> && IS_AMONG<Right, Float8, Float8E5M2>;
  constexpr bool IS_WIDTH = N % 8 == 0 && N <= 256;
  static_assert(HALVES || FP8, "mma takes a and b both in float16, both in bfloat16, or both in FP8");
  static_assert(IS_WIDTH, "mma's accumulator has a multiple of 8 columns, up to 256");
  static_assert(A::SIDE == ROWS, "mma's a has 64 rows: take row_part<64>(a, index) of a taller tile");
  static_assert(B::SIDE == N, "mma's b has as many columns as the accumulator: is transposed(b) meant?");
  static_assert(A::DEPTH == B::DEPTH, "mma's a has as many columns as b has rows");
  static_assert(A::DEPTH * sizeof(Left) % SLICE_BYTES == 0, "mma's depth is a multiple of 16, or of 32 in FP8");
  static_assert(!FP8 || !(A::DOWN || B::DOWN),
                "in FP8 the depth runs along both tiles' rows: mma(d, a, transposed(b))");

  if constexpr ((HALVES || FP8) && IS_WIDTH) {  // or the messages above would drown in others
    fence();
#pragma unroll
    for (int slice = 0; slice < A::DEPTH * sizeof(Left) / SLICE_BYTES; ++slice) {
      const bool adds = accumulate || slice > 0;
      if constexpr (FP8) {
        issue<Left, Right, Flags<>>(d, a[slice], b[slice], adds);
      } else if constexpr (A::IN_REGISTERS) {
        issue<Left, Right, Flags<B::DOWN>>(d, a[slice], b[slice], adds);
      } else {
        issue<Left, Right, Flags<A::DOWN, B::DOWN>>(d, a[slice], b[slice], adds);
      }
    }
    commit();
  }
}

}  // namespace detail

// Starts d += a b, or d = a b, as one product for `wait` to count. All four warps of a warpgroup call it.
// `a` is 64 x depth, in shared memory or in registers, and `b` is depth x N, in shared memory.
template <int N, class A, class B>
TW_DEVICE void mma(Accumulator<N>& d, const A& a, const B& b, bool accumulate = true) {
  const auto right = detail::in_shared<true>(tw::detail::as_part(b));
  detail::multiply(d, detail::left_operand<typename decltype(right)::Element>(a), right, accumulate);
}

}  // namespace wgmma
}  // namespace tw
