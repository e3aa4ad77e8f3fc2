// C = A times B transposed. One warp keeps a ring of stages loaded, while two warpgroups multiply.
#include <cuda_bf16.h>

#include <tilewright/pipeline.cuh>
#include <tilewright/wgmma.cuh>

constexpr int CONSUMERS = 2;  // warpgroups, with 64 rows each
constexpr int STAGES = 3;
using ATile = tw::Tile<__nv_bfloat16, 64 * CONSUMERS, 64>;
using BTile = tw::Tile<__nv_bfloat16, 256, 64>;
using CTile = tw::Tile<__nv_bfloat16, 64, 256>;

struct Shared {
  ATile a[STAGES];
  BTile b[STAGES];
  CTile c[CONSUMERS];
  tw::Pipeline<STAGES> ring;  // guards a and b
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared shared[];

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32)
    gemm(const __grid_constant__ tw::TileMap<ATile> a, const __grid_constant__ tw::TileMap<BTile> b,
         const __grid_constant__ tw::TileMap<CTile> c, int k) {
  auto& ring = shared->ring;
  if (threadIdx.x == 0) {
    ring.init(4 * CONSUMERS, 2);  // a stage is released by each consumer's warp, and filled by two loads
    tw::fence_barrier_init();
  }
  __syncthreads();

  const int group = tw::warpgroup(), steps = tw::ceil_div(k, ATile::COLUMNS);
  if (group < CONSUMERS) {
    tw::Accumulator<CTile::COLUMNS> sums = {};
    for (int step = 0; step < steps; ++step) {
      const int stage = ring.wait(step);
      tw::wgmma::mma(sums, tw::row_part<64>(shared->a[stage], group), tw::transposed(shared->b[stage]));
      tw::wgmma::wait_for_operands<1>();  // of the step before, while this one runs
      ring.release(step - 1, step > 0 && threadIdx.x % 32 == 0);
    }
    tw::wgmma::wait<0>(sums);

    sums.store(shared->c[group]);
    tw::store_fence();
    tw::warpgroup_sync();
    if (threadIdx.x % 128 == 0) {
      tw::store_tile(c, {blockIdx.y * CONSUMERS + group, blockIdx.x}, shared->c[group]);
      tw::store_wait<0>();
    }
  } else if (tw::elect_one()) {
    for (int step = 0; step < steps; ++step) {
      const int stage = ring.acquire(step);
      tw::load_tile(shared->a[stage], a, {blockIdx.y, step}, ring.full(step));
      tw::load_tile(shared->b[stage], b, {blockIdx.x, step}, ring.full(step));
    }
  }
}
