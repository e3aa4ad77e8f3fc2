// What the three kernels are asked for, and how their blocks share it out. The CONFIG_ macros come from gemm.py.
//
// They compute the result transposed: the weight's rows are the left side of a product, and the tokens its right side.
// A tile is some rows of the weight, and a step 128 bytes of each. Clusters take the tiles in turn.
//
// The weight may be a stack of experts. Then each block of pairs (see ops/moe) has the tiles of its expert's matrix,
// and its pairs take the place of the tokens.
#pragma once
#include <tilewright/detail/async_copy.cuh>
#include <tilewright/detail/cluster.cuh>
#include <tilewright/pipeline.cuh>
#include <tilewright/wgmma.cuh>

namespace tw::linear {

using Element = CONFIG_ELEMENT;  // of x and the result
constexpr int TOKENS = CONFIG_TOKENS;
constexpr int WIDTH = CONFIG_WIDTH;
constexpr int TILE_ROWS = CONFIG_ROWS;
constexpr int CLUSTER = CONFIG_CLUSTER;
// If no running kernel writes the weight, its first steps are loaded while the previous kernel ends. Otherwise they
// come only as far as L2.
constexpr bool SETTLED = CONFIG_SETTLED;

// With experts, SETTLED is also said of the blocks. A kernel that has to wait for them does so before it lets the next
// one start, so that they are settled for that one.
constexpr int EXPERT_FEATURES = CONFIG_EXPERT_FEATURES;
constexpr bool EXPERTS = EXPERT_FEATURES > 0;
constexpr u32 EXPERT_TILES = EXPERTS ? ceil_div(EXPERT_FEATURES, TILE_ROWS) : 1;
constexpr int PAIRS_PER_ROW = CONFIG_PAIRS_PER_ROW;  // of x
constexpr bool LISTED = CONFIG_LISTED;               // or else each pair is a block of its own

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

constexpr int STRIPS = TILE_ROWS / FRAGMENT_ROWS;
constexpr int STEP = PANEL_ROW_BYTES * 8 / BITS;           // columns
constexpr int STEPS = (WIDTH - 1) / (STEP * CLUSTER) + 1;  // of a tile, for each block; any past the width load zeros

// `Problem` in gemm.py mirrors this. What a call does not have is null.
struct Problem {
  Element* out;
  const Element* x;
  const Chunk* weights;  // these two are for the GEMV; the GEMMs have tensor maps
  const Element* norm;
  const void* scales;
  const unsigned char* zeros;
  const Element *bias, *residual;
  const float *cos, *sin;
  const int *positions, *slots;
  void *k_cache, *v_cache;
  const int *block_experts, *block_pairs, *block_used;
  const char* ahead;
  int* fault;

  int tokens, pairs, x_stride, features, out_width;
  int kv_width, table_length, capacity, ahead_bytes;
  float eps, k_scale, v_scale;
  float slope, cubic, limit, shift;  // of the gate

  TW_DEVICE float gated(float gate, float up) const {
    gate = gate > limit ? limit : gate;  // which keeps a NaN, as a minimum would not
    up = fabsf(up) > limit ? copysignf(limit, up) : up;
    const float logit = gate * (slope + cubic * gate * gate);
    return gate * fast_reciprocal(1.f + __expf(-logit)) * (up + shift);
  }
};

// A block's work, as a run of steps through all its tiles.
struct Schedule {
  const Problem& problem;
  const int rank = cluster_rank();
  const int tiles =
      EXPERTS ? (LISTED ? *problem.block_used : problem.pairs) * EXPERT_TILES : ceil_div(problem.features, TILE_ROWS);
  const int rounds = ceil_div(tiles - blockIdx.x / CLUSTER, gridDim.x / CLUSTER);

  TW_DEVICE u32 among_all(u32 round) const { return (blockIdx.x + round * gridDim.x) / CLUSTER; }
  TW_DEVICE u32 tile(u32 round) const { return EXPERTS ? among_all(round) % EXPERT_TILES : among_all(round); }
  TW_DEVICE u32 step(u32 n) const { return rank * STEPS + n % STEPS; }

  // The map of paired rows has axes for the heads or experts, the strips in half of one, the halves and a strip's rows.
  TW_DEVICE Coord<5> weights_origin(u32 n, int expert) const {
    const int strip = tile(n / STEPS) * STRIPS, byte = step(n) * PANEL_ROW_BYTES;
    constexpr bool PAIRED = THEN == Then::SWIGLU || THEN == Then::ROTATION;
    return PAIRED ? Coord<5>{expert + strip / SPAN, strip % SPAN, 0, 0, byte}
                  : Coord<5>{expert, 0, 0, strip * FRAGMENT_ROWS, byte};
  }

  // These may be asked about a round past the last.
  TW_DEVICE u32 pair_block(u32 round) const { return min(among_all(round), tiles - 1) / EXPERT_TILES; }
  TW_DEVICE int expert(u32 round) const { return EXPERTS ? problem.block_experts[pair_block(round)] : 0; }
  TW_DEVICE int pair(u32 round, int place) const {  // -1 if the block has none there
    if constexpr (LISTED) return problem.block_pairs[pair_block(round) * TOKENS + place];
    return place == 0 ? int(pair_block(round)) : -1;
  }
};

// Once this thread's `copy_chunk`s have landed. Their bytes are not counted, so the barrier expects each thread.
TW_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

// The two features that a lane has of a tile.
struct Features {
  int first, expert;

  static TW_DEVICE Features of(const Schedule& schedule, u32 round, int strip, int lane) {
    const u32 among_all = schedule.tile(round) * STRIPS + strip;
    return {int(among_all / SPAN * 2 * SPAN + among_all % SPAN) * 8 + lane / 4, schedule.expert(round)};
  }

  TW_DEVICE int operator[](int r) const { return first + r * SPAN * 8; }

  // Its place in a tensor that has an entry for each RUN rows of each expert.
  template <u32 RUN = 1>
  TW_DEVICE u32 readable(int r, const Problem& problem) const {
    return expert * ceil_div(EXPERT_FEATURES, RUN) + u32(min((*this)[r], problem.features - 1)) / RUN;
  }
};

}  // namespace tw::linear
