// x times a weight's transpose, for a few tokens, as fast as the weight can be read. layout.cuh has the plan.
//
// One thread has TMA load the weight and x, warpgroups multiply, and with NORM two warps stand between them. The SMs do
// not end together, and on the early ones the next kernel loads its first weights meanwhile. A block takes its SM's
// whole shared memory: two smaller ones of the same kernel would often be put on one SM, and hold up the rest.
#include "epilogue.cuh"

using namespace tw;
using namespace tw::linear;

#define TRACE(i, when) if (CONFIG_TRACE && (when)) { u64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); reinterpret_cast<u64*>(problem.trace)[blockIdx.x * 8 + i] = t; }

struct Producer {
  const TensorMap& weights;
  const TensorMap& x;
  const TensorMap& norm;
  const Problem& problem;
  SharedMemory& shared;

  TW_DEVICE void run() const {
    constexpr int LOADED = SETTLED ? STAGES : 0;
    each_step(LOADED + PREFETCHED, [&](int n, const Coord<5>& origin, int) {
      n < LOADED ? load_weights(n, origin) : tma_prefetch(weights, origin);
    });
    wait_for_previous_kernel();
    TRACE(1, true);
    each_step(problem.all_steps, [&](int n, const Coord<5>& origin, int step) {
      if (n >= LOADED) load_weights(n, origin);
      load_x(n, step * STEP);
    });
    TRACE(2, true);
  }

  // For at most so many of this block's steps: its number here, where its weights are, and its number in its tile.
  template <class Visit>
  TW_DEVICE void each_step(int most, Visit visit) const {
    Segments segments = {problem};
    int n = 0;
    for (Segment segment; n < most && segments.next(segment);) {
      // The map of paired rows has axes for the heads, the strips in half of one, the two halves and a strip's rows.
      const int strip = segment.tile * CONSUMER_WARPS;
      Coord<5> origin = {0, 0, 0, segment.tile * TILE_ROWS};
      if (THEN == Then::SWIGLU || THEN == Then::ROTATION) origin = {strip / problem.span, strip % problem.span};
#pragma unroll 1
      for (int step = segment.first; step < segment.end && n < most; ++step) {
        origin[4] = step * PANEL_ROW_BYTES;
        visit(n++, origin, step);
      }
    }
  }

  TW_DEVICE void load_weights(u32 n, const Coord<5>& origin) const {
    const u32 stage = shared.pipeline.acquire(n);
    Barrier& full = shared.pipeline.full(n);
    full.arrive_expecting(sizeof(shared.weights[0]) + sizeof(shared.x[0]) + (NORM ? STEP * HALF_BYTES : 0));
    tma_load(&shared.weights[stage], weights, origin, full, CacheHint::EVICT_FIRST);
  }

  TW_DEVICE void load_x(u32 n, int column) const {
    const u32 stage = shared.pipeline.stage(n);
#pragma unroll
    for (int panel = 0; panel < STEP / PANEL_COLUMNS; ++panel) {
      tma_load(shared.x[stage].panels[panel], x, Coord<2>{0, column + panel * PANEL_COLUMNS}, shared.pipeline.full(n));
    }
#if CONFIG_NORM
    tma_load(shared.norm[stage], norm, Coord<1>{column}, shared.pipeline.full(n));
#endif
  }
};

