// Attention forward for Hopper: a persistent block of one producer and up to three consumer warpgroups.
// forward_layout.cuh says who owns which buffer.
#include "hopper/forward_consumer.cuh"
#include "hopper/forward_producer.cuh"

using namespace tw;
using namespace tw::attention;

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_attention(const __grid_constant__ TiledView<wgmma::ROWS> q, const __grid_constant__ TiledView<BOX_KEYS> k,
                     const __grid_constant__ TiledView<BOX_KEYS> v,
#if CONFIG_STAGED_OUTPUT
                     const __grid_constant__ TiledView<FRAGMENT_ROWS> out,
#endif
                     const __grid_constant__ Problem problem) {
  SharedMemory& shared = shared_memory[0];
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_descriptor(q.map);
    prefetch_descriptor(k.map);
    prefetch_descriptor(v.map);
    for (auto& pipeline : shared.q_pipeline) {
      pipeline.init(WARPGROUP_SIZE);
    }
    shared.k_pipeline.init(CONSUMER_WARPS * (SPARSE ? WARP_SIZE : 1));
    shared.v_pipeline.init(CONSUMER_WARPS);
    fence_barrier_init();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  if (warp < WARPGROUP_WARPS) {
    if constexpr (TRADES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one()) Producer{q, k, v, problem, shared}.run();
  } else {
    if constexpr (TRADES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
    Consumer consumer = {problem, shared, warp / WARPGROUP_WARPS - 1, warp % WARPGROUP_WARPS, lane};
#if CONFIG_STAGED_OUTPUT
    consumer.out = &out;
#endif
    consumer.run();
  }
}
