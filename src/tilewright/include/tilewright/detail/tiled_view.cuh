// How CUDA kernels reach a (batch, sequence, heads, dim) tensor through TMA. tiled_view.py makes one.
//
// TMA cuts a box off only at the end of an axis, and a sequence may end anywhere. So rows are counted along a window
// of FAR rows, and a box starts as many rows before the window's end as are wanted. Another axis moves that end to
// any row of any batch. A last one takes the FAR rows off the address again, by wrapping around 2^64: the base
// address cannot, since the hardware touches it.
#pragma once
#include <tilewright/detail/tensor_view.cuh>
#include <tilewright/tile.cuh>
#include <tilewright/tma.cuh>

namespace tw {

// Moves ROWS rows at a time, a panel to each box. Those from `present` on, and all in a batch that does not exist, are
// loaded as zeros and not stored.
template <int ROWS>
struct TiledView {
  static constexpr int FAR = 1 << 30;
  TensorMap map;
  u32 batches;
  int batch_steps, row_steps;  // along the axis that moves the window

  TW_DEVICE Coord<5> origin(Position at, int present, int panel) const {
    const int rows = u32(at.batch) < batches ? clamp(present, 0, ROWS) : 0;
    const int end = rows == 0 ? 0 : at.batch * batch_steps + (at.row + rows) * row_steps;
    return {FAR, end, at.head, FAR - rows, panel * PANEL_COLUMNS};
  }

  // Into the tile's rows from `first_row` on.
  template <class Buffer>
  TW_DEVICE void load(Buffer& tile, int first_row, Position at, int present, Barrier& done) const {
#pragma unroll
    for (int panel = 0; panel < Buffer::PANELS; ++panel) {
      tma_load(tile.panels[panel] + first_row * PANEL_ROW_BYTES, map, origin(at, present, panel), done);
    }
  }

  template <class Buffer>
  TW_DEVICE void prefetch_to_l2(Position at, int present) const {
#pragma unroll
    for (int panel = 0; panel < Buffer::PANELS; ++panel) {
      tma_prefetch(map, origin(at, present, panel));
    }
  }

  template <class Buffer>
  TW_DEVICE void store(const Buffer& tile, Position at, int present) const {
#pragma unroll
    for (int panel = 0; panel < Buffer::PANELS; ++panel) {
      tma_store(map, origin(at, present, panel), tile.panels[panel]);
    }
    store_commit();
  }
};

}  // namespace tw