#if CONFIG_NORM
// Multiplies x by the norm's weight where it lies, and sums its squares. The epilogue divides by their root.
TW_DEVICE void apply_norm(const Problem& problem, SharedMemory& shared, int thread) {
  constexpr int CHUNKS = PANEL_ROW_BYTES / sizeof(Slice);  // in a row of a panel; each thread keeps to one
  constexpr int ROWS_AT_ONCE = NORM_THREADS / CHUNKS;
  static_assert(ROWS_AT_ONCE == SWIZZLE_ROWS);
  struct alignas(16) Chunk {
    u32 pairs[4];
  };
  const int chunk = thread % CHUNKS ^ thread / CHUNKS;
  Segments segments = {problem};
  u32 n = 0;
  for (Segment segment; segments.next(segment);) {
    float squares[TOKENS / ROWS_AT_ONCE] = {};
#pragma unroll 1
    for (int step = segment.first; step < segment.end; ++step) {
      const u32 stage = shared.pipeline.wait(n++);
#pragma unroll
      for (int panel = 0; panel < STEP / PANEL_COLUMNS; ++panel) {
        const Chunk weight = reinterpret_cast<const Chunk*>(shared.norm[stage])[panel * CHUNKS + chunk];
        Chunk* const own = reinterpret_cast<Chunk*>(shared.x[stage].panels[panel]) + thread;
        Chunk values[TOKENS / ROWS_AT_ONCE];
#pragma unroll
        for (int i = 0; i < TOKENS / ROWS_AT_ONCE; ++i) {
          values[i] = own[i * NORM_THREADS];
        }
#pragma unroll
        for (int i = 0; i < TOKENS / ROWS_AT_ONCE; ++i) {
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            u32& pair = values[i].pairs[j];
            const float low = widened<Element>(pair, 0), high = widened<Element>(pair, 1);
            squares[i] += low * low + high * high;
            pair = Element::multiply(pair, weight.pairs[j]);
          }
          own[i * NORM_THREADS] = values[i];
        }
      }
      if (step == segment.end - 1) {
#pragma unroll
        for (int i = 0; i < TOKENS / ROWS_AT_ONCE; ++i) {
          const float four = quad_sum(squares[i]);
          const float total = four + __shfl_xor_sync(ALL_LANES, four, 4);
          if (thread % CHUNKS == 0) shared.squares[stage][i * ROWS_AT_ONCE + thread / CHUNKS] = total;
        }
      }
      store_fence();
      shared.normed[stage].arrive();
    }
  }
}
#endif

struct Consumer {
  using Products = Sums::Products;
  static constexpr int GROUPS = GROUP == 0 || GROUP >= STEP ? 1 : STEP / (GROUP + !GROUP);  // in a step

  struct Groups {
    Group of[ROWS_PER_LANE][GROUPS];
  };

  const Problem& problem;
  SharedMemory& shared;
  const int warp;
  const int lane;

  u32 taken = 0;  // steps
  Sums sums;
  u32 scale_rows[ROWS_PER_LANE], zero_rows[ROWS_PER_LANE];  // where this lane's rows start in those two
  Groups next;

  TW_DEVICE void run() {
    prefetch_groups();
    Epilogue epilogue = {problem, lane};
    epilogue.look_up_tokens();
    wait_for_previous_kernel();
    Segments segments = {problem};
    for (Segment segment; segments.next(segment);) {
      const Features features = Features::of(segment.tile, warp, lane, problem);
      epilogue.open(features);
      multiply(segment, features);
      TRACE(4, threadIdx.x == 0);
      if (segment.end < problem.steps) {
        leave_sums();
      } else {
        if (segment.first > 0) gather_sums(segments.block_with(segment.tile * problem.steps));
        TRACE(5, threadIdx.x == 0);
        epilogue.run(sums);
      }
      TRACE(6, threadIdx.x == 0);
    }
  }

  static TW_DEVICE int group_of(int step) { return GROUP ? u32(step * STEP) / max(GROUP, 1) : 0; }

