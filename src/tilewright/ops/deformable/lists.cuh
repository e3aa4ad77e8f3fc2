// The gradient of `value` is a scatter, and float32 atomics would be its whole cost. So link.cu first chains each point
// to the pixel at its top left, and collect.cu then has every pixel gather from its own chains and three neighbours'.
//
// A chain is walked one load after another, so the crowded pixels of a small level get several. Each head has a slot
// for the front of each chain: level by level, pixel by pixel.
#pragma once
#include "sampling.cuh"

namespace tw::deformable {

constexpr int LANES = CONFIG_LANES;  // that walk a chain together, each with its own channels
constexpr int MOST_CHAINS = WARP_SIZE / LANES;

// One for each point: (batch, heads, levels, queries, points). They are numbered from 1 in a level; 0 ends a chain.
struct alignas(16) Link {
  u32 next;
  float weight;
  float right, down;  // the shares of the second column and the second row
};

struct Problem {
  int queries, heads, pixels;
  int slots;         // of a head; enough for any shapes
  int chain_length;  // that a level's chains should not exceed on average
};

// link.cu leaves LEVELS + 1 of these for collect.cu. The last has no chains, and any pixels that no level covers.
struct alignas(16) Level {
  int first_slot, chains_log2;  // a pixel has 2^chains_log2 slots
  int start, pixels;            // in `value`
  Shape shape;

  TW_DEVICE int slots() const { return ceil_div(pixels << chains_log2, WARP_SIZE) * WARP_SIZE; }
};

}  // namespace tw::deformable
