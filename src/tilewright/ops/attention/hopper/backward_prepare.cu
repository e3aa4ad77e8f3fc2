// Fills in an `Entry` of backward_layout.cuh. A warp takes 16 queries, and each quad of lanes two of them.
#include <tilewright/detail/mma.cuh>

#include "device/results.cuh"
#include "device/scheduler.cuh"
#include "device/scores.cuh"
#include "hopper/backward_layout.cuh"

using namespace tw;
using namespace tw::attention;

// From here on, the log-sum-exp's last digit is worth a rounding of a weight.
constexpr float COARSE_LSE = Element::EXPONENT_BITS == 8 ? 0x1p15f : 0x1p12f;
constexpr float SOME_ROUNDINGS = 0x1p-21f;  // of a float32, relative to it

struct alignas(16) Chunk {
  static constexpr int SIZE = 8;
  Element values[SIZE];
};

struct Queries {
  const Problem& problem;
  const Gradients& gradients;
  const Strip strip;

  // A row of the output times its gradient.
  TW_DEVICE float delta(int r) const {
    const Chunk* out = reinterpret_cast<const Chunk*>(problem.out.at(strip.position(r)));
    const Chunk* d_out = reinterpret_cast<const Chunk*>(gradients.d_out.at(strip.position(r)));
    float sum = 0.f;
#pragma unroll
    for (int first = 0; first < V_DIM / Chunk::SIZE; first += 4) {
      const int chunk = first + strip.lane % 4;
      const bool exists = strip.has(r) && chunk * Chunk::SIZE < gradients.v_dim;
      const Chunk left = exists ? out[chunk] : Chunk{};
      const Chunk right = exists ? d_out[chunk] : Chunk{};
#pragma unroll
      for (int i = 0; i < Chunk::SIZE; ++i) {
        sum += left.values[i].widened() * right.values[i].widened();
      }
    }
    return quad_sum(sum);
  }

  // The softmax of the rows again, for their maxima and their sums apart. It is rare, so it need not be quick. These
  // tensor cores give the same bits as the main kernel's.
  TW_DEVICE OnlineSoftmax recount() const {
    const WorkTile& tile = strip.tile;
    const Mask<SLICE_COLUMNS> mask = {problem, tile};
    const BlockList<SLICE_COLUMNS> list = {SPARSE ? MaskRow::of(problem, tile, tile.row / MASK_BLOCK) : nullptr};
    const Blocks places = list.among(mask.touched(strip.first_row, FRAGMENT_ROWS));
    OnlineSoftmax softmax = OnlineSoftmax::empty();
    for (int place = places.first; place < places.end; ++place) {
      const auto [block, is_partial] = list[place];
      const int key = block * SLICE_COLUMNS;
      const Position first_key = {tile.key_batch, tile.key_start + key, tile.head / problem.group};
      Accumulator<SLICE_COLUMNS> scores = {}, no_output = {};
#pragma unroll 1
      for (int column = 0; column < gradients.dim; column += SLICE_COLUMNS) {
        const Slice q = load(gradients.q, tile.query(strip.first_row), strip.present_rows(), column);
        const Slice k = load(gradients.k, first_key, tile.keys - key, column);
        mma::accumulate<Element>(scores, 0, q, {{k.pairs[0], k.pairs[2], k.pairs[1], k.pairs[3]}});
      }
      const auto functions = ScoreFunctions<>::of(problem, tile, tile.head, strip.first_row, key, strip.lane);
      functions.change(scores);
      if (is_partial) functions.hide(scores);
      mask.apply(scores, strip.first_row, block, strip.lane);
      softmax.settle<false, false>(scores, no_output, problem);
      softmax.absorb<false>(scores, problem);
    }
    return softmax;
  }

  TW_DEVICE Slice load(const StridedView& view, Position first, int present_rows, int first_column) const {
    Slice slice;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = Accumulator<8>::row(strip.lane, i % 2);
      const int column = first_column + Accumulator<8>::column(strip.lane, i / 2 * 2);
      const char* pair = view.at(first) + row * view.row_bytes + column * HALF_BYTES;
      slice.pairs[i] = row < present_rows && column < gradients.dim ? *reinterpret_cast<const u32*>(pair) : 0;
    }
    return slice;
  }
};

