// A matrix of halves in shared memory, in the layout that TMA writes and wgmma reads.
#pragma once
#include <tilewright/fragment.cuh>
#include <tilewright/numeric.cuh>

namespace tw {

constexpr int PANEL_ROW_BYTES = 128;
constexpr int PANEL_COLUMNS = PANEL_ROW_BYTES / HALF_BYTES;
constexpr int PANEL_SLICES = PANEL_COLUMNS / SLICE_COLUMNS;
constexpr int SWIZZLE_ROWS = 8;
constexpr int SWIZZLE_BYTES = SWIZZLE_ROWS * PANEL_ROW_BYTES;

// Panels of 64 columns lie one after another. Within a panel's row, the 16-byte chunks are permuted by the row's
// number, so that the same chunk of eight rows falls in eight different groups of banks.
template <int ROWS, int COLUMNS>
struct alignas(SWIZZLE_BYTES) SwizzledTile {
  static_assert(ROWS % SWIZZLE_ROWS == 0 && COLUMNS % SLICE_COLUMNS == 0);
  static constexpr int PANELS = ceil_div(COLUMNS, PANEL_COLUMNS);  // the last may be partly unused
  static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES;

  char panels[PANELS][PANEL_BYTES];

  // What this lane passes to `Slice::load` or `Slice::store` for the 16 rows from `first_row` on.
  TW_DEVICE u32 slice_address(int first_row, int slice, int lane) const {
    const int row = first_row + lane % FRAGMENT_ROWS;
    const int chunk = slice % PANEL_SLICES * 2 + lane / FRAGMENT_ROWS;
    return shared_address(panels[slice / PANEL_SLICES]) + row * PANEL_ROW_BYTES + (chunk ^ lane % SWIZZLE_ROWS) * 16;
  }
};

}  // namespace tw
