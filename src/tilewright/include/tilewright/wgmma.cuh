// Hopper's warpgroup matrix products: 64 rows at a time, 16 to each warp, running while the threads go on.
#pragma once
#include <tilewright/tile.cuh>

namespace tw::wgmma {

constexpr int ROWS = WARPGROUP_WARPS * FRAGMENT_ROWS;

// A place in a swizzled tile: the low word of the instruction's matrix descriptor, in units of 16 bytes.
struct Descriptor {
  // The other word never changes: the 128-byte swizzle, and the bytes between groups of eight rows.
  static constexpr u32 HIGH = 1 << 30 | SWIZZLE_BYTES / 16;
  u32 low;

  template <class Tile>
  static TW_DEVICE Descriptor of(const Tile& tile) {
    return {(shared_address(&tile) & 0x3ffff) / 16 | Tile::PANEL_BYTES / 16 << 16};
  }

  TW_DEVICE Descriptor operator+(u32 bytes) const { return {low + bytes / 16}; }
};

// The instruction names each accumulator register, and PTX has no loops; hence these lists.
// clang-format off
#define TW_NAMES_4 "%0, %1, %2, %3"
#define TW_NAMES_8 TW_NAMES_4 ", %4, %5, %6, %7"
#define TW_NAMES_16 TW_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TW_NAMES_32 TW_NAMES_16 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TW_NAMES_40 TW_NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39"
#define TW_NAMES_48 TW_NAMES_40 ", " \
  "%40, %41, %42, %43, %44, %45, %46, %47"
#define TW_NAMES_64 TW_NAMES_48 ", " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TW_NAMES_96 TW_NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TW_NAMES_128 TW_NAMES_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define TW_RUN_4(i) "+f"(d.values[i]), "+f"(d.values[i + 1]), "+f"(d.values[i + 2]), "+f"(d.values[i + 3])
#define TW_RUN_8(i) TW_RUN_4(i), TW_RUN_4(i + 4)
#define TW_RUN_16(i) TW_RUN_8(i), TW_RUN_8(i + 8)
#define TW_SUMS_4 TW_RUN_4(0)
#define TW_SUMS_8 TW_RUN_8(0)
#define TW_SUMS_16 TW_RUN_16(0)
#define TW_SUMS_32 TW_RUN_16(0), TW_RUN_16(16)
#define TW_SUMS_40 TW_SUMS_32, TW_RUN_8(32)
#define TW_SUMS_48 TW_SUMS_40, TW_RUN_8(40)
#define TW_SUMS_64 TW_SUMS_48, TW_RUN_16(48)
#define TW_SUMS_96 TW_SUMS_64, TW_RUN_16(64), TW_RUN_16(80)
#define TW_SUMS_128 TW_SUMS_96, TW_RUN_16(96), TW_RUN_16(112)

// d = a b + (accumulate ? d : 0), 16 deep, with `a` in shared memory or in registers.
// The capitals after SIZE are the names of the operands that follow the accumulator's.
#define TW_DEFINE_WGMMA(Element, TYPE, N, SIZE, ACCUMULATE, HIGH_WORD, B, TRANSPOSE, A, REST_OF_A)              \
  template <bool B_ROWS_ARE_DEPTH, bool A_ROWS_ARE_DEPTH = false>                                               \
  TW_DEVICE void issue(Element, Accumulator<N>& d, Descriptor a, Descriptor b, bool accumulate) {               \
    asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.u32 p, " ACCUMULATE ", 0;"                             \
                 "mov.b64 a, {" A ", " HIGH_WORD "}; mov.b64 b, {" B ", " HIGH_WORD "};"                        \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                                \
                 " {" TW_NAMES_##SIZE "}, a, b, p, 1, 1, " TRANSPOSE " >> 1, " TRANSPOSE " & 1;}"               \
                 : TW_SUMS_##SIZE                                                                               \
                 : "r"(u32(accumulate)), "n"(Descriptor::HIGH), "r"(b.low),                                     \
                   "n"(2 * A_ROWS_ARE_DEPTH + B_ROWS_ARE_DEPTH), "r"(a.low));                                   \
  }                                                                                                             \
  template <bool B_ROWS_ARE_DEPTH>                                                                              \
  TW_DEVICE void issue(Element, Accumulator<N>& d, const Slice& a, Descriptor b, bool accumulate) {             \
    asm volatile("{.reg .pred p; .reg .b64 b; setp.ne.u32 p, " ACCUMULATE ", 0;"                                \
                 "mov.b64 b, {" B ", " HIGH_WORD "};"                                                           \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                                \
                 " {" TW_NAMES_##SIZE "}, {" A ", " REST_OF_A "}, b, p, 1, 1, " TRANSPOSE ";}"                  \
                 : TW_SUMS_##SIZE                                                                               \
                 : "r"(u32(accumulate)), "n"(Descriptor::HIGH), "r"(b.low), "n"(int(B_ROWS_ARE_DEPTH)),         \
                   "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]));                         \
  }

