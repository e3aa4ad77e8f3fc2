// x times a weight's transpose, for a few tokens, as fast as the weight can be read. layout.cuh has the plan.
//
// One thread has TMA load the weight and another x, the teams multiply, and the last warps finish the sums. The SMs do
// not end together, and on the early ones the next kernel loads its first weights meanwhile. A block takes its SM's
// whole shared memory: two smaller ones of the same kernel would often be put on one SM, and hold up the rest.
#include "epilogue.cuh"

using namespace tw;
using namespace tw::linear;

TW_DEVICE void load_weights(const TensorMap& weights, const Schedule& schedule, SharedMemory& shared) {
  // The map of paired rows has axes for the heads, the strips in half of one, the two halves and a strip's rows.
  const auto origin = [&](u32 n) {
    const int strip = schedule.tile(n / STEPS) * STRIPS, byte = schedule.step(n) * PANEL_ROW_BYTES;
    constexpr bool PAIRED = THEN == Then::SWIGLU || THEN == Then::ROTATION;
    return PAIRED ? Coord<5>{strip / SPAN, strip % SPAN, 0, 0, byte} : Coord<5>{0, 0, 0, strip * FRAGMENT_ROWS, byte};
  };
  const u32 steps = schedule.rounds * STEPS;
  if constexpr (!SETTLED) {
#pragma unroll 1
    for (u32 n = 0; n < min(steps, PREFETCHED); ++n) {
      tma_prefetch(weights, origin(n));
    }
    wait_for_previous_kernel();
  }
#pragma unroll 1
  for (u32 n = 0; n < steps; ++n) {
    const u32 stage = shared.pipeline.acquire(n);
    shared.pipeline.full(n).arrive_expecting(sizeof(shared.weights[0]));
    tma_load(&shared.weights[stage], weights, origin(n), shared.pipeline.full(n), CacheHint::EVICT_FIRST);
  }
}

TW_DEVICE void load_x(const TensorMap& x, const TensorMap& norm, const Schedule& schedule, SharedMemory& shared) {
  wait_for_previous_kernel();
#pragma unroll 1
  for (u32 n = 0; n < schedule.rounds * STEPS; ++n) {
    const u32 stage = shared.pipeline.acquire(n);
    const int column = schedule.step(n) * STEP;
    Barrier& full = shared.pipeline.full(n);
    full.arrive_expecting(sizeof(shared.x[0]) + (NORM ? STEP * HALF_BYTES : 0));
#pragma unroll
    for (int panel = 0; panel < STEP / PANEL_COLUMNS; ++panel) {
      tma_load(shared.x[stage].panels[panel], x, Coord<2>{0, column + panel * PANEL_COLUMNS}, full);
    }
#if CONFIG_NORM
    tma_load(shared.norm[stage], norm, Coord<1>{column}, full);
#endif
  }
}

// A warp of a team, which takes every TEAMS-th step.
struct Multiplier {
  static constexpr int STEP_GROUPS = GROUP == 0 || GROUP >= STEP ? 1 : STEP / (GROUP + !GROUP);
  struct Groups {
    Group of[ROWS_PER_LANE][STEP_GROUPS];
  };

  const Problem& problem;
  const Schedule& schedule;
  SharedMemory& shared;
  const int team, strip, lane;

  Products products;

  TW_DEVICE void run() {
    prefetch_groups();
    if constexpr (!SETTLED) wait_for_previous_kernel();
    u32 n = team;
    Groups next = load_groups(n);
#pragma unroll 1
    for (int round = 0; round < schedule.rounds; ++round) {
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

  // Of all this block's steps, since a step does not last as long as a load from memory.
  TW_DEVICE void prefetch_groups() const {
    constexpr int PER_SECTOR = 32 / sizeof(Scale);
    const int first = group_of(schedule.rank * STEPS), last = group_of((schedule.rank + 1) * STEPS);
    for (int round = team; GROUP && round < schedule.rounds; round += TEAMS) {
      const u32 row = Features::of(schedule.tile(round), strip, lane).readable(lane % 2, problem);
      for (int group = first + lane / 2 % 2 * PER_SECTOR; group < last + PER_SECTOR; group += 2 * PER_SECTOR) {
        prefetch_to_l2(Group::scale_at(problem, row, min(group, last)));
        if constexpr (ZEROS) prefetch_to_l2(Group::zero_at(problem, row, min(group, last)));
      }
    }
  }

  TW_DEVICE Groups load_groups(u32 n) const {
    const Features features = Features::of(schedule.tile(n / STEPS), strip, lane);
    Groups groups;
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE * STEP_GROUPS; ++i) {
      const int r = i % ROWS_PER_LANE, group = i / ROWS_PER_LANE;
      groups.of[r][group] = Group::load(problem, features.readable(r, problem), group_of(schedule.step(n)) + group);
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
        values.pairs[i] = Element::multiply(values.pairs[i], weight.pairs[i]);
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
    const auto scaling = [&](int r, int column) { return Scaling::of(groups.of[r][column / (STEP / STEP_GROUPS)]); };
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
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_descriptor(weights);
    prefetch_descriptor(x);
    if constexpr (NORM) prefetch_descriptor(norm);
  }
  if (threadIdx.x < STAGES) {
    shared.pipeline.full_barriers[threadIdx.x].init(2);
    shared.pipeline.empty_barriers[threadIdx.x].init(STRIPS);
  }
  if (threadIdx.x < STRIPS) shared.sums_free[threadIdx.x].init(1);
  if (threadIdx.x < STRIPS / CLUSTER) shared.sums_full[threadIdx.x].init(1);
  fence_barrier_init();
  __syncthreads();
  publish_barriers();

  const Schedule schedule(problem);
  const int warp = uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  if (warp < TEAMS * STRIPS) {
    Multiplier{problem, schedule, shared, warp / STRIPS, warp % STRIPS, lane}.run();
  } else if (warp < TEAMS * STRIPS + EPILOGUE_WARPS) {
    Epilogue{problem, schedule, shared, warp % EPILOGUE_WARPS, lane}.run();
  } else if (elect_one()) {
    warp % 2 ? load_x(x, norm, schedule, shared) : load_weights(weights, schedule, shared);
  }
}
