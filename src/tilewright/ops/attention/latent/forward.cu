// Latent attention for Hopper: all heads read one latent of 576 channels as keys, and its first 512 as values.
// A block takes one tile. layout.cuh says who owns which buffer.
#include "device/scheduler.cuh"
#include "latent/scorer.cuh"
#include "latent/shares.cuh"
#include "latent/summer.cuh"

using namespace tw;
using namespace tw::attention;

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    latent_attention(const __grid_constant__ StridedView q, const __grid_constant__ TiledView<BOX_KEYS> cache,
                     const __grid_constant__ Problem problem) {
  SharedMemory& shared = shared_memory[0];
  bool has_tile = false;
  if (threadIdx.x == 0) {
    prefetch_descriptor(cache.map);
    shared.latents.init(SUMMERS * WARPGROUP_SIZE, WARPGROUP_WARPS);
    for (Barrier& barrier : shared.weighted) {
      barrier.init(WARPGROUP_SIZE);
    }
    fence_barrier_init();
  }
  if (threadIdx.x < WARP_SIZE) {
    wait_for_previous_kernel();  // the others touch no memory before they have the tile
    Share share = {blockIdx.x, threadIdx.x == 0 ? problem.splits : 0};
    if constexpr (BY_LENGTH) share = share_by_length(problem, threadIdx.x);
    if (share.splits > 0) {
      Problem own = problem;
      own.splits = shared.splits = share.splits;
      WorkTile tile;
      has_tile = Scheduler<TILE_QUERIES, BLOCK_N, TILE_QUERIES>{own}.find(share.number, tile);
      shared.tile = tile;
    }
  }
  if (!__syncthreads_or(has_tile)) return;

  const int warp = uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  if (warp < WARPGROUP_WARPS) {
    grow_registers<SCORER_REGISTERS>();
    Scorer{problem, shared, warp, lane}.run(q);
  } else {
    shrink_registers<SUMMER_REGISTERS>();
    Summer{problem, cache, shared, warp / WARPGROUP_WARPS - 1, warp % WARPGROUP_WARPS, lane}.run();
  }
}
