// The small-batch GEMM's compile-time shape, its argument and its shared memory. The CONFIG_ macros come from gemm.py.
//
// It computes the result transposed: the weight's rows are the 64-row side of `wgmma`, and the tokens its narrow side.
// A tile is some rows of the weight, and a step 128 bytes of each. Clusters take the tiles in turn. A tile's steps are
// shared out among the cluster's blocks, and in a block among teams of warpgroups. Their sums meet in shared memory, in
// a fixed order. Through global memory any share would do, but each trip there waits microseconds behind the weights.
#pragma once
#include <tilewright/detail/cluster.cuh>
#include <tilewright/pipeline.cuh>
#include <tilewright/wgmma.cuh>

namespace tw::linear {

using Element = CONFIG_ELEMENT;  // of x and the result
constexpr int TOKENS = CONFIG_TOKENS;
constexpr int WIDTH = CONFIG_WIDTH;
constexpr int TILE_ROWS = CONFIG_ROWS;
constexpr int CLUSTER = CONFIG_CLUSTER;
constexpr int TEAMS = CONFIG_TEAMS;
constexpr int STAGES = CONFIG_STAGES;
// If no running kernel writes the weight, its first steps are loaded while the previous kernel ends. Otherwise they
// come only as far as L2.
constexpr bool SETTLED = CONFIG_SETTLED;
constexpr int PREFETCHED = 96 * 1024 / (TILE_ROWS * PANEL_ROW_BYTES);
constexpr bool NORM = CONFIG_NORM;
static_assert(STAGES % TEAMS == 0, "a barrier's phases can be told apart only by a team that sees them all");

enum class Format { PLAIN, FP8, INT8, INT4, MXFP4 };
constexpr Format FORMAT = Format::CONFIG_FORMAT;
constexpr int BITS = FORMAT == Format::PLAIN ? 16 : FORMAT == Format::FP8 || FORMAT == Format::INT8 ? 8 : 4;
constexpr int GROUP = CONFIG_GROUP;            // columns that share a scale; 0 if whole rows do
constexpr int BLOCK_ROWS = CONFIG_BLOCK_ROWS;  // rows that do
constexpr int GROUPS = GROUP ? (WIDTH - 1) / (GROUP + !GROUP) + 1 : 1;
constexpr bool ZEROS = CONFIG_ZEROS;

enum class Then { NOTHING, RESIDUAL, SWIGLU, ROTATION };
constexpr Then THEN = Then::CONFIG_THEN;
// A lane's two rows are 8 * SPAN apart, since SwiGLU and RoPE each combine two features.
constexpr int SPAN = CONFIG_SPAN;

constexpr int STRIPS = TILE_ROWS / FRAGMENT_ROWS;  // each has a warp in every team
constexpr int TEAM_THREADS = STRIPS * WARP_SIZE;
constexpr int EPILOGUE_WARPS = 4;
static_assert(STRIPS / CLUSTER <= EPILOGUE_WARPS, "each strip needs a warp in one of the blocks");
constexpr int THREADS = TEAMS * TEAM_THREADS + (EPILOGUE_WARPS + 2) * WARP_SIZE;
constexpr int STEP = PANEL_ROW_BYTES * 8 / BITS;           // columns
constexpr int STEPS = (WIDTH - 1) / (STEP * CLUSTER) + 1;  // of a tile, for each block; any past the width load zeros

using Products = Accumulator<TOKENS>;

// `Problem` in gemm.py mirrors this. What a call does not have is null.
struct Problem {
  Element* out;
  const Element* x;
  const void* scales;
  const unsigned char* zeros;
  const Element *bias, *residual;
  const float *cos, *sin;
  const int *positions, *slots;
  void *k_cache, *v_cache;
  int* fault;

  int tokens, x_stride, features, out_width;
  int kv_width, table_length, capacity;
  float eps, k_scale, v_scale;
  float slope, cubic, limit, shift;  // of the gate
};

// A block's work, as a run of steps through all its tiles.
struct Schedule {
  const int rank = cluster_rank();
  const int rounds;

  TW_DEVICE Schedule(const Problem& problem)
      : rounds(ceil_div(ceil_div(problem.features, TILE_ROWS) - blockIdx.x / CLUSTER, gridDim.x / CLUSTER)) {}

  TW_DEVICE u32 tile(u32 round) const { return (blockIdx.x + round * gridDim.x) / CLUSTER; }
  TW_DEVICE u32 step(u32 n) const { return rank * STEPS + n % STEPS; }
};

// The two features that a lane has of a tile.
struct Features {
  int first;

  static TW_DEVICE Features of(u32 tile, int strip, int lane) {
    const u32 among_all = tile * STRIPS + strip;
    return {int(among_all / SPAN * 2 * SPAN + among_all % SPAN) * 8 + lane / 4};
  }

  TW_DEVICE int operator[](int r) const { return first + r * SPAN * 8; }
  TW_DEVICE u32 readable(int r, const Problem& problem) const { return min((*this)[r], problem.features - 1); }
};

struct alignas(16) Chunk {
  u32 pairs[4];
};

// What one warp found of a strip, as it lies in the lanes' registers.
struct PartialSums {
  float4 values[Products::SIZE / 4][WARP_SIZE];
};

struct SharedMemory {
  Tile<Element, TILE_ROWS, PANEL_COLUMNS> weights[STAGES];  // as if they were halves, whatever their format
  Tile<Element, TOKENS, STEP> x[STAGES];
  PartialSums sums[STRIPS / CLUSTER][CLUSTER * TEAMS];  // of the strips that this block finishes: each CLUSTER-th
#if CONFIG_NORM
  alignas(128) Element norm[STAGES][STEP];
  float inverse_roots[TOKENS];  // of the tokens' mean squares
#endif
  Pipeline<STAGES> pipeline;            // of the weights, x and the norm's weight
  Barrier sums_full[STRIPS / CLUSTER];  // a phase for each round
  Barrier sums_free[STRIPS];            // likewise, in each block, for the buffer wherever it lies
};
static_assert(sizeof(SharedMemory) <= CONFIG_SHARED_BYTES, "gemm.py and SharedMemory disagree");

}  // namespace tw::linear
