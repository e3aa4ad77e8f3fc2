// The small-batch GEMM's compile-time shape, its argument and its shared memory. The CONFIG_ macros come from gemm.py.
//
// It computes the result transposed: the weight's rows are the 64-row side of `wgmma`, and the tokens its narrow side.
// A tile is 16 rows of the weight for each warp, and a step 128 bytes of each. The steps of all the tiles, laid end to end, are
// shared out evenly among the blocks. So a tile may be spread over several neighbouring blocks, of which the last adds
// up the others' sums in a fixed order.
#pragma once
#include <tilewright/pipeline.cuh>
#include <tilewright/tma.cuh>
#include <tilewright/wgmma.cuh>

namespace tw::linear {

using Element = CONFIG_ELEMENT;  // of x and the result
constexpr int TOKENS = CONFIG_TOKENS;
constexpr int STAGES = CONFIG_STAGES;
constexpr int PREFETCHED = CONFIG_PREFETCHED;  // steps that come as far as L2 while the previous kernel ends
constexpr bool SETTLED = CONFIG_SETTLED;       // no running kernel writes the weight, so it can be loaded meanwhile
constexpr bool NORM = CONFIG_NORM;

enum class Format { PLAIN, FP8, INT8, INT4, MXFP4 };
constexpr Format FORMAT = Format::CONFIG_FORMAT;
constexpr int BITS = FORMAT == Format::PLAIN ? 16 : FORMAT == Format::FP8 || FORMAT == Format::INT8 ? 8 : 4;
constexpr int GROUP = CONFIG_GROUP;  // columns that share a scale; 0 if whole rows do
constexpr bool ZEROS = CONFIG_ZEROS;

enum class Then { NOTHING, RESIDUAL, SWIGLU, ROTATION };
constexpr Then THEN = Then::CONFIG_THEN;

constexpr int CONSUMER_WARPS = CONFIG_WARPS;
constexpr int NORM_THREADS = NORM ? 2 * WARP_SIZE : 0;
constexpr int THREADS = (CONSUMER_WARPS + 1) * WARP_SIZE + NORM_THREADS;
constexpr int TILE_ROWS = CONSUMER_WARPS * FRAGMENT_ROWS;
constexpr int STEP = PANEL_ROW_BYTES * 8 / BITS;  // columns

// A lane's share of 16 rows of the weight times all the tokens, and of its tokens' sums of squares.
struct Sums {
  using Products = Accumulator<TOKENS>;
  Products products;
  float squares[NORM ? Products::PER_ROW : 1];
};

struct alignas(16) Stamped {
  float2 values;
  u64 flag;
};

// What a warp leaves to the block that ends its tile. The memory starts as anything but READY, and is left so.
struct alignas(128) PartialSums {
  static constexpr u64 READY = 0xffc1'7fd3'ffa9'7f95;  // a NaN in every float format, with no other use
  float4 products[Sums::Products::SIZE / 4][WARP_SIZE];
  float squares[TOKENS];
  u64 flag;
#if CONFIG_INLINE
  Stamped pairs[Sums::Products::SIZE / 2 + Sums::Products::PER_ROW / 2][WARP_SIZE];
#endif
};
static_assert(sizeof(PartialSums) == CONFIG_PARTIAL_BYTES, "gemm.py and PartialSums disagree");

// `Problem` in gemm.py mirrors this. What a call does not have is null.
struct Problem {
  Element* out;
  PartialSums (*partials)[CONSUMER_WARPS];  // for each block
  const void* scales;
  const unsigned char* zeros;
  const Element *bias, *residual;
  const float *cos, *sin;
  const int *positions, *slots;
  void *k_cache, *v_cache;
  int* fault;
  void* trace;

  int tokens, features, width, out_width;
  int steps;  // of a tile
  int all_steps;
  int groups, block_rows;  // `scales` has so many columns, and a row for each so many of the weight's
  // A lane's two rows are 8 * span apart, since SwiGLU and RoPE each combine two features.
  int span;
  int kv_width, table_length, capacity;
  float eps, k_scale, v_scale;
};

// Some steps of one tile.
struct Segment {
  int tile, first, end;
};

// A block takes its segments from the last to the first, so what it leaves to another is soon there.
struct Segments {
  const Problem& problem;
  const int first = share(blockIdx.x);
  int end = share(blockIdx.x + 1);

  TW_DEVICE int share(int block) const { return u64(block) * problem.all_steps / gridDim.x; }
  TW_DEVICE int block_with(int step) const { return (u64(step + 1) * gridDim.x - 1) / problem.all_steps; }

  TW_DEVICE bool next(Segment& segment) {
    if (end == first) return false;
    const int tile = u32(end - 1) / problem.steps;
    segment = {tile, max(first - tile * problem.steps, 0), end - tile * problem.steps};
    end -= segment.end - segment.first;
    return true;
  }
};

struct SharedMemory {
  SwizzledTile<TILE_ROWS, PANEL_COLUMNS> weights[STAGES];  // as if they were halves, whatever their format
  SwizzledTile<TOKENS, STEP> x[STAGES];
#if CONFIG_NORM
  alignas(128) Element norm[STAGES][STEP];
  float squares[STAGES][TOKENS];  // of a whole segment, in the stage of its last step
  Barrier normed[STAGES];  // the consumers wait for these instead of the pipeline's: x is times the norm's weight
#endif
  Pipeline<STAGES> pipeline;  // of all the above
};
static_assert(sizeof(SharedMemory) <= CONFIG_SHARED_BYTES, "gemm.py and SharedMemory disagree");

}  // namespace tw::linear
