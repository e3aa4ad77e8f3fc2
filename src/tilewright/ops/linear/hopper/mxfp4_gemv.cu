// One token through experts in MXFP4, where the GEMM takes longer to unpack the weights than to read them.
//
// A block has one strip of one expert, and its warps share the runs of 32 columns. Each lane loads whole runs of its
// two rows into registers. One token leaves the product's other columns free, so each lane of a quad gets its own, in
// which x is zero for the other three. That lane then receives the sum of just its run, and scales that, not each code.
#include "formats.cuh"

using namespace tw;
using namespace tw::linear;

constexpr int WARPS = CONFIG_TEAMS, THREADS = WARPS * WARP_SIZE;
constexpr int RESIDENT_THREADS = CONFIG_NORM ? 640 : 768;  // of an SM; any more would spill registers
constexpr int CHUNK_COLUMNS = CHUNK_BYTES / HALF_BYTES;
constexpr int RUN_CHUNKS = 4;  // of x; a run's codes are one chunk
constexpr int RUNS = ceil_div(WIDTH, RUN_CHUNKS* CHUNK_COLUMNS), LANE_RUNS = ceil_div(RUNS, WARPS* QUAD);
// x takes one of these and the sum the other, in place of the codes' MXFP4_FACTOR.
constexpr float ROOT_OF_FACTOR = 0x1p63f;
static_assert(FORMAT == Format::MXFP4 && IS_BFLOAT && EXPERTS && TOKENS == 1 && STRIPS == 1);

struct SharedMemory {
  Chunk x[RUNS + 1][RUN_CHUNKS];  // the last run is zeros
  float sums[WARPS][FRAGMENT_ROWS];
  float squares[WARPS];
};

TW_DEVICE Chunk load_once(const Chunk* from) {
  Chunk chunk;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.words[0]), "=r"(chunk.words[1]), "=r"(chunk.words[2]), "=r"(chunk.words[3])
               : "l"(from));
  return chunk;
}

// Times any norm's weight. The result is this thread's part of the sum of squares.
TW_DEVICE float load_x(const Problem& problem, int pair, SharedMemory& shared) {
  constexpr int CHUNKS = WIDTH / CHUNK_COLUMNS, ROOM = (RUNS + 1) * RUN_CHUNKS, PASSES = ceil_div(ROOM, THREADS);
  const Chunk* const row = reinterpret_cast<const Chunk*>(problem.x + i64(pair / PAIRS_PER_ROW) * problem.x_stride);
  Chunk values[PASSES], weights[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const int readable = min(pass * THREADS + threadIdx.x, CHUNKS - 1);
    values[pass] = row[readable];
    if constexpr (CONFIG_NORM) weights[pass] = reinterpret_cast<const Chunk*>(problem.norm)[readable];
  }
  float squares = 0.f;
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const u32 own = pass * THREADS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 both = values[pass].words[i];
      if constexpr (CONFIG_NORM) {
        const float low = widened<Element>(both, 0), high = widened<Element>(both, 1);
        squares += own < CHUNKS ? low * low + high * high : 0.f;
        both = Element::multiply(both, weights[pass].words[i]);
      }
      both = Element::multiply(both, Element::pack(ROOT_OF_FACTOR, ROOT_OF_FACTOR));
      values[pass].words[i] = own < CHUNKS ? both : 0;
    }
    if (own < ROOM) shared.x[own / RUN_CHUNKS][own % RUN_CHUNKS] = values[pass];
  }
  return squares;
}

// Of a run of each of the lane's rows. The two sums are the first and third values.
TW_DEVICE Accumulator<8> multiply(const Chunk (&codes)[ROWS_PER_LANE], const Chunk (&x)[RUN_CHUNKS]) {
  Accumulator<8> products = {};
#pragma unroll
  for (int p = 0; p < RUN_CHUNKS; ++p) {
    const Chunk values = x[p];
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
      const auto bits = [&](int i) { return mxfp4_bits(codes[i % 2].words[word + i / 2], p); };
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(products.values[0]), "+f"(products.values[1]), "+f"(products.values[2]), "+f"(products.values[3])
          : "r"(bits(0)), "r"(bits(1)), "r"(bits(2)), "r"(bits(3)), "r"(values.words[word]),
            "r"(values.words[word + 1]));
    }
  }
  return products;
}

// By a lane for each pair of features.
TW_DEVICE void finish(const Problem& problem, const SharedMemory& shared, Features features, int pair, int lane,
                      const Element (&biases)[ROWS_PER_LANE]) {
  float sums[ROWS_PER_LANE] = {}, squares = 0.f;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) {
    sums[0] += shared.sums[warp][Accumulator<8>::row(lane, 0)];
    sums[1] += shared.sums[warp][Accumulator<8>::row(lane, 1)];
    if constexpr (CONFIG_NORM) squares += shared.squares[warp];
  }
  const float factor = CONFIG_NORM ? rsqrtf(squares / WIDTH + problem.eps) : 1.f;
  const float first = sums[0] * factor + biases[0].widened(), second = sums[1] * factor + biases[1].widened();
  Element* const out = problem.out + pair * problem.out_width;
  out[features[0]] = Element::rounded(THEN == Then::SWIGLU ? problem.gated(first, second) : first);
  if (THEN != Then::SWIGLU && features[1] < problem.features) out[features[1]] = Element::rounded(second);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)
    hopper_mxfp4_gemv(const __grid_constant__ Problem problem) {
  __shared__ SharedMemory shared;
  if constexpr (!SETTLED) wait_for_previous_kernel();
  let_next_kernel_start();
  const int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  const auto run = [&](int i) { return (i * WARPS + warp) * QUAD + lane % QUAD; };
  const Schedule schedule{problem};
  const Features features = Features::of(schedule, 0, 0, lane);
  const int pair = schedule.pair(0, 0);

  Chunk codes[LANE_RUNS][ROWS_PER_LANE];
  Group groups[LANE_RUNS][ROWS_PER_LANE];
  Element biases[ROWS_PER_LANE];
#pragma unroll
  for (int r = 0; r < ROWS_PER_LANE; ++r) {
    const u32 row = features.readable(r, problem);
#pragma unroll
    for (int i = 0; i < LANE_RUNS; ++i) {
      codes[i][r] = load_once(problem.weights + i64(row) * RUNS + min(run(i), RUNS - 1));
      groups[i][r] = Group::load(problem, features, r, run(i));
    }
    biases[r] = problem.bias ? problem.bias[row] : Element{};
  }
  wait_for_previous_kernel();
  float squares = load_x(problem, pair, shared);
  __syncthreads();

  const bool has_column = lane / QUAD == Accumulator<8>::column(lane, 0);
  float sums[ROWS_PER_LANE] = {};
#pragma unroll
  for (int i = 0; i < LANE_RUNS; ++i) {
    Accumulator<8> products = multiply(codes[i], shared.x[has_column ? min(run(i), RUNS) : RUNS]);
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      sums[r] = fmaf(products.at(r, 0) * ROOT_OF_FACTOR, groups[i][r].widened(), sums[r]);
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS_PER_LANE; ++r) {
    shared.sums[warp][Accumulator<8>::row(lane, r)] = quad_sum(sums[r]);
  }
  if constexpr (CONFIG_NORM) {
#pragma unroll
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
      squares += __shfl_xor_sync(ALL_LANES, squares, distance);
    }
    shared.squares[warp] = squares;
  }
  __syncthreads();
  if (warp == 0 && lane % QUAD == 0) finish(problem, shared, features, pair, lane, biases);
}
