// Attention backward for Hopper: a block of one producer and two consumer warpgroups takes 128 keys of one head.
// layout.cuh says who owns which buffer.
#include "hopper_backward/consumer.cuh"
#include "scheduler.cuh"

using namespace tw;
using namespace tw::attention;

struct Producer {
  const TiledView<QUERIES>& q;
  const TiledView<KEYS>& k;
  const TiledView<KEYS>& v;
  const TiledView<QUERIES>& d_out;
  SharedMemory& shared;

  TW_DEVICE void run(const Tile& tile, const Problem& problem, const Gradients& gradients) const {
    Steps steps = Steps::of(tile, problem, gradients);
    if (steps.blocks == 0) return;
    shared.keys_loaded.arrive_expecting(sizeof(shared.k) + sizeof(shared.v));
    k.load(shared.k, 0, tile.query(tile.row), tile.queries_from(tile.row), shared.keys_loaded);
    v.load(shared.v, 0, tile.query(tile.row), tile.queries_from(tile.row), shared.keys_loaded);
#pragma unroll 1
    for (u32 n = 0; n < steps.blocks * gradients.group; ++n, steps.advance(tile)) {
      const u32 stage = shared.query_pipeline.acquire(n);
      Barrier& full = shared.query_pipeline.full(n);
      const Position first = {tile.key_batch, tile.key_start + steps.block * QUERIES, steps.head};
      const int present = tile.keys - steps.block * QUERIES;
      full.arrive_expecting(sizeof(shared.q[0]) + sizeof(shared.d_out[0]) + sizeof(RowTerms));
      q.load(shared.q[stage], 0, first, present, full);
      d_out.load(shared.d_out[stage], 0, first, present, full);
      bulk_load(shared.row_terms[stage], gradients.row_terms + steps.entry(), full);
    }
  }
};

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_attention_backward(const __grid_constant__ TiledView<QUERIES> q, const __grid_constant__ TiledView<KEYS> k,
                              const __grid_constant__ TiledView<KEYS> v,
                              const __grid_constant__ TiledView<QUERIES> d_out, const __grid_constant__ Problem problem,
                              const __grid_constant__ Gradients gradients) {
  SharedMemory& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    shared.has_work = Scheduler<KEYS, QUERIES, KEYS, Longest::FIRST_ROWS>{problem}.find(blockIdx.x, shared.tile);
    shared.keys_loaded.init(1);
    shared.query_pipeline.init(CONSUMERS * WARPGROUP_SIZE);
    shared.d_score_pipeline.init(CONSUMER_WARPS, CONSUMER_WARPS);
    fence_barrier_init();
  }
  __syncthreads();
  if (!shared.has_work) return;

  const int warp = uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  if (warp < WARPGROUP_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one()) Producer{q, k, v, d_out, shared}.run(shared.tile, problem, gradients);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{problem, gradients, shared, shared.tile, warp / WARPGROUP_WARPS - 1, warp % WARPGROUP_WARPS, lane}.run();
  }
}
