// The experts' GEMM for prefill, where a block has enough pairs to keep the tensor cores busy. See problem.cuh.
//
// One warpgroup gathers the pairs' rows of x a panel at a time, and has TMA load the weights. Two others each multiply
// half of a tile's rows. `wgmma` may be of any width on the side of the pairs, so a block costs only what it holds.
// Blocks are large and tiles short, since a weight that two SMs need has often left L2 before the second comes for it.
#include "formats.cuh"

using namespace tw;
using namespace tw::linear;

constexpr int UNIT = WARP_SIZE;  // of pairs; the loop is compiled for each multiple
constexpr int WIDEST_PRODUCT = 256;
constexpr int CONSUMERS = TILE_ROWS / wgmma::ROWS;
constexpr int CHUNK_COLUMNS = CHUNK_BYTES / HALF_BYTES;
constexpr int OUT_COLUMNS = wgmma::ROWS / (THEN == Then::SWIGLU ? 2 : 1);  // of a consumer
static_assert(LISTED && CLUSTER == 1 && TOKENS % UNIT == 0);

// A step's weights arrive with its first panel of x, and are free once its last panel has been released.
constexpr int STEP_PANELS = STEP / PANEL_COLUMNS;
constexpr int STAGES = STEP_PANELS == 1 ? 4 : 5;
constexpr int WEIGHT_STAGES = ceil_div(STAGES + STEP_PANELS - 1, STEP_PANELS);

struct SharedMemory {
  Tile<Element, TILE_ROWS, PANEL_COLUMNS> weights[WEIGHT_STAGES];
  Tile<Element, TOKENS, PANEL_COLUMNS> x[STAGES];
  Tile<Element, UNIT, OUT_COLUMNS> results[CONSUMERS][2];  // one is filled while the other is read
  Pipeline<STAGES> pipeline;                               // counts panels
};
static_assert(sizeof(SharedMemory) <= CONFIG_SHARED_BYTES);

// A row without a pair keeps whatever it held, which reaches only its own column of the products.
TW_DEVICE void produce(const TensorMap& weights, const Schedule& schedule, SharedMemory& shared, int thread) {
  constexpr int ROW_THREADS = PANEL_COLUMNS / CHUNK_COLUMNS, PASS_ROWS = WARPGROUP_SIZE / ROW_THREADS;
  constexpr int PASSES = TOKENS / PASS_ROWS;
  const Problem& problem = schedule.problem;
  const int own_row = thread / ROW_THREADS, own_column = thread % ROW_THREADS * CHUNK_COLUMNS;
  int next_pairs[PASSES], next_expert;
  const auto look_up = [&](int round) {
    next_expert = schedule.expert(round);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      next_pairs[pass] = schedule.pair(round, pass * PASS_ROWS + own_row);
    }
  };
  look_up(0);
  wait_for_previous_kernel();
  u32 n = 0;