  TW_DEVICE void find_rows(Features features) {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const u32 row = min(features[r], problem.features - 1);
      scale_rows[r] = row / problem.block_rows * problem.groups;
      zero_rows[r] = row * problem.groups;
    }
  }

  // Of all this block's steps, since a step does not last as long as a load from memory.
  TW_DEVICE void prefetch_groups() {
    if constexpr (FORMAT == Format::PLAIN) return;
    constexpr int SECTOR_BYTES = 32;
    Segments segments = {problem};
    for (Segment segment; segments.next(segment);) {
      find_rows(Features::of(segment.tile, warp, lane, problem));
      const int last = min(group_of(segment.end), problem.groups - 1);
      constexpr int PER_SECTOR = SECTOR_BYTES / sizeof(Scale);
      for (int group = group_of(segment.first) + lane % 4 * PER_SECTOR; group < last + PER_SECTOR;
           group += 4 * PER_SECTOR) {
#pragma unroll
        for (int r = 0; r < ROWS_PER_LANE; ++r) {
          prefetch_to_l2(static_cast<const Scale*>(problem.scales) + scale_rows[r] + min(group, last));
          if constexpr (ZEROS) prefetch_to_l2(problem.zeros + zero_rows[r] + min(group, last));
        }
      }
    }
  }

  TW_DEVICE void load_groups(int step) {
#pragma unroll
    for (int i = 0; i < ROWS_PER_LANE * GROUPS; ++i) {
      const int r = i % ROWS_PER_LANE, group = i / ROWS_PER_LANE;
      next.of[r][group] = Group::load(problem, scale_rows[r], zero_rows[r], group_of(step) + group);
    }
  }

  TW_DEVICE void multiply(Segment segment, Features features) {
    sums = {};
    find_rows(features);
    load_groups(segment.first);
#pragma unroll 1
    for (int step = segment.first; step < segment.end; ++step) {
      // Ahead of the wait, whose loop keeps the assembler from putting these loads off.
      const Groups current = next;
      load_groups(step + 1);
      const u32 stage = uniform(shared.pipeline.wait(taken));
      TRACE(3, taken == 0 && threadIdx.x == 0);
#if CONFIG_NORM
      shared.normed[stage].wait(shared.pipeline.parity(taken));
      if (step == segment.end - 1) {
#pragma unroll
        for (int i = 0; i < Products::PER_ROW; ++i) {
          sums.squares[i] = shared.squares[stage][Products::column(lane, i)];
        }
      }
#endif
      if (!CONFIG_NO_MATH) start_products(stage, current);
      wgmma::wait<0>(sums.products);
      shared.pipeline.release(taken++, lane == 0);
    }
  }

  TW_DEVICE void start_products(u32 stage, const Groups& groups) {
#if CONFIG_PLAIN
    const int first_row = warp / WARPGROUP_WARPS * wgmma::ROWS;
    wgmma::start_times_transposed<Element>(sums.products, shared.weights[stage], shared.x[stage], first_row, true);
#else
    Slice slices[2][PANEL_SLICES];  // one is unpacked while the other is multiplied
#pragma unroll
    for (int panel = 0; panel < STEP / PANEL_COLUMNS; ++panel) {
      if (panel >= 2) wgmma::wait_for_operands<1>();
      const auto scaling = [&](int r, int column) { return Scaling::of(groups.of[r][column / (STEP / GROUPS)]); };
      unpack(slices[panel % 2], shared.weights[stage], warp * FRAGMENT_ROWS, panel, lane, scaling);
      wgmma::start_times_panel_transposed<Element>(sums.products, slices[panel % 2], shared.x[stage], panel);
    }
#endif
  }

#if CONFIG_INLINE
  static constexpr int PAIRS = Products::SIZE / 2 + (NORM ? Products::PER_ROW / 2 : 0);
  TW_DEVICE float& value(int i) { return i < Products::SIZE ? sums.products.values[i] : sums.squares[i - Products::SIZE]; }

  TW_DEVICE void leave_sums() {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      asm volatile("{.reg .b128 w; .reg .b64 v; mov.b64 v, {%1, %2}; mov.b128 w, {v, %3}; st.relaxed.gpu.global.b128 [%0], w;}" ::"l"(&problem.partials[blockIdx.x][warp].pairs[i][lane]), "f"(value(2 * i)), "f"(value(2 * i + 1)), "l"(PartialSums::READY) : "memory");
    }
  }

  TW_DEVICE void gather_sums(int first_block) {
    constexpr int AT_ONCE = (CONSUMER_WARPS == 16 ? 14 : 24) / PAIRS;
#pragma unroll 1
    for (int first = first_block; first < blockIdx.x; first += AT_ONCE) {
      Stamped seen[AT_ONCE][PAIRS];
      for (bool ready = false; !ready;) {
        ready = true;
#pragma unroll
        for (int b = 0; b < AT_ONCE; ++b) {
#pragma unroll
          for (int i = 0; i < PAIRS; ++i) {
            Stamped& s = seen[b][i];
            asm volatile("{.reg .b128 w; .reg .b64 v; ld.relaxed.gpu.global.b128 w, [%3]; mov.b128 {v, %2}, w; mov.b64 {%0, %1}, v;}" : "=f"(s.values.x), "=f"(s.values.y), "=l"(s.flag) : "l"(&problem.partials[min(first + b, blockIdx.x - 1)][warp].pairs[i][lane]) : "memory");
            ready &= s.flag == PartialSums::READY;
          }
        }
      }
#pragma unroll
      for (int b = 0; b < AT_ONCE; ++b) {
        if (first + b >= blockIdx.x) break;
#pragma unroll
        for (int i = 0; i < PAIRS; ++i) {
          value(2 * i) += seen[b][i].values.x;
          value(2 * i + 1) += seen[b][i].values.y;
          problem.partials[first + b][warp].pairs[i][lane].flag = 0;
        }
      }
    }
    __syncwarp();
  }
