// The backward kernel's compile-time shape, its arguments and its shared memory.
//
// A block owns some keys and goes through the queries that see them, so all its matrices are the forward's transposed.
// So is its `Problem`: what that and `Tile` call queries are keys here, and the other way round, and the sides of the
// window have changed places. The forward's scheduler and mask then serve as they are.
#pragma once
#include <tilewright/pipeline.cuh>
#include <tilewright/tiled_view.cuh>
#include <tilewright/wgmma.cuh>

#include "problem.cuh"

namespace tw::attention {

constexpr int DIM = QK_DIM;
static_assert(DIM == V_DIM && (DIM == 64 || DIM == 128));
constexpr int CONSUMERS = 2;  // warpgroups
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_SIZE;
constexpr int PRODUCER_REGISTERS = 24;
constexpr int CONSUMER_REGISTERS = 240;

constexpr int KEYS = CONSUMERS * wgmma::ROWS;  // of a block
constexpr int QUERIES =
    CONSUMERS * wgmma::ROWS * PANEL_COLUMNS / DIM;  // of a step: its dQ is a panel for each consumer
constexpr int STAGES = DIM == 128 ? 3 : 2;
constexpr int D_SCORE_STAGES = 2;

// What `prepare` in kernel.py leaves for each step's queries.
struct alignas(16) RowTerms {
  float lse[QUERIES];    // times log2(e); infinite for a row that sees no key, or does not exist
  float delta[QUERIES];  // the row of the output times that of its gradient, less the gradient of `lse`
};

// A warp's share of a step's dQ, as it lies in the lanes' registers. `unshuffle` in kernel.py puts it in order.
struct PartialSums {
  float4 values[Accumulator<PANEL_COLUMNS>::SIZE / 4][WARP_SIZE];
};

// `Gradients` in plan.py mirrors this. The first two have an entry for each step's queries of each head.
struct Gradients {
  const RowTerms* row_terms;
  PartialSums (*dq)[CONSUMER_WARPS];
  StridedView dk, dv;
  int dim, v_dim;
  int group;  // query heads for each head of K and V
  float scale;
};

struct SharedMemory {
  SwizzledTile<KEYS, DIM> k, v;
  SwizzledTile<QUERIES, DIM> q[STAGES], d_out[STAGES];
  SwizzledTile<KEYS, QUERIES> d_scores[D_SCORE_STAGES];  // each consumer writes its keys, and both read them all
  PartialSums dq[CONSUMER_WARPS];                        // each warp's own; busy until its last sum has been read
  RowTerms row_terms[STAGES];
  Tile tile;
  bool has_work;
  Barrier keys_loaded;
  Pipeline<STAGES> query_pipeline;  // q, d_out and row_terms
  Pipeline<D_SCORE_STAGES> d_score_pipeline;
};
static_assert(sizeof(SharedMemory) == CONFIG_SHARED_BYTES, "plan.py and SharedMemory disagree");

// Goes through a block's steps: each of the group's heads in turn, and in it the queries from the last up.
struct Steps {
  int blocks;  // of queries, in each head
  int block, head;
  i64 first_entry;  // in `Gradients`, of the sequence's first queries in head 0
  int heads;

  static TW_DEVICE Steps of(const Tile& tile, const Problem& problem, const Gradients& gradients) {
    const bool sees_nothing = tile.first_block * QUERIES >= tile.keys;
    const int slot = RAGGED ? tile.key_start / QUERIES + tile.sequence : tile.sequence * ceil_div(tile.keys, QUERIES);
    const int heads = problem.heads * gradients.group;
    const int blocks = sees_nothing ? 0 : tile.end_block - tile.first_block;
    return {blocks, tile.end_block - 1, tile.head * gradients.group, i64(slot) * heads, heads};
  }

  TW_DEVICE i64 entry() const { return first_entry + i64(block) * heads + head; }

  TW_DEVICE void advance(const Tile& tile) {
    if (--block >= tile.first_block) return;
    block += blocks;
    ++head;
  }
};

}  // namespace tw::attention
