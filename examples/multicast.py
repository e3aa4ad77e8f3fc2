"""Four blocks each need the same rows, and one multicast load brings them to all. Needs a Hopper GPU."""

import torch

import tilewright as tw

SOURCE = """
#include <tilewright/tma.cuh>

// Block (x, y) multiplies tile y of the matrix by vector x.
extern "C" __global__ void products(const __grid_constant__ tw::TensorMap matrix, const float* vectors, float* out,
                                    int mask) {
  __shared__ alignas(128) float tile[ROWS][WIDTH];
  __shared__ tw::Barrier loaded;

  if (threadIdx.x == 0) {
    loaded.init(1);
    tw::fence_barrier_init();
    loaded.arrive_expecting(sizeof(tile));
  }
  tw::cluster_sync();  // every block's barrier is ready
  if (threadIdx.x == 0 && tw::cluster_rank() == 0) {
    tw::tma_load_multicast(tile, matrix, tw::Coord<2>{int(blockIdx.y) * ROWS, 0}, loaded, mask);
  }
  loaded.wait(0);

  float sum = 0;
  for (int i = 0; i < WIDTH; ++i) sum += tile[threadIdx.x][i] * vectors[blockIdx.x * WIDTH + i];
  out[(blockIdx.x * gridDim.y + blockIdx.y) * ROWS + threadIdx.x] = sum;
  tw::cluster_sync();  // the loading block outlives its load
}
"""
ROWS, WIDTH, CLUSTER = 128, 32, (4, 1)
kernel = tw.Kernel(SOURCE, "products", defines={"ROWS": ROWS, "WIDTH": WIDTH})

if __name__ == "__main__":
    matrix, vectors = torch.randn(8 * ROWS, WIDTH, device="cuda"), torch.randn(4, WIDTH, device="cuda")
    out = torch.empty(4, 8 * ROWS, device="cuda")
    mask = tw.tma.multicast_mask(CLUSTER, (0, 0), axis=0)
    kernel.launch((4, 8), ROWS, tw.tma.TensorMap(matrix, (ROWS, WIDTH)), vectors, out, mask, cluster=CLUSTER)
    torch.testing.assert_close(out, vectors @ matrix.T)
    print(f"Each tile was read once for the blocks in mask {mask:#06b}")
