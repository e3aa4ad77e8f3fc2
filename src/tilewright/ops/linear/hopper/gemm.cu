// x times a weight's transpose, for a few tokens, as fast as the weight can be read. layout.cuh has the plan.
//
// One thread has TMA load the weight and another x, the teams multiply, and the last warps finish the sums. The SMs do
// not end together, and on the early ones the next kernel loads its first weights meanwhile. A block takes its SM's
// whole shared memory: two smaller ones of the same kernel would often be put on one SM, and hold up the rest.
#include "epilogue.cuh"

using namespace tw;
using namespace tw::linear;

TW_DEVICE void load_weights(const TensorMap& weights, const Schedule& schedule, SharedMemory& shared) {
  const u32 steps = schedule.rounds * STEPS;
  if constexpr (!SETTLED && !EXPERTS) {
#pragma unroll 1
    for (u32 n = 0; n < min(steps, PREFETCHED); ++n) {
      tma_prefetch(weights, schedule.weights_origin(n, 0));
    }
    wait_for_previous_kernel();
  }
  int expert, next = schedule.expert(0);
#pragma unroll 1
  for (u32 n = 0; n < steps; ++n) {
    if (n % STEPS == 0) {
      expert = next;
      next = schedule.expert(n / STEPS + 1);
    }
    const u32 stage = shared.pipeline.acquire(n);
    shared.pipeline.full(n).arrive_expecting(sizeof(shared.weights[0]));
    tma_load(&shared.weights[stage], weights, schedule.weights_origin(n, expert), shared.pipeline.full(n),
             CacheHint::EVICT_FIRST);
  }
  prefetch_for_next_kernel(schedule.problem.ahead, schedule.problem.ahead_bytes);
}

TW_DEVICE void load_x(const TensorMap& x, const TensorMap& norm, const Schedule& schedule, SharedMemory& shared) {
  wait_for_previous_kernel();
#pragma unroll 1
  for (u32 n = 0; n < schedule.rounds * STEPS; ++n) {
    const u32 stage = shared.pipeline.acquire(n);
    const int row = EXPERTS ? schedule.pair_block(n / STEPS) / PAIRS_PER_ROW : 0, column = schedule.step(n) * STEP;
    Barrier& full = shared.pipeline.full(n);
    full.arrive_expecting(sizeof(shared.x[0]) + (NORM ? STEP * HALF_BYTES : 0));
#pragma unroll
    for (int panel = 0; panel < STEP / PANEL_COLUMNS; ++panel) {
      tma_load(shared.x[stage].panels[panel], x, Coord<2>{row, column + panel * PANEL_COLUMNS}, full);
    }
#if CONFIG_NORM
    tma_load(shared.norm[stage], norm, Coord<1>{column}, full);
#endif
  }
}

