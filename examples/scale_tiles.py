"""Scales a matrix in place, a tile to a block: TMA load, work in shared memory, TMA store. Needs a Hopper GPU."""

import torch

import tilewright as tw

SOURCE = """
#include <tilewright/tma.cuh>

extern "C" __global__ void scale(const __grid_constant__ tw::TensorMap matrix, int rows, int columns, float factor) {
  __shared__ alignas(128) float tile[SIDE * SIDE];
  __shared__ tw::Barrier loaded;
  const tw::Coord<2> origin = tw::tile_origin<2>(blockIdx.x, {rows, columns}, {SIDE, SIDE});

  if (threadIdx.x == 0) {
    loaded.init(1);
    tw::fence_barrier_init();
    loaded.arrive_expecting(sizeof(tile));
    tw::tma_load(tile, matrix, origin, loaded);
  }
  __syncthreads();
  loaded.wait(0);

  for (int i = threadIdx.x; i < SIDE * SIDE; i += blockDim.x) tile[i] *= factor;
  tw::store_fence();
  __syncthreads();

  if (threadIdx.x == 0) {
    tw::tma_store(matrix, origin, tile);
    tw::store_commit();
    tw::store_wait<0>();
  }
}
"""
SIDE = 64
kernel = tw.Kernel(SOURCE, "scale", defines={"SIDE": SIDE})

if __name__ == "__main__":
    rows, columns = 1000, 520  # TMA fills and trims the tiles at the edges
    matrix = torch.randn(rows, columns, device="cuda")
    expected = matrix * 2.5
    tiles = -(-rows // SIDE) * -(-columns // SIDE)
    kernel.launch(tiles, 256, tw.tma.TensorMap(matrix, (SIDE, SIDE)), rows, columns, 2.5)
    assert torch.equal(matrix, expected)
    print(f"Scaled {tiles} tiles, with {kernel.resources().registers} registers a thread")