// Bounds that fall would leave a tile waiting for ever for its turn, so none is dealt. `find` reports them.
TW_DEVICE void reset_tickets(const Problem& problem) {
  bool falls = false;
  if (RAGGED && problem.query_bounds) {
    for (int s = threadIdx.x; s < problem.sequences; s += ROW_THREADS) {
      falls |= load_settled(problem.query_bounds + s) > load_settled(problem.query_bounds + s + 1);
      falls |= load_settled(problem.key_bounds + s) > load_settled(problem.key_bounds + s + 1);
    }
    falls = __syncthreads_or(falls);
  }
  if (threadIdx.x == 0) *problem.tickets = falls ? 1u << 31 : 0;
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    hopper_backward_prepare(const __grid_constant__ Problem problem, const __grid_constant__ Gradients gradients) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x == 0) reset_tickets(problem);
  WorkTile tile;  // backwards, so that what the main kernel needs first is still in L2
  if (!Scheduler<QUERIES, SLICE_COLUMNS, QUERIES, Order::QUERIES, false>{problem}.find(gridDim.x - 1 - blockIdx.x,
                                                                                       tile))
    return;
  const int lane = threadIdx.x % WARP_SIZE;
  const int row_in_tile = threadIdx.x / WARP_SIZE * FRAGMENT_ROWS;
  const Strip strip = {problem, tile, tile.row + row_in_tile, lane};
  const Queries queries = {problem, gradients, strip};
  Entry& entry = entry_of(tile, problem, gradients);

  float lse[ROWS_PER_LANE], delta[ROWS_PER_LANE], exponent[ROWS_PER_LANE], shift[ROWS_PER_LANE] = {};
  bool is_coarse = false;
#pragma unroll
  for (int r = 0; r < ROWS_PER_LANE; ++r) {
    lse[r] = strip.has(r) ? problem.lse[strip.flat_index(r)] : minus_infinity();
    delta[r] = queries.delta(r);
    const bool sees_keys = lse[r] != minus_infinity();
    if (sees_keys && gradients.d_lse) delta[r] -= gradients.d_lse[strip.flat_index(r)];
    if (!sees_keys) delta[r] = 0.f;
    exponent[r] = sees_keys ? lse[r] * LOG2_E : -minus_infinity();
    is_coarse |= sees_keys && fabsf(lse[r]) > COARSE_LSE;
  }
  if (__any_sync(ALL_LANES, is_coarse)) {
    const OnlineSoftmax softmax = queries.recount();
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      // If the row has a sink that counts, or other keys as in ring attention, only the given `lse` knows of them.
      const float total = quad_sum(softmax.sum[r]);
      const float missed =
          lse[r] - fmaf(softmax.reference[r], CHANGES_SCORES ? 1.f : problem.scale * LN_2, __logf(total));
      if (total == 0.f || missed > SOME_ROUNDINGS * fabsf(lse[r])) continue;
      shift[r] = softmax.reference[r];
      exponent[r] = __log2f(total);
    }
  }

#pragma unroll
  for (int r = 0; r < ROWS_PER_LANE; ++r) {
    if (lane % 4 != 0) continue;
    const int row = row_in_tile + Accumulator<8>::row(lane, r);
    entry.terms.lse[row] = exponent[r];
    entry.terms.delta[row] = DROPOUT ? delta[r] / problem.dropout_gain : delta[r];
    entry.shifts[row] = shift[r];
    if constexpr (DROPOUT) entry.terms.dropout_words[row] = dropout::query_word(tile, tile.row + row);
    if (gradients.d_sinks && strip.has(r)) {  // a sink is a key whose value is zero
      gradients.d_sinks[strip.flat_index(r)] = delta[r] == 0.f ? 0.f : -expf(strip.sink() - lse[r]) * delta[r];
    }
  }
  if constexpr (!IN_TURN) {
#pragma unroll
    for (int i = 0; i < sizeof(entry.dq) / sizeof(float4); i += ROW_THREADS) {
      reinterpret_cast<float4*>(entry.dq)[i + threadIdx.x] = {};
    }
  }
  const bool has_shifts = __syncthreads_or(is_coarse);
  if (threadIdx.x == 0) {
    entry.terms.has_shifts = has_shifts;
    entry.turn = 0;
  }
}
