// One query a sequence over a paged cache, as fast as the cache can be read. layout.cuh has the plan.
#include "layout.cuh"

using namespace tw;
using namespace tw::decode;

TW_DEVICE void find_starts(const Problem& problem, SharedMemory& shared) {
  for (int sequence = threadIdx.x; sequence < problem.sequences; sequence += THREADS) {
    shared.starts[sequence + 1] = clamp(ceil_div(problem.lengths[sequence], PAGE_SIZE), 0, problem.table_width);
  }
  __syncthreads();
  if (threadIdx.x < WARP_SIZE) {
    if (threadIdx.x == 0) shared.starts[0] = 0;
    for (int first = 0, before = 0; first < problem.sequences; first += WARP_SIZE) {
      const int sequence = first + threadIdx.x;
      int pages = sequence < problem.sequences ? shared.starts[sequence + 1] : 0;
#pragma unroll
      for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, pages, distance);
        if (threadIdx.x >= distance) pages += earlier;
      }
      if (sequence < problem.sequences) shared.starts[sequence + 1] = before + pages;
      before += __shfl_sync(ALL_LANES, pages, WARP_SIZE - 1);
    }
  }
  __syncthreads();
}

// This block's pages, as places among all.
struct Share {
  const Problem& problem;
  const int* const starts;
  const int number = blockIdx.y;
  const int total = starts[problem.sequences], size = ceil_div(total, gridDim.y);
  const int begin = number * size, end = min(begin + size, total);

  TW_DEVICE int sequence_at(int place) const {
    int low = 0;
    for (int high = problem.sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (starts[middle] <= place) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// Keeps a warp's ring full. Its lanes look up 32 pages at a time.
struct Loader {
  // Blocks take several heads in large batches, where more would slow the projection that is still running.
  static constexpr int PREFETCHED = HEADS > 1 ? STAGES : 2 * STAGES;

  const TensorMap &k, &v;
  const Share& share;
  Ring& ring;
  Barrier* const full;
  const int head, first, lane;  // the warp's n-th page is at `first + n * TEAM`
  int page;

  TW_DEVICE bool has(int n) const { return first + n * TEAM < share.end; }

  TW_DEVICE void look_up(int n) {
    const int place = min(first + (n + lane) * TEAM, share.end - 1), sequence = share.sequence_at(place);
    page = share.problem.block_table[i64(sequence) * share.problem.table_width + place - share.starts[sequence]];
  }
  TW_DEVICE Coord<3> origin() const { return {head * Page::PANELS, page * PAGE_SIZE, 0}; }

  // These two are for the lane that has looked the page up.
  TW_DEVICE void prefetch() const {
    tma_prefetch(k, origin());
    tma_prefetch(v, origin());
  }
  TW_DEVICE void load(u32 n) const {
    const u32 stage = n % STAGES;
    full[stage].arrive_expecting(2 * sizeof(Page));
    tma_load(&ring.k[stage], k, origin(), full[stage], CacheHint::EVICT_FIRST);
    tma_load(&ring.v[stage], v, origin(), full[stage], CacheHint::EVICT_FIRST);
  }

  // The previous kernel may still write any page, so the first ones come only as far as L2 until it ends.
  TW_DEVICE void start() {
    look_up(0);
    if (lane < PREFETCHED && has(lane)) prefetch();
    wait_for_previous_kernel();
    if (lane < STAGES && has(lane)) load(lane);
    __syncwarp();
  }

  TW_DEVICE void refill(u32 n) {
    if (!has(n)) return;
    if (n % WARP_SIZE == 0) look_up(n);
    __syncwarp();
    if (lane == n % WARP_SIZE) load(n);
  }
};

// A warp's part of one sequence.
struct Attention {
  static constexpr int SLICES = DIM / SLICE_COLUMNS;
  static constexpr int ROWS = GROUP > 8 ? 2 : 1;  // of a lane's two, those that may be heads
  using Scores = Accumulator<PAGE_SIZE>;

  const int lane;
  const float scale;
  Slice q[SLICES];
  Accumulator<DIM> weighted = {};
  float maxima[ROWS_PER_LANE] = {LOWEST_FLOAT, LOWEST_FLOAT}, sums[ROWS_PER_LANE] = {};

  TW_DEVICE void load_queries(const Element* heads) {
#pragma unroll
    for (int i = 0; i < 4 * SLICES; ++i) {
      const int row = Scores::row(lane, i % 2), column = Scores::column(lane, i / 2 * 2);
      q[i / 4].pairs[i % 4] =
          i % 2 < ROWS && row < GROUP ? *reinterpret_cast<const u32*>(heads + row * DIM + column) : 0;
    }
  }

  // Past its first `keys`, a page may hold anything, NaNs too.
  TW_DEVICE void add(const Page& k, const Page& v, int keys) {
    Scores halves[2] = {};  // two chains of products, each half as long
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      Slice rows;
      rows.load(k.slice_address(0, slice, lane));
      const Slice columns = {rows.pairs[0], rows.pairs[2], rows.pairs[1], rows.pairs[3]};
      mma::accumulate<Element>(halves[slice % 2], 0, q[slice], columns);
    }
    const Slice weights = softmax(halves, keys);
    const u32 masks[2] = {pair_mask(keys - Scores::column(lane, 0)), pair_mask(keys - Scores::column(lane, 2))};
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      Slice values;
      mma::load_transposed(values, v.slice_address(0, slice, lane));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values.pairs[i] &= masks[i % 2];
      }
      mma::accumulate<Element>(weighted, slice, weights, values);
    }
  }

