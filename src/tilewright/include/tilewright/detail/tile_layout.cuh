// A matrix in shared memory, in the layout that TMA writes and wgmma reads.
#pragma once
#include <tilewright/detail/fragment.cuh>
#include <tilewright/detail/numeric.cuh>

namespace tw {

// The widest swizzle, and what a panel then holds of halves.
constexpr int PANEL_ROW_BYTES = 128;
constexpr int PANEL_COLUMNS = PANEL_ROW_BYTES / HALF_BYTES;
constexpr int PANEL_SLICES = PANEL_COLUMNS / SLICE_COLUMNS;
constexpr int SWIZZLE_ROWS = 8;

namespace detail {

// tile_map.py mirrors these two.
TW_DEVICE constexpr int widest_swizzle(int row_bytes) {
  return row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 ? 64 : row_bytes % 32 == 0 ? 32 : 0;
}

// The longest side of a box that divides `side`, in multiples of `unit`.
TW_DEVICE constexpr int box_side(int side, int unit) {
  int box = 256;
  while (box > unit && side % box != 0)
    box -= unit;
  return box;
}

}  // namespace detail

// Panels of SWIZZLE bytes a row lie one after another. Within a panel's row, the 16-byte chunks are permuted by the
// row's number, so that the same chunk of eight rows falls in eight different groups of banks. The default swizzle
// divides the rows, so nothing is padded. With one that does not, the last panel is partly unused.
template <class T, int ROWS_, int COLUMNS_, int SWIZZLE_ = detail::widest_swizzle(COLUMNS_ * sizeof(T))>
struct alignas(SWIZZLE_ ? SWIZZLE_ROWS * SWIZZLE_ : 128) Tile {
  using Element = T;
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, SWIZZLE = SWIZZLE_;
  static_assert(sizeof(T) <= 8 && 8 % sizeof(T) == 0, "a tile's elements have 1, 2, 4 or 8 bytes");
  static_assert(ROWS > 0 && ROWS % SWIZZLE_ROWS == 0, "a tile has a multiple of 8 rows");
  static_assert(COLUMNS > 0 && COLUMNS * sizeof(T) % 16 == 0, "a tile's rows are a multiple of 16 bytes");
  static_assert(SWIZZLE == detail::widest_swizzle(SWIZZLE) || SWIZZLE == 0, "the swizzle is 0, 32, 64 or 128 bytes");

  static constexpr int PANEL_WIDTH = SWIZZLE ? SWIZZLE / sizeof(T) : detail::box_side(COLUMNS, 16 / sizeof(T));
  static constexpr int PANELS = ceil_div(COLUMNS, PANEL_WIDTH);
  static constexpr int ROW_BYTES = PANEL_WIDTH * sizeof(T);  // of a panel
  static constexpr int PANEL_BYTES = ROWS * ROW_BYTES;

  char panels[PANELS][PANEL_BYTES];

  TW_DEVICE T& operator()(u32 row, u32 column) { return *reinterpret_cast<T*>(panels[0] + offset(row, column)); }
  TW_DEVICE const T& operator()(u32 row, u32 column) const { return const_cast<Tile&>(*this)(row, column); }

  // What this lane passes to `Slice::load` or `Slice::store` for the 16 rows from `first_row` on.
  TW_DEVICE u32 slice_address(int first_row, int slice, int lane) const {
    constexpr int SLICES = ROW_BYTES / SLICE_BYTES;
    static_assert(ROW_BYTES % SLICE_BYTES == 0, "a fragment takes 32 bytes of a row at a time");
    const int row = first_row + lane % FRAGMENT_ROWS;
    const int chunk = slice % SLICES * 2 + lane / FRAGMENT_ROWS;
    return shared_address(panels[slice / SLICES]) + row * ROW_BYTES + (chunk ^ permutation(lane)) * 16;
  }

  // In bytes, before the swizzle.
  static TW_DEVICE constexpr int column_offset(int column) {
    return column / PANEL_WIDTH * PANEL_BYTES + column % PANEL_WIDTH * sizeof(T);
  }

 private:
  static TW_DEVICE int permutation(int row) { return SWIZZLE ? row % SWIZZLE_ROWS * SWIZZLE / 128 : 0; }
  static TW_DEVICE u32 offset(u32 row, u32 column) {
    const u32 in_row = column % PANEL_WIDTH * sizeof(T) ^ permutation(row % SWIZZLE_ROWS) * 16;
    return column / PANEL_WIDTH * PANEL_BYTES + row * ROW_BYTES + in_row;
  }
};

// For head dims such as 80: fewer and wider boxes than the swizzle that divides them would take.
template <class T, int ROWS, int COLUMNS>
using PaddedTile = Tile<T, ROWS, COLUMNS, PANEL_ROW_BYTES>;

}  // namespace tw