#pragma unroll 1
  for (int round = 0; round < schedule.rounds; ++round) {
    const int expert = next_expert;
    int rows[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      rows[pass] = next_pairs[pass] < 0 ? -1 : next_pairs[pass] / PAIRS_PER_ROW;
    }
    look_up(round + 1);
#pragma unroll 1
    for (int column = own_column; column < STEPS * STEP; column += PANEL_COLUMNS, ++n) {
      auto& tile = shared.x[shared.pipeline.acquire(n)];
      Barrier& full = shared.pipeline.full(n);
      if (const u32 step = n / STEP_PANELS; thread == 0) {
        const bool opens_step = n % STEP_PANELS == 0;
        full.arrive_expecting(opens_step ? sizeof(shared.weights[0]) : 0);
        if (opens_step) {
          tma_load(&shared.weights[step % WEIGHT_STAGES], weights, schedule.weights_origin(step, expert), full,
                   CacheHint::EVICT_FIRST);
        }
      }
      Element* const to = &tile(own_row, own_column);
      const Element* const from = opaque(problem.x + min(column, WIDTH - CHUNK_COLUMNS));
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (rows[pass] < 0) continue;
        copy_chunk<true>(to + pass * PASS_ROWS * PANEL_COLUMNS, from + i64(rows[pass]) * problem.x_stride,
                         column < WIDTH);
      }
      arrive_after_copies(full);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warp of a multiplying warpgroup.
struct Consumer {
  static constexpr int PANEL_GROUPS = GROUP == 0 || GROUP >= PANEL_COLUMNS ? 1 : PANEL_COLUMNS / (GROUP + !GROUP);
  struct Groups {
    Group of[ROWS_PER_LANE][PANEL_GROUPS];
  };

  const Problem& problem;
  const Schedule& schedule;
  SharedMemory& shared;
  const int index, warp, lane;

  u32 n = 0, stored = 0;  // panels and units so far
  Features features;
  int pairs[TOKENS / UNIT];

  TW_DEVICE void run() {
    const int first_of_unit = min(lane * UNIT, TOKENS - UNIT);
    int next = schedule.pair(0, first_of_unit);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int round = 0; round < schedule.rounds; ++round) {
      const int units = __popc(__ballot_sync(ALL_LANES, next >= 0));
      next = schedule.pair(round + 1, first_of_unit);
#pragma unroll
      for (int unit = 0; unit < TOKENS / UNIT; ++unit) {
        pairs[unit] = schedule.pair(round, unit * UNIT + lane);
      }
      features = Features::of(schedule, round, index * WARPGROUP_WARPS + warp, lane);
      take_tile<TOKENS>(round, units * UNIT);
    }
  }

  template <int COUNT>
  TW_DEVICE void take_tile(int round, int count) {
    if constexpr (COUNT > UNIT) {
      if (count < COUNT) return take_tile<COUNT - UNIT>(round, count);
    }
    constexpr int PARTS = ceil_div(COUNT, WIDEST_PRODUCT);
    Accumulator<COUNT / PARTS> products[PARTS] = {};
    wait_for(products);  // or the compiler would zero some while others are being multiplied
    multiply(products);
    scale_and_add_bias(products);
    store(products, round);
  }

#if CONFIG_PLAIN
  template <int N, int PARTS>
  TW_DEVICE void multiply(Accumulator<N> (&products)[PARTS]) {
#pragma unroll 1
    for (int panel = 0; panel < STEPS; ++panel, ++n) {
      const u32 stage = uniform(shared.pipeline.wait(n));
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        wgmma::mma(products[part], row_part<wgmma::ROWS>(shared.weights[stage], index),
                   transposed(row_part<N>(shared.x[stage], part)));
      }
      wgmma::wait_for_operands<PARTS>();
      shared.pipeline.release(n - 1, lane == 0 && panel > 0);
    }
    wait_for(products);
    shared.pipeline.release(n - 1, lane == 0);
  }
#else
  // One consumer unpacks while the other multiplies.
  template <int N>
  TW_DEVICE void multiply(Accumulator<N> (&products)[1]) {
    Groups groups = load_groups(0);
    const auto scaling = [&](int r, u32 column) {
      return Scaling::of(groups.of[r][column % PANEL_COLUMNS / (PANEL_COLUMNS / PANEL_GROUPS)]);
    };
#pragma unroll 1
    for (u32 panel = 0; panel < STEPS * STEP_PANELS; ++panel, ++n) {
      const auto& x = shared.x[uniform(shared.pipeline.wait(n))];
      const auto& weights = shared.weights[n / STEP_PANELS % WEIGHT_STAGES];
      Slice slices[PANEL_SLICES];
      unpack(slices, weights, index * wgmma::ROWS + warp * FRAGMENT_ROWS, panel % STEP_PANELS, lane, scaling);
      wgmma::mma(products[0], slices, transposed(row_part<N>(x, 0)));
      groups = load_groups(panel + 1);
      wait_for(products);
      shared.pipeline.release(n, lane == 0);
    }
  }

  TW_DEVICE Groups load_groups(u32 panel) const {
    const int first = GROUP ? panel * PANEL_COLUMNS / (GROUP + !GROUP) : 0;
    Groups groups;
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE * PANEL_GROUPS; ++i) {
      const int r = i % ROWS_PER_LANE, group = i / ROWS_PER_LANE;
      groups.of[r][group] = Group::load(problem, features, r, first + group);
    }
    return groups;
  }