  TW_DEVICE void store(float4 (&quartets)[HEAD_QUARTETS], float2 (&statistics)[GROUP]) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int row = Scores::row(lane, r);
      const float sum = quad_sum(sums[r]);
      if (row >= GROUP) continue;
      if (lane % 4 == 0) statistics[row] = {maxima[r], sum};
#pragma unroll
      for (int i = 0; i < weighted.PER_ROW; i += 2) {
        float2* const pairs = reinterpret_cast<float2*>(&quartets[swizzled(row, weighted.column(lane, i) / 4)]);
        pairs[lane % 2] = {weighted.at(r, i), weighted.at(r, i + 1)};
      }
    }
  }

  static TW_DEVICE int swizzled(int row, int quartet) { return row * ROW_QUARTETS + (quartet ^ row % 4 * 2); }

 private:
  static TW_DEVICE u32 pair_mask(int keys) { return keys > 1 ? ~0u : keys == 1 ? 0xffff : 0; }

  TW_DEVICE Slice softmax(Scores (&halves)[2], int keys) {
    Scores weights = {};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      float largest = maxima[r];
#pragma unroll
      for (int i = 0; i < Scores::PER_ROW; ++i) {
        const float score = (halves[0].at(r, i) + halves[1].at(r, i)) * scale;
        weights.at(r, i) = Scores::column(lane, i) < keys ? score : minus_infinity();
        largest = fmaxf(largest, weights.at(r, i));
      }
      largest = quad_max(largest);
      const float factor = fast_exp2(maxima[r] - largest);
      maxima[r] = largest;
      sums[r] *= factor;
#pragma unroll
      for (int i = 0; i < Scores::PER_ROW; ++i) {
        sums[r] += weights.at(r, i) = fast_exp2(weights.at(r, i) - largest);
      }
#pragma unroll
      for (int i = 0; i < weighted.PER_ROW; ++i) {
        weighted.at(r, i) *= factor;
      }
    }
    return weights.rounded<Element>(0);
  }
};

TW_DEVICE uint2& result(const Problem& problem, int sequence, int quartet) {
  return reinterpret_cast<uint2*>(problem.out)[(sequence * gridDim.x + blockIdx.x) * QUARTETS + quartet];
}

// Of the whole block, once its warps have stored their parts of the sequence.
struct Merge {
  const Problem& problem;
  const Share& share;
  const SharedMemory& shared;
  const int sequence;
  const int first = share.starts[sequence] / share.size, last = (share.starts[sequence + 1] - 1) / share.size;

  TW_DEVICE void run() const {
    for (int quartet = threadIdx.x; quartet < QUARTETS; quartet += THREADS) {
      const Part part = of_warps(quartet);
      if (first == last) {
        write(part, quartet);
      } else {
        *place_of(share.number, quartet) = part;
      }
    }
    __syncthreads();
    if (first == last || !__syncthreads_or(threadIdx.x == 0 && arrives_last())) return;
    for (int quartet = threadIdx.x; quartet < QUARTETS; quartet += THREADS) {
      write(of_blocks(quartet), quartet);
    }
  }