// By a whole warp, since TMA takes too long over single rows. A row without a pair keeps whatever it held, which
// reaches only its own column of the products.
TW_DEVICE void gather_x(const Problem& problem, const Schedule& schedule, SharedMemory& shared, int lane) {
  constexpr int CHUNK_COLUMNS = CHUNK_BYTES / HALF_BYTES, ROW_LANES = STEP / CHUNK_COLUMNS;
  constexpr int PASS_ROWS = WARP_SIZE / ROW_LANES, PASSES = TOKENS / PASS_ROWS;
  const int own_row = lane / ROW_LANES, own_column = lane % ROW_LANES * CHUNK_COLUMNS;
  int next = schedule.pair(0, lane % TOKENS);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int round = 0; round < schedule.rounds; ++round) {
    int pairs[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      pairs[pass] = __shfl_sync(ALL_LANES, next, pass * PASS_ROWS + own_row);
    }
    next = schedule.pair(round + 1, lane % TOKENS);
#pragma unroll 1
    for (u32 n = round * STEPS; n < (round + 1) * STEPS; ++n) {
      auto& tile = shared.x[shared.pipeline.acquire(n)];
      const int column = schedule.step(n) * STEP + own_column;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (pairs[pass] < 0) break;
        const Element* const row = problem.x + i64(u32(pairs[pass]) / PAIRS_PER_ROW) * problem.x_stride;
        copy_chunk<true>(&tile(pass * PASS_ROWS + own_row, own_column), row + min(column, WIDTH - CHUNK_COLUMNS),
                         column < WIDTH);
      }
      arrive_after_copies(shared.pipeline.full(n));
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warp of a team, which takes every TEAMS-th step.
struct Multiplier {
  static constexpr int STEP_GROUPS = GROUP == 0 || GROUP >= STEP ? 1 : STEP / (GROUP + !GROUP);
  static constexpr int ROUNDS_AHEAD = 8;
  // A quad's lanes have the same rows, so they share the loading of many groups.
  static constexpr int SHARERS = STEP_GROUPS % QUAD == 0 ? QUAD : 1;
  struct Groups {
    Group of[ROWS_PER_LANE][STEP_GROUPS / SHARERS];
  };

  const Problem& problem;
  const Schedule& schedule;
  SharedMemory& shared;
  const int team, strip, lane;

  Products products;

  TW_DEVICE void run() {
#pragma unroll 1
    for (int round = team; round < ROUNDS_AHEAD; round += TEAMS) {
      prefetch_groups(round);
    }
    if constexpr (!SETTLED) wait_for_previous_kernel();
    u32 n = team;
    Groups next = load_groups(n);
#pragma unroll 1
    for (int round = 0; round < schedule.rounds; ++round) {
      prefetch_groups(round + ROUNDS_AHEAD);
      products = {};
#pragma unroll 1
      for (; n < (round + 1) * STEPS; n += TEAMS) {
        const Groups groups = next;
        next = load_groups(n + TEAMS);  // ahead of the wait, whose loop keeps the assembler from putting it off
        const u32 stage = uniform(shared.pipeline.wait(n));
        apply_norm_weight(stage);
        start_products(stage, groups);
        wgmma::wait<0>(products);
        shared.pipeline.release(n, lane == 0);
      }
      hand_over(round);
    }
  }

  static TW_DEVICE int group_of(u32 step) { return GROUP ? step * STEP / (GROUP + !GROUP) : 0; }

  // Of all of a round's steps, since a step does not last as long as a load from memory.
  TW_DEVICE void prefetch_groups(int round) const {
    constexpr int PER_SECTOR = 32 / sizeof(Scale);
    const int first = group_of(schedule.rank * STEPS), last = group_of((schedule.rank + 1) * STEPS);
    if (GROUP && round % TEAMS == team && round < schedule.rounds) {
      const Features features = Features::of(schedule, round, strip, lane);
      for (int group = first + lane / 2 % 2 * PER_SECTOR; group < last + PER_SECTOR; group += 2 * PER_SECTOR) {
        prefetch_to_l2(Group::scale_at(problem, features, lane % 2, min(group, last)));
        if constexpr (ZEROS) prefetch_to_l2(Group::zero_at(problem, features, lane % 2, min(group, last)));
      }
    }
  }

  TW_DEVICE Groups load_groups(u32 n) const {
    const Features features = Features::of(schedule, n / STEPS, strip, lane);
    Groups groups;
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE * STEP_GROUPS / SHARERS; ++i) {
      const int r = i % ROWS_PER_LANE, group = i / ROWS_PER_LANE * SHARERS + lane % SHARERS;
      groups.of[r][i / ROWS_PER_LANE] = Group::load(problem, features, r, group_of(schedule.step(n)) + group);
    }
    return groups;
  }

  // To x, where it lies. The epilogue divides by the root of the mean square.
  TW_DEVICE void apply_norm_weight(u32 stage) {
#if CONFIG_NORM
    constexpr int ROW_CHUNKS = PANEL_ROW_BYTES / sizeof(Chunk), CHUNKS = sizeof(shared.x[0]) / sizeof(Chunk);
    Chunk* const chunks = reinterpret_cast<Chunk*>(&shared.x[stage]);
#pragma unroll
    for (int first = 0; first < CHUNKS; first += TEAM_THREADS) {
      const u32 own = first + strip * WARP_SIZE + lane;
      const u32 token = own / ROW_CHUNKS % TOKENS, panel = own / (ROW_CHUNKS * TOKENS);
      if (own >= CHUNKS || token >= problem.tokens) continue;
      const u32 unswizzled = panel * ROW_CHUNKS + (own ^ token) % ROW_CHUNKS;
      const Chunk weight = reinterpret_cast<const Chunk*>(shared.norm[stage])[unswizzled];
      Chunk values = chunks[own];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values.words[i] = Element::multiply(values.words[i], weight.words[i]);
      }
      chunks[own] = values;
    }
    store_fence();
    sync_named(2 + team, TEAM_THREADS);
#endif
  }

  TW_DEVICE void start_products(u32 stage, const Groups& groups) {
#if CONFIG_PLAIN
    wgmma::mma(products, row_part<wgmma::ROWS>(shared.weights[stage], strip / WARPGROUP_WARPS),
               transposed(shared.x[stage]));
#else
    Scaling scalings[ROWS_PER_LANE][STEP_GROUPS];
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE * STEP_GROUPS; ++i) {
      const int r = i % ROWS_PER_LANE, group = i / ROWS_PER_LANE;
      const Scaling own = Scaling::of(groups.of[r][group / SHARERS]);
      scalings[r][group] = SHARERS > 1 ? own.in_quad(group % SHARERS) : own;
    }
    const auto scaling = [&](int r, int column) { return scalings[r][column / (STEP / STEP_GROUPS)]; };
    Slice slices[2][PANEL_SLICES];  // one is unpacked while the other is multiplied
