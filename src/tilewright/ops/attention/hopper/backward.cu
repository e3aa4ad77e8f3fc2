// Attention backward for Hopper: a persistent block of one producer and two consumer warpgroups.
// backward_layout.cuh says who owns which buffer.
#include "device/scheduler.cuh"
#include "hopper/backward_consumer.cuh"

using namespace tw;
using namespace tw::attention;

// The one thread that picks the tiles and has TMA load their operands.
struct Producer {
  const TiledView<QUERIES>& q;
  const TiledView<KEYS>& k;
  const TiledView<KEYS>& v;
  const TiledView<QUERIES>& d_out;
  const Problem& problem;
  const Gradients& gradients;
  SharedMemory& shared;

  u32 tiles_loaded = 0;
  u32 steps_loaded = 0;

  // Even a block's first tile is drawn. A tile that waits for its turn then waits only for tiles that have a block.
  TW_DEVICE void run() {
    const Scheduler<KEYS, QUERIES, KEYS, IN_TURN ? Order::KEYS_IN_TURN : Order::KEYS> scheduler{problem};
    wait_for_previous_kernel();  // the consumers touch no memory before they hear from us
    for (u32 number; (number = atomicAdd(problem.tickets, 1)) < problem.tiles;) {
      // Its place is free: the consumers have let go of the keys of a later tile than the one that had it.
      if (scheduler.find(number, work().tile)) load_tile();
    }
    work().steps = -1;
    shared.key_pipeline.acquire(tiles_loaded);
    shared.key_pipeline.full(tiles_loaded).arrive();
  }

  TW_DEVICE Work& work() const { return shared.work[tiles_loaded % WORK_IN_FLIGHT]; }

  // The last queries first, where all of a head's tiles begin. They go through the group's heads one after another,
  // which keeps fewer in L2. But IN_TURN that would hold a short tile to the pace of a long one.
  TW_DEVICE void load_tile() {
    const WorkTile& tile = work().tile;
    const bool sees_nothing = SPARSE ? !tile.listed : tile.first_block * QUERIES >= tile.keys;
    const int steps = work().steps = sees_nothing ? 0 : (tile.end_block - tile.first_block) * gradients.group;
#pragma unroll 1
    for (int step = 0; step < max(steps, 1); ++step) {
      const int blocks = tile.end_block - tile.first_block;
      const int blocks_done = IN_TURN ? step / gradients.group : step % max(blocks, 1);
      const int member = IN_TURN ? step % gradients.group : step / max(blocks, 1);
      if (step < steps) load_queries(tile.end_block - 1 - blocks_done, member);
      if (step == 0) load_keys();  // second, since their buffer is busy until the running tile ends
    }
    ++tiles_loaded;
  }

  TW_DEVICE Position first_key() const {
    const WorkTile& tile = work().tile;
    return {tile.query_batch, tile.query_start + tile.row, tile.head / gradients.parts};
  }

  TW_DEVICE void load_keys() const {
    const u32 stage = shared.key_pipeline.acquire(tiles_loaded);
    const int present = work().tile.queries_from(work().tile.row);
    Barrier& full = shared.key_pipeline.full(tiles_loaded);
    full.arrive_expecting(sizeof(shared.k[0]) + sizeof(shared.v[0]));
    k.load(shared.k[stage], 0, first_key(), present, full);
    v.load(shared.v[stage], 0, first_key(), present, full);
  }

  TW_DEVICE void load_queries(int place, int member) {
    const WorkTile& tile = work().tile;
    const auto [block, is_partial] = BlockList<QUERIES>{tile.listed}[place];
    const Position first = {tile.key_batch, tile.key_start + block * QUERIES, tile.head * gradients.group + member};
    const int present = tile.keys - block * QUERIES;
    const u32 slot = first_block_of(tile.sequence, tile.key_start, tile.keys) + block;
    const u32 entry = slot * problem.heads * gradients.group + first.head;
    // The tiles that see some queries lie next to each other.
    const bool follows = IN_TURN && block < Mask<QUERIES>{problem, tile}.touched(tile.row - KEYS, KEYS).end;

    const u32 stage = shared.query_pipeline.acquire(steps_loaded);
    Barrier& full = shared.query_pipeline.full(steps_loaded++);
    shared.steps[stage] = {entry, block, follows ? u32(tile.row) / KEYS : 0, first.head, is_partial};
    full.arrive_expecting(sizeof(shared.q[0]) + sizeof(shared.d_out[0]) + sizeof(RowTerms));
    q.load(shared.q[stage], 0, first, present, full);
    d_out.load(shared.d_out[stage], 0, first, present, full);
    bulk_load(shared.row_terms[stage], &gradients.entries[entry].terms, full);
  }
};

// Setting a flag waits for all that the block has sent to memory, so the consumers leave it to threads of their own.
// Those also wait for the turn and send dQ, if it is staged.
TW_DEVICE void pass_turns(u32 sender, const Gradients& gradients, SharedMemory& shared) {
  for (u32 n = sender;; n += SENDERS) {
    const Sent sent = shared.sent[shared.sent_pipeline.wait(n)];
    if (sent.next_turn == 0) return;
    Entry& entry = gradients.entries[sent.entry];
#if CONFIG_STAGED
    if (sent.turn == 0) {
      bulk_store(&entry.dq, shared.dq);
    } else {
      wait_for_flag(&entry.turn, sent.turn);
      settle_stores();
      bulk_add(&entry.dq, shared.dq);
    }
    store_commit();
    store_wait<0>();
    shared.sent_pipeline.release(n);
    settle_stores();
#else
    shared.sent_pipeline.release(n);
#endif
    set_flag(&entry.turn, sent.next_turn);
  }
}

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_attention_backward(const __grid_constant__ TiledView<QUERIES> q, const __grid_constant__ TiledView<KEYS> k,
                              const __grid_constant__ TiledView<KEYS> v,
                              const __grid_constant__ TiledView<QUERIES> d_out, const __grid_constant__ Problem problem,
                              const __grid_constant__ Gradients gradients) {
  SharedMemory& shared = shared_memory[0];
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_descriptor(q.map);
    prefetch_descriptor(k.map);
    prefetch_descriptor(v.map);
    prefetch_descriptor(d_out.map);
    shared.key_pipeline.init(CONSUMERS * WARPGROUP_SIZE);
    shared.query_pipeline.init(CONSUMERS * WARPGROUP_SIZE);
    shared.d_score_pipeline.init(CONSUMER_WARPS, KEYS / FRAGMENT_ROWS);
    shared.sent_pipeline.init(1, CONSUMERS * WARPGROUP_SIZE);
    fence_barrier_init();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  if (warp < WARPGROUP_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one()) Producer{q, k, v, d_out, problem, gradients, shared}.run();
    if (IN_TURN && warp > 0 && warp <= SENDERS && elect_one()) pass_turns(warp - 1, gradients, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    const int index = warp / WARPGROUP_WARPS - 1;
    if constexpr (KEYS > wgmma::ROWS) {
      Consumer<Finds::BOTH>{problem, gradients, shared, index, warp % WARPGROUP_WARPS, lane}.run();
    } else if (index == 0) {
      Consumer<Finds::DK>{problem, gradients, shared, 0, warp % WARPGROUP_WARPS, lane}.run();
    } else {
      Consumer<Finds::DV>{problem, gradients, shared, 1, warp % WARPGROUP_WARPS, lane}.run();
    }
  }
}
