// C = A times B transposed. A block is one warpgroup, which loads two tiles, multiplies them, and goes on to the next.
#include <cuda_bf16.h>

#include <tilewright/wgmma.cuh>

using ATile = tw::Tile<__nv_bfloat16, 64, 64>;
using BTile = tw::Tile<__nv_bfloat16, 128, 64>;
using CTile = tw::Tile<__nv_bfloat16, 64, 128>;

extern "C" __global__ void __launch_bounds__(128)
    gemm(const __grid_constant__ tw::TileMap<ATile> a, const __grid_constant__ tw::TileMap<BTile> b,
         const __grid_constant__ tw::TileMap<CTile> c, int k) {
  __shared__ ATile a_tile;
  __shared__ BTile b_tile;
  __shared__ CTile c_tile;
  __shared__ tw::Barrier loaded;
  const bool leads = threadIdx.x == 0;
  if (leads) {
    loaded.init(2);
    tw::fence_barrier_init();
  }
  __syncthreads();

  tw::Accumulator<CTile::COLUMNS> sums = {};
  for (int step = 0; step < tw::ceil_div(k, ATile::COLUMNS); ++step) {
    if (leads) {
      tw::load_tile(a_tile, a, {blockIdx.y, step}, loaded);
      tw::load_tile(b_tile, b, {blockIdx.x, step}, loaded);
    }
    loaded.wait(step % 2);
    tw::wgmma::mma(sums, a_tile, tw::transposed(b_tile));
    tw::wgmma::wait<0>(sums);
    __syncthreads();  // every warp has read the tiles
  }

  sums.store(c_tile);
  tw::store_fence();
  __syncthreads();
  if (leads) {
    tw::store_tile(c, {blockIdx.y, blockIdx.x}, c_tile);
    tw::store_wait<0>();
  }
}
