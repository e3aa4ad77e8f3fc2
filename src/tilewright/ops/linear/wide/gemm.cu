// x times a weight's transpose, for many tokens, with what follows it fused. layout.cuh has the plan.
#include "epilogue.cuh"

using namespace tw;
using namespace tw::wide;

// One thread. The weight's first steps are loaded while the previous kernel ends, if the launch lets the two overlap.
struct Loader {
  static constexpr int EARLY = STEPS < STAGES ? STEPS : STAGES;
  static constexpr int X_ROWS = TOKENS / SHARERS;

  const TensorMap &weights, &x;
  const Schedule& schedule;
  SharedMemory& shared;

  TW_DEVICE void run() const {
    Place place = schedule.place(0);
#pragma unroll 1
    for (int step = 0; step < EARLY; ++step) {
      load_weights(place, step, step);
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 round = 0, n = 0; round < schedule.rounds; place = schedule.place(++round)) {
#pragma unroll 1
      for (int step = 0; step < STEPS; ++step, ++n) {
        if (n >= EARLY) load_weights(place, step, n);
        load_x(place, step, n);
      }
    }
    if constexpr (CHAINED) prefetch_for_next_kernel(schedule.problem.ahead, schedule.problem.ahead_bytes);
  }

  TW_DEVICE void load_weights(Place place, int step, u32 n) const {
    auto& tile = shared.stages[shared.pipeline.acquire(n)].weights;
    Barrier& full = shared.pipeline.full(n);
    const CacheHint hint = schedule.down == 1 ? CacheHint::EVICT_FIRST : CacheHint::NORMAL;
    full.arrive_expecting(sizeof(Stage));
#pragma unroll
    for (int row = 0; row < SIDES * PAIRS; row += BOX_ROWS) {
      const Coord<2> origin{place.feature(row % PAIRS, row / PAIRS), schedule.column(step)};
      tma_load(tile.panels[0] + row * PANEL_ROW_BYTES, weights, origin, full, hint);
    }
  }

  TW_DEVICE void load_x(Place place, int step, u32 n) const {
    const int row = schedule.sharer * X_ROWS;
    char* const box = shared.stages[shared.pipeline.stage(n)].x.panels[0] + row * PANEL_ROW_BYTES;
    const Coord<2> origin{place.token + row, schedule.column(step)};
    if constexpr (SHARERS == 1) {
      tma_load(box, x, origin, shared.pipeline.full(n));
    } else {
      tma_load_multicast(box, x, origin, shared.pipeline.full(n), (1 << SHARERS) - 1);
    }
  }
};

// A warp of either warpgroup.
struct Multiplier {
  // The spare warps have had the time for one half of a tile after so many steps of the next.
  static constexpr int MIDWAY = ceil_div(STEPS, 2);

  const Problem& problem;
  const Schedule& schedule;
  SharedMemory& shared;
  const int warp, lane;

  u32 n = 0;
  Products products;
  Slice half[HALF_SLICES];

  TW_DEVICE void run() {
#pragma unroll 1
    for (int round = 0;; ++round) {
      start_with_bias(schedule.place(round));
      multiply(MIDWAY);
      if (round > 0) hand_over(2 * round - 1);
      multiply(STEPS - MIDWAY);
      if (round + 1 == schedule.rounds) break;
      round_half(0);
      hand_over(2 * round);
      round_half(1);
    }
    finish_last_tile();
  }

