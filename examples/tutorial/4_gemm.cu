// C = A times B transposed. Blocks stay for many tiles, in pairs: one above the other, sharing each tile of B.
#include <cuda_bf16.h>

#include <tilewright/pipeline.cuh>
#include <tilewright/wgmma.cuh>

constexpr int CONSUMERS = 2;  // warpgroups, with 64 rows each
constexpr int STAGES = 4;
constexpr int CLUSTER = 2;
constexpr int BAND = 8;  // rows of a cluster's tiles
using ATile = tw::Tile<__nv_bfloat16, 64 * CONSUMERS, 64>;
using BTile = tw::Tile<__nv_bfloat16, 256, 64>;
using CTile = tw::Tile<__nv_bfloat16, 64, 128>;  // half of a consumer's sums, which leaves room for four stages

struct Shared {
  ATile a[STAGES];
  BTile b[STAGES];
  CTile c[CONSUMERS];                  // each is busy until its store has been read
  tw::Pipeline<STAGES, CLUSTER> ring;  // guards a and b
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared shared[];

// Calls `work(row, column)` for this block's tiles. The clusters sweep C a band at a time, so that those that run
// together need the same few tiles of A and B, and find them in L2.
template <class Work>
__device__ void for_each_tile(int m, int n, Work work) {
  const int rows = tw::ceil_div(m, ATile::ROWS * CLUSTER), columns = tw::ceil_div(n, BTile::ROWS);
  for (int tile = blockIdx.x / CLUSTER; tile < rows * columns; tile += gridDim.x / CLUSTER) {
    const int top = tile / (BAND * columns) * BAND, height = min(BAND, rows - top), place = tile - top * columns;
    work((top + place % height) * CLUSTER + tw::cluster_rank(), place / height);
  }
}

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32) __cluster_dims__(CLUSTER)
    gemm(const __grid_constant__ tw::TileMap<ATile> a, const __grid_constant__ tw::TileMap<BTile, CLUSTER> b,
         const __grid_constant__ tw::TileMap<CTile> c, int m, int n, int k) {
  auto& ring = shared->ring;
  if (threadIdx.x == 0) {
    ring.init(4 * CONSUMERS, 2);  // a stage is released by each consumer's warp, and filled by two loads
    tw::fence_barrier_init();
  }
  tw::cluster_sync();

  const int group = tw::warpgroup(), steps = tw::ceil_div(k, ATile::COLUMNS);
  unsigned item = 0;  // counts the steps of all tiles
  if (group < CONSUMERS) {
    const bool leads_warp = threadIdx.x % 32 == 0, leads_group = threadIdx.x % 128 == 0;
    tw::Accumulator<BTile::ROWS> sums;
    for_each_tile(m, n, [&](int row, int column) {
      for (int step = 0; step < steps; ++step, ++item) {
        const int stage = ring.wait(item);
        tw::wgmma::mma(sums, tw::row_part<64>(shared->a[stage], group), tw::transposed(shared->b[stage]), step > 0);
        tw::wgmma::wait_for_operands<1>();  // of the step before, while this one runs
        ring.release(item - 1, step > 0 && leads_warp);
      }
      tw::wgmma::wait<0>(sums);
      ring.release(item - 1, leads_warp);

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        tw::store_wait<0>();  // for the half before
        tw::warpgroup_sync();
        tw::column_part<CTile::COLUMNS>(sums, half).store(shared->c[group]);
        tw::store_fence();
        tw::warpgroup_sync();
        if (leads_group) tw::store_tile(c, {row * CONSUMERS + group, column * 2 + half}, shared->c[group]);
      }
    });
    tw::store_wait<0>();
  } else if (tw::elect_one()) {
    for_each_tile(m, n, [&](int row, int column) {
      for (int step = 0; step < steps; ++step, ++item) {
        const int stage = ring.acquire(item);
        tw::load_tile(shared->a[stage], a, {row, step}, ring.full(item));
        tw::load_tile(shared->b[stage], b, {column, step}, ring.full(item));
      }
    });
  }
  tw::cluster_sync();  // a block must outlive its neighbour's last release
}