#endif

  template <int N, int PARTS>
  static TW_DEVICE void wait_for(Accumulator<N> (&products)[PARTS]) {
#pragma unroll
    for (auto& part : products) {
      wgmma::wait<0>(part);
    }
  }

  template <int N, int PARTS>
  TW_DEVICE void scale_and_add_bias(Accumulator<N> (&products)[PARTS]) const {
    constexpr bool SCALED = FORMAT != Format::PLAIN && GROUP == 0;
    if (!SCALED && !problem.bias) return;
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const float scale = SCALED ? Group::load(problem, features, r, 0).widened() * SCALE_FACTOR : 1.f;
      const float bias = problem.bias ? problem.bias[features.readable(r, problem)].widened() : 0.f;
#pragma unroll
      for (int i = 0; i < PARTS * N / QUAD; ++i) {
        float& value = products[i % PARTS].at(r, i / PARTS);
        value = value * scale + bias;
      }
    }
  }

  // A unit at a time is transposed in shared memory, so that each pair's row is written 16 bytes at a time.
  template <int N, int PARTS>
  TW_DEVICE void store(Accumulator<N> (&products)[PARTS], int round) {
    constexpr int ROW_THREADS = OUT_COLUMNS / CHUNK_COLUMNS, PASS_ROWS = WARPGROUP_SIZE / ROW_THREADS;
    const u32 thread = warp * WARP_SIZE + lane, own_column = thread % ROW_THREADS * CHUNK_COLUMNS;
    const int column = (schedule.tile(round) * CONSUMERS + index) * OUT_COLUMNS + own_column;
    // Of so many eights of pairs: two for the lane's first row, and then for its second.
    const auto four = [&](int eight) { return products[eight / (N / 8)].four(eight % (N / 8)); };
#pragma unroll
    for (int unit = 0; unit < PARTS * N / UNIT; ++unit) {
      auto& results = shared.results[index][stored++ % 2];
      Slice slices[ROWS_PER_LANE];
#pragma unroll
      for (int i = 0; i < UNIT / 8; ++i) {
        const float4 sums = four(unit * UNIT / 8 + i);
        slices[0].pairs[i] = THEN == Then::SWIGLU
                                 ? Element::pack(problem.gated(sums.x, sums.z), problem.gated(sums.y, sums.w))
                                 : Element::pack(sums.x, sums.y);
        slices[1].pairs[i] = Element::pack(sums.z, sums.w);
      }
      store_transposed(slices[0], results(lane, warp * OUT_COLUMNS / WARPGROUP_WARPS));
      if constexpr (THEN != Then::SWIGLU) store_transposed(slices[1], results(lane, warp * FRAGMENT_ROWS + 8));
      sync_named(1 + index, WARPGROUP_SIZE);
#pragma unroll
      for (int first = 0; first < UNIT; first += PASS_ROWS) {
        const u32 row = first + thread / ROW_THREADS;
        const Chunk chunk = reinterpret_cast<const Chunk&>(results(row, own_column));
        const int pair = __shfl_sync(ALL_LANES, pairs[unit], row);
        if (pair >= 0 && column < problem.out_width) {
          reinterpret_cast<Chunk&>(problem.out[i64(pair) * problem.out_width + column]) = chunk;
        }
      }
    }
  }

  // Each lane names a row of one of the slice's four 8 x 8 matrices, as they are once transposed.
  static TW_DEVICE void store_transposed(Slice slice, Element& row) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(&row)), "r"(slice.pairs[0]), "r"(slice.pairs[1]), "r"(slice.pairs[2]),
                   "r"(slice.pairs[3])
                 : "memory");
  }
};

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP_SIZE, 1)
    hopper_grouped_gemm(const __grid_constant__ TensorMap weights, const __grid_constant__ Problem problem) {
  SharedMemory& shared = shared_memory[0];
  if (threadIdx.x == 0) {
    prefetch_descriptor(weights);
    shared.pipeline.init(CONSUMERS * WARPGROUP_WARPS, 1 + WARPGROUP_SIZE);
    fence_barrier_init();
  }
  __syncthreads();
  if constexpr (!SETTLED) wait_for_previous_kernel();
  let_next_kernel_start();

  const Schedule schedule{problem};
  const int index = warpgroup(), thread = threadIdx.x % WARPGROUP_SIZE;
  if (index == CONSUMERS) {
    shrink_registers<120>();
    produce(weights, schedule, shared, thread);
  } else {
    grow_registers<192>();
    Consumer{problem, schedule, shared, index, uniform(thread / WARP_SIZE), thread % WARP_SIZE}.run();
  }
}
