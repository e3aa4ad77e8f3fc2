// The mma kernel's compile-time shape and its shared memory. The CONFIG_ macros are `FlashForwardKernelConfig`'s
// fields.
#pragma once
#include <tilewright/detail/mma.cuh>
#include <tilewright/detail/row_tile.cuh>

#include "device/problem.cuh"

namespace tw::attention {

constexpr int D_HEAD = CONFIG_D_HEAD;  // the tensors' dims may be less; the rest is zeros
constexpr int B_R = CONFIG_B_R;
constexpr int B_C = CONFIG_B_C;
constexpr int WARPS = CONFIG_N_WARPS;
constexpr bool ASYNC_COPY = CONFIG_ASYNC_COPY;
constexpr bool EAGER = CONFIG_EAGER_LOAD_BLOCKS;
constexpr bool SWIZZLED = CONFIG_SWIZZLED;
constexpr int Q_TILES = CONFIG_Q_MMA_LOAD_K_TILES;
constexpr int K_TILES = CONFIG_K_MMA_LOAD_K_TILES;
constexpr int V_TILES = CONFIG_V_MMA_LOAD_K_TILES;
constexpr bool DOUBLE_BUFFER = CONFIG_MMA_DOUBLE_BUFFER_LOADS;
constexpr bool OPTIMIZED_SOFTMAX = CONFIG_OPTIMIZED_SOFTMAX;

// What the planner expects. Untold, the assembler would spend the registers that the last block needs.
constexpr int BLOCKS_PER_SM = CONFIG_BLOCKS_PER_SM;

constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int WARP_ROWS = B_R / WARPS;
constexpr int STRIPS = WARP_ROWS / FRAGMENT_ROWS;  // of 16 rows, to a warp
constexpr int DIM_SLICES = D_HEAD / SLICE_COLUMNS;
constexpr int KEY_SLICES = B_C / SLICE_COLUMNS;
constexpr int QK_STEP = K_TILES ? K_TILES / 2 : DIM_SLICES;  // a slice is two 8 x 8 fragments deep
constexpr int PV_STEP = V_TILES ? V_TILES / 2 : KEY_SLICES;

// Each message starts with the name of its rule in rules.py.
template <int TILES, int DEPTH>
constexpr bool IS_TILE_COUNT =
    TILES == 0 || (TILES >= 2 && (TILES & (TILES - 1)) == 0 && TILES <= DEPTH / (DOUBLE_BUFFER ? 16 : 8));
static_assert(IS_TILE_COUNT<Q_TILES, D_HEAD> && IS_TILE_COUNT<K_TILES, D_HEAD> && IS_TILE_COUNT<V_TILES, B_C>,
              "tile-count: 0, or a power of two from 2 up to the fragments available");
static_assert(Q_TILES == 0 || Q_TILES == K_TILES, "q-follows-k: Q's count is 0 or K's");
static_assert(ASYNC_COPY || !EAGER, "eager-needs-async: a copy through registers cannot run ahead");
static_assert(WARP_ROWS >= FRAGMENT_ROWS, "rows-per-warp: a warp needs at least 16 rows");

// All threads fill each tile. A warp reads only its own rows of q, and in the end stages its output there.
// The block's barrier after K arrives says that v is free, and the one after V arrives says that k is.
struct SharedMemory {
  RowTile<B_R, D_HEAD, SWIZZLED> q;
  RowTile<B_C, D_HEAD, SWIZZLED> k;
  RowTile<B_C, D_HEAD, SWIZZLED> v;
};
static_assert(sizeof(SharedMemory) == CONFIG_SHARED_BYTES, "config.py and SharedMemory disagree");

}  // namespace tw::attention
