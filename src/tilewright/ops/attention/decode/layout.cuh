// The decode kernel's compile-time shape, its argument and its shared memory. The CONFIG_ macros come from forward.py.
//
// All the sequences' pages, one after another, are cut into equal shares, however the lengths differ. A block takes one
// share of some neighbouring KV heads. A head's team of warps take the pages in turn, each through a ring of its own,
// and meet at the end of each sequence. Of the blocks that share a sequence, the last to finish merges their parts, in
// a fixed order.
#pragma once
#include <tilewright/detail/mma.cuh>
#include <tilewright/tile.cuh>

namespace tw::decode {

using Element = CONFIG_ELEMENT;
constexpr int DIM = CONFIG_DIM;
constexpr int GROUP = CONFIG_GROUP;  // heads of q to one of k and v; they are the rows of the products
constexpr int WARPS = CONFIG_WARPS;
constexpr int HEADS = CONFIG_HEADS;  // of k and v, to a block
constexpr int TEAM = WARPS / HEADS;
constexpr int STAGES = CONFIG_STAGES;
constexpr int MOST_SEQUENCES = CONFIG_MOST_SEQUENCES;
constexpr int PAGE_SIZE = FRAGMENT_ROWS;
constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int ROW_QUARTETS = DIM / 4, HEAD_QUARTETS = GROUP * ROW_QUARTETS, QUARTETS = HEADS * HEAD_QUARTETS;

// Four channels of one head's result, over some of the keys.
struct alignas(16) Part {
  float4 weighted;
  float maximum, sum;  // of the scores, in powers of 2, and of their weights

  static TW_DEVICE Part of_nothing() { return {{}, LOWEST_FLOAT, 0.f}; }

  TW_DEVICE void add(const Part& other) {
    const float larger = fmaxf(maximum, other.maximum);
    const float own = fast_exp2(maximum - larger), its = fast_exp2(other.maximum - larger);
    weighted = {weighted.x * own + other.weighted.x * its, weighted.y * own + other.weighted.y * its,
                weighted.z * own + other.weighted.z * its, weighted.w * own + other.weighted.w * its};
    sum = sum * own + other.sum * its;
    maximum = larger;
  }
};

// `Problem` in forward.py mirrors this.
struct Problem {
  Element* out;
  const Element* q;
  const int *lengths, *block_table;
  Part* parts;    // for each block: of the sequence that it takes over, and of the one that it hands on
  u32* arrivals;  // at the sequence that each block hands on; the last leaves 0
  int sequences, table_width;
  float scale;  // to powers of 2
};

using Page = Tile<Element, PAGE_SIZE, DIM>;

struct Ring {
  Page k[STAGES], v[STAGES];
};

struct SharedMemory {
  Ring rings[WARPS];
  float4 weighted[WARPS][HEAD_QUARTETS];  // the warps' parts, between the block's two barriers at a sequence's end
  float2 statistics[WARPS][GROUP];
  Barrier full[WARPS][STAGES];
  int starts[MOST_SEQUENCES + 1];  // of the sequences among all the pages
};
static_assert(sizeof(SharedMemory) <= CONFIG_SHARED_BYTES, "forward.py and SharedMemory disagree");

}  // namespace tw::decode
