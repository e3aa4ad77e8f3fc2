// How CUDA kernels reach a (batch, sequence, heads, dim) tensor through TMA.
#pragma once
#include <tilewright/tensor_view.cuh>
#include <tilewright/tile.cuh>
#include <tilewright/tma.cuh>

namespace tw {

// The map's box is one panel of the tiles that it moves: (1, ROWS, 1, 64).
template <int ROWS, int DIM>
struct TiledView {
  using Tile = SwizzledTile<ROWS, DIM>;
  TensorMap map;

  static TW_DEVICE Coord<4> origin(Position at, int panel) {
    return {at.batch, at.row, at.head, panel * PANEL_COLUMNS};
  }

  // Also makes the calling thread's arrival at `done`.
  TW_DEVICE void load(Tile& tile, Position at, Barrier& done) const {
    done.arrive_expecting(sizeof(Tile));
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      tma_load(tile.panels[panel], map, origin(at, panel), done);
    }
  }

  TW_DEVICE void prefetch_to_l2(Position at) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      tma_prefetch(map, origin(at, panel));
    }
  }

  TW_DEVICE void store(const Tile& tile, Position at) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      tma_store(map, origin(at, panel), tile.panels[panel]);
    }
    store_commit();
  }
};

}  // namespace tw
