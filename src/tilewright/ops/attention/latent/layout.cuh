// The latent kernel's shape and its shared memory. The CONFIG_ macros come from forward.py.
//
// A tile has 64 rows, each a head of a query. Their 64 x 512 sums fill two warpgroups' registers, so a third one has
// the scores. It keeps Q in its own registers, which leaves shared memory for three blocks of the latent.
//
// A stage belongs to TMA until `latents.full`, then to the scorer until `weighted`, then to the summers until they
// release it. The values are the first 512 channels, so the scorer writes its weights over the other 64.
#pragma once
#include <tilewright/detail/tiled_view.cuh>
#include <tilewright/pipeline.cuh>
#include <tilewright/wgmma.cuh>

#include "device/problem.cuh"

namespace tw::attention {

constexpr int HEADS = CONFIG_HEADS;  // `Problem` and `WorkTile` count groups of TILE_HEADS instead
constexpr int TILE_HEADS = HEADS < wgmma::ROWS ? HEADS : wgmma::ROWS;
constexpr int TILE_QUERIES = wgmma::ROWS / TILE_HEADS;
constexpr int TAIL = QK_DIM - V_DIM;
constexpr int BLOCK_N = TAIL;                        // keys in a block
constexpr int BOX_KEYS = BLOCK_N / WARPGROUP_WARPS;  // that one warp loads, which lie on one page
constexpr int STAGES = 3;
constexpr bool BY_LENGTH = CONFIG_BY_LENGTH;  // `problem.splits` is then the most that a sequence may have

constexpr int SUMMERS = 2;  // warpgroups
constexpr int SUMMER_COLUMNS = V_DIM / SUMMERS;
constexpr int THREADS = (1 + SUMMERS) * WARPGROUP_SIZE;
// The warpgroups share 504 registers a lane, and wgmma needs 26 beside its operands. A slice of Q takes 4.
constexpr int SCORER_REGISTERS = 184;
constexpr int SUMMER_REGISTERS = 160;
constexpr int VALUE_SLICES = V_DIM / SLICE_COLUMNS;
constexpr int HELD_SLICES = VALUE_SLICES - 1;

enum NamedBarrier { SCORES_READ = 1 };

using LatentBuffer = Tile<Element, BLOCK_N, QK_DIM>;

struct SharedMemory {
  LatentBuffer latent[STAGES];
  Tile<Element, wgmma::ROWS, TAIL> q_tail;  // these two are the scorer's own: the channels that it cannot hold
  Tile<Element, wgmma::ROWS, SLICE_COLUMNS> q_slice;
  float factors[STAGES][wgmma::ROWS];  // for the sums so far; they travel with the weights, and once more at the end
  WorkTile tile;
  int splits;  // of the tile's sequence
  Pipeline<STAGES> latents;
  Barrier weighted[STAGES];
};
static_assert(sizeof(SharedMemory) == CONFIG_SHARED_BYTES, "forward.py and SharedMemory disagree");

// What a tile's rows stand for.
struct Rows {
  const Problem& problem;
  const WorkTile& tile;

  TW_DEVICE int query(int row) const { return tile.row + row / TILE_HEADS; }  // within the sequence
  TW_DEVICE Position position(int row) const {
    return {tile.query_batch, tile.query_start + query(row), tile.head * TILE_HEADS + row % TILE_HEADS};
  }

  // They lie one after another in the output, from the `first` of (batch, queries, heads) on.
  TW_DEVICE int count() const {
    return min(tile.queries - tile.row, TILE_QUERIES) * min(HEADS - tile.head * TILE_HEADS, TILE_HEADS);
  }
  TW_DEVICE i64 first() const {
    const Position at = position(0);
    return (i64(at.batch) * problem.queries + at.row) * HEADS + at.head;
  }
};

}  // namespace tw::attention
