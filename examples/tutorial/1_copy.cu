// Copies a matrix, a tile to a block. TMA does all the work, so a block is one thread.
#include <cuda_bf16.h>

#include <tilewright/tile.cuh>

using Tile = tw::Tile<__nv_bfloat16, 32, 256>;

extern "C" __global__ void copy(const __grid_constant__ tw::TileMap<Tile> src,
                                const __grid_constant__ tw::TileMap<Tile> dst) {
  __shared__ Tile tile;
  __shared__ tw::Barrier loaded;
  loaded.init(1);  // one arrival for each tile that is loaded
  tw::fence_barrier_init();

  tw::load_tile(tile, src, {blockIdx.y, blockIdx.x}, loaded);
  loaded.wait(0);
  tw::store_tile(dst, {blockIdx.y, blockIdx.x}, tile);
  tw::store_wait<0>();  // the tile must outlive its store
}