 private:
  static TW_DEVICE int block(int number) { return number * gridDim.x + blockIdx.x; }
  TW_DEVICE Part* place_of(int number, int quartet) const {
    return problem.parts + (2 * block(number) + (number == first)) * QUARTETS + quartet;
  }

  // The barriers on both sides extend its ordering to the block's other threads.
  TW_DEVICE bool arrives_last() const {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(problem.arrivals + block(first)), "r"(last - first)
                 : "memory");
    return before == last - first;
  }

  TW_DEVICE Part of_warps(int quartet) const {
    const int head = quartet / HEAD_QUARTETS, row = quartet / ROW_QUARTETS % GROUP;
    Part whole = Part::of_nothing();
#pragma unroll
    for (int member = 0; member < TEAM; ++member) {
      const int warp = member * HEADS + head;
      const float2 statistics = shared.statistics[warp][row];
      whole.add({shared.weighted[warp][Attention::swizzled(row, quartet % ROW_QUARTETS)], statistics.x, statistics.y});
    }
    return whole;
  }

  TW_DEVICE Part of_blocks(int quartet) const {
    constexpr int AT_ONCE = 8;
    Part whole = Part::of_nothing();
    for (int number = first; number <= last; number += AT_ONCE) {
      Part parts[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        parts[i] = number + i <= last ? *place_of(number + i, quartet) : Part::of_nothing();
      }
#pragma unroll
      for (const Part& part : parts) {
        whole.add(part);
      }
    }
    return whole;
  }

  TW_DEVICE void write(const Part& whole, int quartet) const {
    const float inverse = whole.sum == 0.f ? 0.f : fast_reciprocal(whole.sum);
    const float4 four = whole.weighted;
    result(problem, sequence, quartet) = {Element::pack(four.x * inverse, four.y * inverse),
                                          Element::pack(four.z * inverse, four.w * inverse)};
  }
};

// A graph's spare rows have no pages, so they lie in no share. The blocks take them in turn.
TW_DEVICE void clear_empty_sequences(const Problem& problem, const SharedMemory& shared) {
  for (int sequence = blockIdx.y; sequence < problem.sequences; sequence += gridDim.y) {
    if (shared.starts[sequence] < shared.starts[sequence + 1]) continue;
    wait_for_previous_kernel();
    for (int quartet = threadIdx.x; quartet < QUARTETS; quartet += THREADS) {
      result(problem, sequence, quartet) = {};
    }
  }
}

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    decode_attention(const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                     const __grid_constant__ Problem problem) {
  SharedMemory& shared = shared_memory[0];
  const int warp = uniform(threadIdx.x / WARP_SIZE), lane = threadIdx.x % WARP_SIZE;
  let_next_kernel_start();
  if (threadIdx.x < 2) prefetch_descriptor(threadIdx.x ? v : k);
  if (lane < STAGES) shared.full[warp][lane].init(1);
  fence_barrier_init();
  find_starts(problem, shared);
  const Share share{problem, shared.starts};
  if (share.begin >= share.end) return clear_empty_sequences(problem, shared);

  const int head = blockIdx.x * HEADS + warp % HEADS;
  Loader loader{k, v, share, shared.rings[warp], shared.full[warp], head, share.begin + warp / HEADS, lane};
  int sequence = share.sequence_at(share.begin);
  loader.start();
#pragma unroll 1
  for (u32 n = 0; shared.starts[sequence] < share.end; ++sequence) {
    if (shared.starts[sequence] == shared.starts[sequence + 1]) continue;
    Attention attention{lane, problem.scale};
    attention.load_queries(problem.q + (sequence * gridDim.x * HEADS + head) * GROUP * DIM);
    const int length = problem.lengths[sequence], start = shared.starts[sequence];
    const int end = min(shared.starts[sequence + 1], share.end);
#pragma unroll 1
    for (int place; (place = loader.first + n * TEAM) < end; ++n) {
      const u32 stage = n % STAGES;
      loader.full[stage].wait(n / STAGES % 2);
      attention.add(loader.ring.k[stage], loader.ring.v[stage], length - (place - start) * PAGE_SIZE);
      loader.refill(n + STAGES);
    }
    attention.store(shared.weighted[warp], shared.statistics[warp]);
    __syncthreads();
    Merge{problem, share, shared, sequence}.run();
  }
  clear_empty_sequences(problem, shared);
}
