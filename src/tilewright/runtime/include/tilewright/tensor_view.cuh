// How CUDA kernels address a (batch, sequence, heads, dim) tensor, whatever its strides.
#pragma once
#include <tilewright/tensor_map.cuh>
#include <tilewright/tile.cuh>

namespace tw {

struct Position {
  int batch, row, head;
};

// By address. The last axis is contiguous. `StridedView` in tensor_view.py mirrors this.
struct StridedView {
  char* data;
  i64 batch_bytes, row_bytes, head_bytes;

  TW_DEVICE char* at(Position p) const {
    return data + p.batch * batch_bytes + p.row * row_bytes + p.head * head_bytes;
  }
};

// Through TMA. The map's box is one panel of the tiles that it moves: (1, ROWS, 1, 64).
template <int ROWS, int DIM>
struct TiledView {
  using Tile = SwizzledTile<ROWS, DIM>;
  TensorMap map;

  static TW_DEVICE Origin origin(Position at, int panel) { return {panel * PANEL_COLUMNS, at.head, at.row, at.batch}; }

  // Also makes the calling thread's arrival at `done`.
  TW_DEVICE void load(Tile& tile, Position at, Barrier& done) const {
    done.arrive_expecting(sizeof(Tile));
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      map.load(tile.panels[panel], origin(at, panel), done);
    }
  }

  TW_DEVICE void prefetch_to_l2(Position at) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      map.prefetch_to_l2(origin(at, panel));
    }
  }

  TW_DEVICE void store(const Tile& tile, Position at) const {
#pragma unroll
    for (int panel = 0; panel < Tile::PANELS; ++panel) {
      map.store(tile.panels[panel], origin(at, panel));
    }
    store_commit();
  }
};

}  // namespace tw