#define TW_DEFINE_WGMMAS(...) TW_DEFINE_WGMMA(Float16, "f16", __VA_ARGS__) TW_DEFINE_WGMMA(BFloat16, "bf16", __VA_ARGS__)
TW_DEFINE_WGMMAS(8, 4, "%4", "%5", "%6", "%7", "%8", "%9, %10, %11")
TW_DEFINE_WGMMAS(16, 8, "%8", "%9", "%10", "%11", "%12", "%13, %14, %15")
TW_DEFINE_WGMMAS(32, 16, "%16", "%17", "%18", "%19", "%20", "%21, %22, %23")
TW_DEFINE_WGMMAS(64, 32, "%32", "%33", "%34", "%35", "%36", "%37, %38, %39")
TW_DEFINE_WGMMAS(80, 40, "%40", "%41", "%42", "%43", "%44", "%45, %46, %47")
TW_DEFINE_WGMMAS(96, 48, "%48", "%49", "%50", "%51", "%52", "%53, %54, %55")
TW_DEFINE_WGMMAS(128, 64, "%64", "%65", "%66", "%67", "%68", "%69, %70, %71")
TW_DEFINE_WGMMAS(192, 96, "%96", "%97", "%98", "%99", "%100", "%101, %102, %103")
TW_DEFINE_WGMMAS(256, 128, "%128", "%129", "%130", "%131", "%132", "%133, %134, %135")
// clang-format on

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

// Where slice number `slice` starts in a tile whose columns are the product's depth.
template <class Tile>
TW_DEVICE constexpr u32 slice_offset(int slice) {
  return slice / PANEL_SLICES * Tile::PANEL_BYTES + slice % PANEL_SLICES * SLICE_COLUMNS * HALF_BYTES;
}

// Starts d = a b^T, or d += a b^T, with the 64 rows of `a` from `first_row` on.
template <class Element, int N, int DEPTH, int A_ROWS>
TW_DEVICE void start_times_transposed(Accumulator<N>& d, const SwizzledTile<A_ROWS, DEPTH>& a,
                                      const SwizzledTile<N, DEPTH>& b, int first_row = 0, bool accumulate = false) {
  const Descriptor first = Descriptor::of(b);
  fence();
#pragma unroll
  for (int slice = 0; slice < DEPTH / SLICE_COLUMNS; ++slice) {
    const Descriptor left =
        Descriptor::of(a) + first_row * PANEL_ROW_BYTES + slice_offset<SwizzledTile<A_ROWS, DEPTH>>(slice);
    issue<false>(Element(), d, left, first + slice_offset<SwizzledTile<N, DEPTH>>(slice), accumulate || slice > 0);
  }
  commit();
}

// Starts d += a b^T, with one panel of `b`.
template <class Element, int N, int DEPTH>
TW_DEVICE void start_times_panel_transposed(Accumulator<N>& d, const Slice (&a)[PANEL_SLICES],
                                            const SwizzledTile<N, DEPTH>& b, int panel) {
  const Descriptor first = Descriptor::of(b);
  fence();
#pragma unroll
  for (int slice = 0; slice < PANEL_SLICES; ++slice) {
    issue<false>(Element(), d, a[slice], first + slice_offset<SwizzledTile<N, DEPTH>>(panel * PANEL_SLICES + slice),
                 true);
  }
  commit();
}

// Starts d = a^T b, with one panel of `a`, and the N columns of `b` from a panel on.
template <class Element, int N, int DEPTH, int A_COLUMNS, int B_COLUMNS>
TW_DEVICE void start_transposed_times(Accumulator<N>& d, const SwizzledTile<DEPTH, A_COLUMNS>& a, int a_panel,
                                      const SwizzledTile<DEPTH, B_COLUMNS>& b, int b_panel) {
  const Descriptor left = Descriptor::of(a) + a_panel * a.PANEL_BYTES;
  const Descriptor right = Descriptor::of(b) + b_panel * b.PANEL_BYTES;
  fence();
#pragma unroll
  for (int slice = 0; slice < DEPTH / SLICE_COLUMNS; ++slice) {
    const u32 rows = slice * SLICE_COLUMNS * PANEL_ROW_BYTES;
    issue<true, true>(Element(), d, left + rows, right + rows, slice > 0);
  }
  commit();
}

// Starts d = a b, or d += a b.
template <class Element, int N, int DEPTH>
TW_DEVICE void start_times(Accumulator<N>& d, const Slice (&a)[DEPTH / SLICE_COLUMNS], const SwizzledTile<DEPTH, N>& b,
                           bool accumulate) {
  const Descriptor first = Descriptor::of(b);
  fence();
#pragma unroll
  for (int slice = 0; slice < DEPTH / SLICE_COLUMNS; ++slice) {
    issue<true>(Element(), d, a[slice], first + slice * SLICE_COLUMNS * PANEL_ROW_BYTES, accumulate || slice > 0);
  }
  commit();
}

}  // namespace tw::wgmma
