// The wide GEMM's compile-time shape, its order of work and its shared memory. The CONFIG_ macros come from gemm.py.
//
// It computes the result transposed, so that a tile can have any multiple of 16 tokens. A tile's features are 64 pairs,
// SPAN apart, since SwiGLU and RoPE each combine two: one warpgroup multiplies for the first of each, and one for the
// second. A step is 64 columns. A cluster is SHARERS blocks that take neighbouring features and each load a part of x
// for all. Where SMs would be idle, it is SPLITS blocks that share a tile's steps, and each sum and finish some tokens.
//
// Results are finished by rows, from shared memory. Three spare warps do that while the next tile is multiplied, half a
// tile at a time. A block's last tile is finished by the warpgroups, in the memory that the stages no longer need.
//
// The norm between two CHAINED projections needs no pass of its own. With its residual, the first also writes the sum
// times the norm's weight, and each tile's share of the rows' squares. The second multiplies by the former, and divides
// its products by the root of the latter.
#pragma once
#include <tilewright/detail/async_copy.cuh>
#include <tilewright/pipeline.cuh>
#include <tilewright/wgmma.cuh>

namespace tw::wide {

using Element = CONFIG_ELEMENT;  // of x, the weight and the result
using CacheElement = CONFIG_CACHE_ELEMENT;
enum class Then { NOTHING, RESIDUAL, SWIGLU, ROTATION };
constexpr Then THEN = Then::CONFIG_THEN;
constexpr int TOKENS = CONFIG_TOKENS;
constexpr int SHARERS = CONFIG_SHARERS;
constexpr int SPLITS = CONFIG_SPLITS;
constexpr int STAGES = CONFIG_STAGES;
constexpr u32 SPAN = CONFIG_SPAN;
constexpr int BOX_ROWS = CONFIG_BOX_ROWS;                             // of the weight
constexpr int STEPS = ceil_div(CONFIG_WIDTH, PANEL_COLUMNS* SPLITS);  // for each block; any past the width load zeros
constexpr bool BIAS = CONFIG_BIAS;
constexpr bool HEAD_NORMS = CONFIG_HEAD_NORMS;
constexpr bool CHAINED = CONFIG_CHAINED;
constexpr bool ONE_TILE = CONFIG_ONE_TILE;  // for each block
static_assert(SPLITS == 1 || (ONE_TILE && SHARERS == 1), "only a last tile is summed over blocks");

constexpr int SIDES = 2;  // of a pair
constexpr int PAIRS = wgmma::ROWS;
constexpr int MULTIPLIER_WARPS = SIDES * WARPGROUP_WARPS;
constexpr int MULTIPLIERS = MULTIPLIER_WARPS * WARP_SIZE;
constexpr int SPARE_WARPS = WARPGROUP_WARPS - 1;
constexpr int THREADS = MULTIPLIERS + WARPGROUP_SIZE;
constexpr int BAND = 8;  // tiles of tokens that go through the weight together, so that their x stays in L2

using Products = Accumulator<TOKENS>;
constexpr int HALF_SLICES = Products::SLICES / 2;
static_assert(ONE_TILE || Products::SLICES % 2 == 0, "the spare warps take a tile in two halves of whole slices");

// `Problem` in gemm.py mirrors this. What a call does not have is null.
struct Problem {
  Element *out, *weighted;
  float* squares;  // (tokens, tiles of features): written with a residual, and otherwise read
  const Element *bias, *residual, *next_norm, *q_norm, *k_norm;
  const float *cos, *sin;
  const int *positions, *slots;
  CacheElement *k_cache, *v_cache;
  const char* ahead;  // the start of the next projection's weight
  int* fault;

  int tokens, features, out_width, kv_width, table_length, capacity, ahead_bytes;
  float norm_eps, eps, k_scale, v_scale;
  float slope, cubic, limit, shift;  // of the gate
};

// Where a tile starts.
struct Place {
  u32 pair;
  int token;

  TW_DEVICE int feature(u32 own_pair, int side = 0) const {
    const u32 among_all = pair + own_pair;
    return among_all / SPAN * SIDES * SPAN + among_all % SPAN + side * SPAN;
  }
};

// Clusters take the tiles in turn.
struct Schedule {
  static constexpr u32 CLUSTER = SHARERS * SPLITS;

  const Problem& problem;
  const int sharer = cluster_rank() % SHARERS, split = cluster_rank() / SHARERS;
  const u32 across = ceil_div(ceil_div(problem.features, SIDES* PAIRS), SHARERS);
  const u32 down = ceil_div(problem.tokens, TOKENS);
  const int rounds = ONE_TILE ? 1 : ceil_div(across * down - blockIdx.x / CLUSTER, gridDim.x / CLUSTER);

  TW_DEVICE Place place(u32 round) const {
    const u32 among_all = (blockIdx.x + round * gridDim.x) / CLUSTER;
    const u32 top = among_all / (BAND * across) * BAND, in_band = among_all - top * across;
    const u32 height = min(down - top, BAND);
    return {(in_band / height * SHARERS + sharer) * PAIRS, int(top + in_band % height) * TOKENS};
  }
  TW_DEVICE int column(int step) const { return (split * STEPS + step) * PANEL_COLUMNS; }
};

// One token's rounded products. The padding spreads eight rows over the banks.
struct alignas(16) Row {
  Element sides[SIDES][PAIRS];
  Chunk padding;
};

// One token's share of a split sum, not rounded, since shares may cancel. Each eight features are two quartets, which
// lie apart, so that neighbouring lanes read neighbouring ones. The padding spreads the stores over the banks.
struct PartialRow {
  float4 quartets[SIDES][2][PAIRS / 8 + 1];
  float4 padding;

  TW_DEVICE float& at(int side, int pair) { return (&quartets[side][pair / 4 % 2][pair / 8].x)[pair % 4]; }
};

struct Stage {
  Tile<Element, SIDES * PAIRS, PANEL_COLUMNS> weights;
  Tile<Element, TOKENS, PANEL_COLUMNS> x;
};

struct SharedMemory {
  union {
    Stage stages[STAGES];
    Row last[TOKENS];
    PartialRow partial[TOKENS];
  };
  Row rows[ONE_TILE ? 1 : TOKENS / 2];  // for the spare warps
  Pipeline<STAGES> pipeline;
  Pipeline<1> halves;  // of `rows`
};
static_assert(sizeof(SharedMemory) <= CONFIG_SHARED_BYTES, "gemm.py and SharedMemory disagree");

}  // namespace tw::wide