  TW_DEVICE void start_with_bias(Place place) {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const int feature = place.feature(row_of_warp() + Products::row(lane, r), warp / WARPGROUP_WARPS);
      const bool has_bias = BIAS && schedule.split == 0 && feature < problem.features;
      const float bias = has_bias ? problem.bias[feature].widened() : 0.f;
#pragma unroll
      for (int i = 0; i < Products::PER_ROW; ++i) {
        products.at(r, i) = bias;
      }
    }
  }

  // The last steps are not released, since the other blocks may be gone by then.
  TW_DEVICE void release(u32 step) {
    if (lane < SHARERS && step + STAGES < schedule.rounds * STEPS) {
      arrive_in(SHARERS > 1 ? lane : schedule.split, shared.pipeline.empty_barriers[shared.pipeline.stage(step)]);
    }
  }

  TW_DEVICE void multiply(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++n) {
      const Stage& stage = shared.stages[shared.pipeline.wait(n)];
      wgmma::mma(products, row_part<PAIRS>(stage.weights, warp / WARPGROUP_WARPS), transposed(stage.x));
      wgmma::wait_for_operands<1>();
      if (step > 0) release(n - 1);
    }
    wgmma::wait<0>(products);
    if (steps > 0) release(n - 1);
  }

  TW_DEVICE void round_half(int which) {
#pragma unroll
    for (int slice = 0; slice < HALF_SLICES; ++slice) {
      half[slice] = products.rounded<Element>(which * HALF_SLICES + slice);
    }
  }

  TW_DEVICE void hand_over(u32 number) {
    shared.halves.acquire(number);
#pragma unroll
    for (int slice = 0; slice < HALF_SLICES; ++slice) {
      store_transposed(half[slice], shared.rows + slice * SLICE_COLUMNS);
    }
    shared.halves.full(number).arrive();
  }

  TW_DEVICE void store_transposed(const Slice& slice, Row* rows) const {
    const Element* const place = rows[lane / 16 * 8 + lane % 8].sides[0] + warp * FRAGMENT_ROWS + lane / 8 % 2 * 8;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(place)), "r"(slice.pairs[0]), "r"(slice.pairs[1]), "r"(slice.pairs[2]),
                   "r"(slice.pairs[3])
                 : "memory");
  }

  TW_DEVICE void finish_last_tile() {
    constexpr int OWN_TOKENS = ceil_div(TOKENS, SPLITS);
    constexpr int PASSES = ceil_div(OWN_TOKENS, Epilogue<MULTIPLIER_WARPS, 1>::ROWS);
    const int first = schedule.split * OWN_TOKENS, count = min(TOKENS - first, OWN_TOKENS);
    const Place place = schedule.place(schedule.rounds - 1);
    Epilogue<MULTIPLIER_WARPS, PASSES> epilogue{problem, {place.pair, place.token + first}, count, int(threadIdx.x)};

    wait_for_previous_kernel();
    sync_named(1, MULTIPLIERS);  // both warpgroups are done with the stages
    if constexpr (SPLITS > 1) {
      products.map([&](float value, int pair, int token) {
        return shared.partial[token].at(warp / WARPGROUP_WARPS, pair) = value;
      });
      epilogue.fetch();
      cluster_sync();
      epilogue.finish(shared.partial + first);
    } else {
#pragma unroll
      for (int slice = 0; slice < Products::SLICES; ++slice) {
        store_transposed(products.rounded<Element>(slice), shared.last + slice * SLICE_COLUMNS);
      }
      epilogue.fetch();
      sync_named(1, MULTIPLIERS);
      epilogue.finish(shared.last);
    }
  }
};

TW_DEVICE void finish_halves(const Problem& problem, const Schedule& schedule, SharedMemory& shared, int thread) {
  using Passes = Epilogue<SPARE_WARPS, THEN == Then::ROTATION ? 2 : 4>;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int number = 0; number < 2 * (schedule.rounds - 1); ++number) {
    const Place place = schedule.place(number / 2);
    shared.halves.wait(number);
#pragma unroll 1
    for (int row = 0; row < TOKENS / 2; row += Passes::ROWS) {
      Passes epilogue{problem, {place.pair, place.token + number % 2 * TOKENS / 2 + row}, TOKENS / 2 - row, thread};
      epilogue.fetch();
      epilogue.finish(shared.rows + row);
    }
    shared.halves.release(number);
  }
}

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    wide_gemm(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x,
              const __grid_constant__ Problem problem) {
  SharedMemory& shared = shared_memory[0];
  let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_descriptor(weights);
    prefetch_descriptor(x);
    shared.pipeline.init(MULTIPLIER_WARPS * SHARERS);
    shared.halves.init(SPARE_WARPS * WARP_SIZE, MULTIPLIERS);
    fence_barrier_init();
  }
  __syncthreads();
  publish_barriers();

  const Schedule schedule{problem};
  const int warp = uniform(threadIdx.x / WARP_SIZE);
  if (warp < MULTIPLIER_WARPS) {
    grow_registers<208>();
    Multiplier multiplier{problem, schedule, shared, warp, int(threadIdx.x % WARP_SIZE)};
    multiplier.run();
  } else {
    shrink_registers<88>();
    if (warp < MULTIPLIER_WARPS + SPARE_WARPS) {
      finish_halves(problem, schedule, shared, threadIdx.x - MULTIPLIERS);
    } else if (elect_one()) {
      Loader{weights, x, schedule, shared}.run();
    }
  }
}