#else
  TW_DEVICE void leave_sums() const {
    PartialSums& partial = problem.partials[blockIdx.x][warp];
#pragma unroll
    for (int i = 0; i < Products::SIZE / 4; ++i) {
      partial.products[i][lane] = sums.products.four(i);
    }
    if (NORM && lane < 4) {
#pragma unroll
      for (int i = 0; i < Products::PER_ROW; ++i) {
        partial.squares[Products::column(lane, i)] = sums.squares[NORM ? i : 0];
      }
    }
    __syncwarp();
    if (lane == 0) set_flag(&partial.flag, PartialSums::READY);
  }

  // Earlier blocks start no later than this one, and wait for nothing before they leave their sums.
  TW_DEVICE void gather_sums(int first_block) {
    for (int block = first_block + lane; block < blockIdx.x; block += WARP_SIZE) {
      wait_for_flag(&problem.partials[block][warp].flag, PartialSums::READY);
      problem.partials[block][warp].flag = 0;
    }
    __syncwarp();
    constexpr int AT_ONCE = TOKENS <= 8 ? 8 : TOKENS * CONSUMER_WARPS <= 256 ? 4 : TOKENS * CONSUMER_WARPS <= 512 ? 3 : 1;  // as many as there are registers for
#pragma unroll 1
    for (int first = first_block; first < blockIdx.x; first += AT_ONCE) {
#pragma unroll
      for (int block = first; block < first + AT_ONCE; ++block) {
        // With no branch, so that all the loads are under way together.
        const PartialSums& partial = problem.partials[min(block, blockIdx.x - 1)][warp];
        const bool exists = block < blockIdx.x;
#pragma unroll
        for (int i = 0; i < Products::SIZE / 4; ++i) {
          const float4 four = partial.products[i][lane];
          const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            sums.products.values[4 * i + j] += exists ? values[j] : 0.f;
          }
        }
#pragma unroll
        for (int i = 0; i < (NORM ? Products::PER_ROW : 0); ++i) {
          const float square = partial.squares[Products::column(lane, i)];
          sums.squares[i] += exists ? square : 0.f;
        }
      }
    }
  }
#endif
};

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    hopper_gemm(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x,
                const __grid_constant__ TensorMap norm, const __grid_constant__ Problem problem) {
  SharedMemory& shared = shared_memory[0];
  let_next_kernel_start();
  TRACE(0, threadIdx.x == 0);
  if (threadIdx.x == 0) {
    prefetch_descriptor(weights);
    prefetch_descriptor(x);
    shared.pipeline.init(CONSUMER_WARPS);
#if CONFIG_NORM
    prefetch_descriptor(norm);
    for (Barrier& barrier : shared.normed) {
      barrier.init(NORM_THREADS);
    }
#endif
    fence_barrier_init();
  }
  __syncthreads();

  const int warp = uniform(threadIdx.x / WARP_SIZE);
  if (warp < CONSUMER_WARPS) {
    Consumer{problem, shared, warp, int(threadIdx.x % WARP_SIZE)}.run();
  } else if (warp == CONSUMER_WARPS) {
    if (elect_one()) Producer{weights, x, norm, problem, shared}.run();
  } else {
#if CONFIG_NORM
    apply_norm(problem, shared, threadIdx.x - (THREADS - NORM_THREADS));
#endif
  }
}