#pragma unroll
    for (int panel = 0; panel < STEP / PANEL_COLUMNS; ++panel) {
      if (panel >= 2) wgmma::wait_for_operands<1>();
      unpack(slices[panel % 2], shared.weights[stage], strip * FRAGMENT_ROWS, panel, lane, scaling);
      wgmma::mma(products, slices[panel % 2], transposed(column_part<PANEL_COLUMNS>(shared.x[stage], panel)));
    }
#endif
  }

  TW_DEVICE void hand_over(int round) {
    shared.sums_free[strip].wait(round % 2 ^ 1);
    PartialSums& sums = shared.sums[strip / CLUSTER][schedule.rank * TEAMS + team];
    Barrier& full = shared.sums_full[strip / CLUSTER];
#pragma unroll
    for (int i = 0; i < Products::SIZE / 4; ++i) {
      send(strip % CLUSTER, sums.values[i][lane], products.four(i), full);
    }
  }
};

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_gemm(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x,
                const __grid_constant__ TensorMap norm, const __grid_constant__ Problem problem) {
  SharedMemory& shared = shared_memory[0];
  if constexpr (SETTLED || !EXPERTS) let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_descriptor(weights);
    prefetch_descriptor(x);
    if constexpr (NORM) prefetch_descriptor(norm);
  }
  if (threadIdx.x < STAGES) {
    shared.pipeline.full_barriers[threadIdx.x].init(1 + (LISTED ? WARP_SIZE : 1));
    shared.pipeline.empty_barriers[threadIdx.x].init(STRIPS);
  }
  if (threadIdx.x < STRIPS) shared.sums_free[threadIdx.x].init(1);
  if (threadIdx.x < STRIPS / CLUSTER) shared.sums_full[threadIdx.x].init(1);
  fence_barrier_init();
  __syncthreads();
  publish_barriers();

  if constexpr (EXPERTS && !SETTLED) {
    wait_for_previous_kernel();
    let_next_kernel_start();
  }
  const Schedule schedule{problem};
  const int warp = uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  if (warp < TEAMS * STRIPS) {
    Multiplier{problem, schedule, shared, warp / STRIPS, warp % STRIPS, lane}.run();
  } else if (warp < TEAMS * STRIPS + EPILOGUE_WARPS) {
    Epilogue{problem, schedule, shared, warp % EPILOGUE_WARPS, lane}.run();
  } else if (LISTED && warp % 2) {
    gather_x(problem, schedule, shared, lane);
  } else if (elect_one()) {
    warp % 2 ? load_x(x, norm, schedule, shared) : load_weights(weights, schedule, shared);
  }
}
