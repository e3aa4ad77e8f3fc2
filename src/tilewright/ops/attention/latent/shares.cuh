// Shares the grid out among the sequences by their lengths, so that one long sequence does not hold up the others.
#pragma once
#include "device/scheduler.cuh"
#include "latent/layout.cuh"

namespace tw::attention {

struct Share {
  u32 number;  // of this block's tile, were every sequence split as often as its own
  int splits;  // of that sequence
};

// A warp calls it, and one lane gets the share. None does if the block is left over.
TW_DEVICE Share share_by_length(const Problem& problem, int lane) {
  constexpr int OWN = CONFIG_MOST_SHARERS / WARP_SIZE;  // sequences of one lane
  constexpr int FEWEST_BLOCKS = CONFIG_FEWEST_KEYS / BLOCK_N;
  const u32 per_split = problem.heads * ceil_div(problem.queries, TILE_QUERIES);  // tiles that read the same keys
  const u32 places = gridDim.x / per_split;

  u32 blocks[OWN], total = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int sequence = lane * OWN + i;
    blocks[i] = 0;
    if (sequence >= problem.sequences) continue;
    const u32 start = problem.starts ? load_settled(problem.starts + sequence) : 0;
    const int keys = clamp(int(load_settled(problem.lengths + sequence) - start), 1, problem.keys);
    blocks[i] = ceil_div(keys, BLOCK_N);
    total += blocks[i];
  }

  // The shortest splits of which there are few enough, to within a sixteenth.
  u32 splits[OWN], own;
  for (u32 size = max(ceil_div(__reduce_add_sync(ALL_LANES, total), places), FEWEST_BLOCKS);; size += size / 16 + 1) {
    own = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      splits[i] = min(ceil_div(blocks[i], size), problem.splits);
      own += splits[i];
    }
    if (__reduce_add_sync(ALL_LANES, own) <= places) break;
  }

  u32 end = own;
#pragma unroll
  for (int step = 1; step < WARP_SIZE; step *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, end, step);
    if (lane >= step) end += earlier;
  }
  Share share = {};
  u32 split = blockIdx.x / per_split - (end - own);
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const u32 tile = (lane * OWN + i) * per_split + blockIdx.x % per_split;
    if (split < splits[i]) share = {tile * splits[i] + split, int(splits[i])};
    split -= splits[i];  // which wraps around after the one that is found
  }
  return share;
}

}  // namespace tw::attention
