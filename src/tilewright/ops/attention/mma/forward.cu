// FlashAttention-2's forward pass on mma.sync. A block takes B_R queries of one head, and each warp its own rows of
// them; they go through the keys B_C at a time, last block first. layout.cuh says who owns which buffer.
#include "device/results.cuh"
#include "device/scheduler.cuh"
#include "device/scores.cuh"
#include "mma/layout.cuh"

using namespace tw;
using namespace tw::attention;

// Rows from `present_rows` on, if BOUNDED, and columns from DIM on become zeros.
template <int DIM, bool BOUNDED, int ROWS>
TW_DEVICE void load_tile(RowTile<ROWS, D_HEAD, SWIZZLED>& tile, char* own_start, i64 row_bytes, int present_rows) {
  const auto copy = [&](char* shared, const char* global, int row, int column) {
    copy_chunk<ASYNC_COPY>(shared, global, (!BOUNDED || row < present_rows) && (DIM == D_HEAD || column < DIM));
  };
  tile.template for_each_chunk<ROWS, THREADS>(0, own_start, row_bytes, threadIdx.x, copy);
}

struct Warp {
  const StridedView& k;
  const StridedView& v;
  const Problem& problem;
  SharedMemory& shared;
  const WorkTile& tile;
  const int row_in_tile;  // this warp's first
  const int lane;

  bool lacks_page = false;
  char* next_keys;  // this thread's share of the block to load next
  char* next_values;
  Slice q[DIM_SLICES][STRIPS];
  Accumulator<B_C> scores[STRIPS];
  Accumulator<D_HEAD> output[STRIPS] = {};
  OnlineSoftmax softmax[STRIPS];

  TW_DEVICE void run(const StridedView& queries) {
    int place = first_place() + tile.end_block - tile.first_block - 1;
    const int block = listed(place).number;
    const Position last_block = {tile.key_batch, tile.key_start + block * B_C, kv_head()};
    next_keys = shared.k.own_start(k.at(last_block), k.row_bytes, threadIdx.x);
    next_values = shared.v.own_start(v.at(last_block), v.row_bytes, threadIdx.x);
    char* const own_queries = shared.q.own_start(queries.at(tile.query(tile.row)), queries.row_bytes, threadIdx.x);
    load_tile<QK_DIM, true>(shared.q, own_queries, queries.row_bytes, tile.queries - tile.row);
    if constexpr (EAGER) load_keys<true>(block);
    if constexpr (Q_TILES == 0) {
      wait_for_copies<ASYNC_COPY>();
#pragma unroll
      for (int slice = 0; slice < DIM_SLICES; ++slice) {
        load_query_slice(slice);
      }
    }
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      softmax[strip] = OnlineSoftmax::empty();
    }

    const Mask<B_C> mask = {problem, tile};
    // As a comparison with `whole.end`, this loop's condition makes the best config spill.
#pragma unroll 1
    for (; place >= first_place() && (listed(place).number + 1) * B_C > mask.end(tile.row); --place) {
      step<true>(place);
    }
#pragma unroll 1
    for (; place >= first_place() && listed(place).number >= mask.whole(tile.row, B_R).first; --place) {
      step<false>(place);
    }
#pragma unroll 1
    for (; WINDOWED && place >= first_place(); --place) {
      step<true>(place);
    }
    store();
    if constexpr (PAGE_SIZE) report_if(lacks_page, problem);
  }

  TW_DEVICE int kv_head() const { return u32(tile.head) / problem.group; }
  // A constant saves a register. A tile that sees nothing then takes block 0, which is as wholly masked.
  TW_DEVICE int first_place() const { return WINDOWED || SPLIT || SPARSE ? tile.first_block : 0; }
  TW_DEVICE ListedBlock listed(int place) const { return BlockList<B_C>{tile.listed}[place]; }
  TW_DEVICE int first_row(int strip) const { return tile.row + row_in_tile + strip * FRAGMENT_ROWS; }

  // AT_EDGE: a side of the window or the end of the keys crosses this block.
  template <bool AT_EDGE>
  TW_DEVICE void step(int place) {
    const auto [block, is_partial] = listed(place);
    if constexpr (!EAGER) load_keys<AT_EDGE>(block);
    wait_for_copies<ASYNC_COPY>();
    if constexpr (EAGER) load_values<AT_EDGE>(block);
    multiply_by_keys();

    if constexpr (!EAGER) load_values<AT_EDGE>(block);
    wait_for_copies<ASYNC_COPY>();
    if (EAGER && place > first_place()) load_keys<false>(listed(place - 1).number);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      const auto functions = ScoreFunctions<>::of(problem, tile, tile.head, first_row(strip), block * B_C, lane);
      functions.change(scores[strip]);
      if (is_partial) functions.hide(scores[strip]);
      if constexpr (AT_EDGE) Mask<B_C>{problem, tile}.apply(scores[strip], first_row(strip), block, lane);
      softmax[strip].settle<false, OPTIMIZED_SOFTMAX>(scores[strip], output[strip], problem);
    }
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      softmax[strip].absorb<OPTIMIZED_SOFTMAX>(scores[strip], problem);
      dropout::Queries::of(tile, first_row(strip), lane).drop(scores[strip], block, lane, problem);
    }
    multiply_by_values();
  }

  TW_DEVICE void multiply_by_keys() {
    Slice slices[DIM_SLICES][KEY_SLICES];  // only those of the steps under way take registers
    const auto load = [&](int depth) {
      if constexpr (Q_TILES != 0) load_query_slice(depth);
#pragma unroll
      for (int slice = 0; slice < KEY_SLICES; ++slice) {
        slices[depth][slice].load(shared.k.slice_address_by_rows(slice * FRAGMENT_ROWS, depth, lane));
      }
    };
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      scores[strip] = {};
    }
    mma::in_steps<DIM_SLICES, QK_STEP, DOUBLE_BUFFER>(load,
                                                      [&](int depth) { accumulate(scores, q[depth], slices[depth]); });
  }

  TW_DEVICE void multiply_by_values() {
    Slice slices[KEY_SLICES][DIM_SLICES];
    const auto load = [&](int depth) {
#pragma unroll
      for (int slice = 0; slice < DIM_SLICES; ++slice) {
        mma::load_transposed(slices[depth][slice], shared.v.slice_address(depth * FRAGMENT_ROWS, slice, lane));
      }
    };
    const auto multiply = [&](int depth) {
      Slice weights[STRIPS];
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        weights[strip] = scores[strip].rounded<Element>(depth);
      }
      accumulate(output, weights, slices[depth]);
    };
    mma::in_steps<KEY_SLICES, PV_STEP, DOUBLE_BUFFER>(load, multiply);
  }

  template <int N>
  static TW_DEVICE void accumulate(Accumulator<N> (&d)[STRIPS], const Slice (&a)[STRIPS],
                                   const Slice (&b)[N / SLICE_COLUMNS]) {
#pragma unroll
    for (int slice = 0; slice < N / SLICE_COLUMNS; ++slice) {
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        mma::accumulate<Element>(d[strip], slice, a[strip], b[slice]);
      }
    }
  }

  TW_DEVICE void load_query_slice(int depth) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      q[depth][strip].load(shared.q.slice_address(row_in_tile + strip * FRAGMENT_ROWS, depth, lane));
    }
  }

  template <bool BOUNDED>
  TW_DEVICE void load_keys(int block) {
    load_block<QK_DIM, BOUNDED>(shared.k, k, next_keys, block);
  }

  template <bool BOUNDED>
  TW_DEVICE void load_values(int block) {
    load_block<V_DIM, BOUNDED>(shared.v, v, next_values, block);
  }

  template <int DIM, bool BOUNDED>
  TW_DEVICE void load_block(RowTile<B_C, D_HEAD, SWIZZLED>& buffer, const StridedView& view, char*& next, int block) {
    const int present_rows = tile.keys - block * B_C;
    if constexpr (PAGE_SIZE == 0 && SPARSE) {
      const Position first = {tile.key_batch, tile.key_start + block * B_C, kv_head()};
      load_tile<DIM, BOUNDED>(buffer, buffer.own_start(view.at(first), view.row_bytes, threadIdx.x), view.row_bytes,
                              present_rows);
    } else if constexpr (PAGE_SIZE == 0) {
      load_tile<DIM, BOUNDED>(buffer, next, view.row_bytes, present_rows);
      next -= B_C * view.row_bytes;
    } else {
      const auto copy = [&](char* shared, const char*, int row, int column) {
        const u32 slot = tile.key_start + block * B_C + row;
        const bool is_key = !BOUNDED || row < present_rows;
        const int page = is_key ? page_of(problem, tile.sequence, slot) : -1;
        lacks_page |= is_key && u32(page) >= problem.pages;
        const char* global = view.at({page, int(slot % max(PAGE_SIZE, 1)), kv_head()}) + column * HALF_BYTES;
        copy_chunk<ASYNC_COPY>(shared, global, u32(page) < problem.pages && (DIM == D_HEAD || column < DIM));
      };
      buffer.template for_each_chunk<B_C, THREADS>(0, nullptr, 0, threadIdx.x, copy);
    }
  }

  // By way of shared memory, where a lane's scattered pairs become whole chunks.
  TW_DEVICE void store() {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      const Strip rows = {problem, tile, first_row(strip), lane};
      if constexpr (SPLIT) {
        rows.store_part(output[strip], softmax[strip]);
        continue;
      }
      rows.normalize(output[strip], softmax[strip]);
#pragma unroll
      for (int slice = 0; slice < DIM_SLICES; ++slice) {
        shared.q.write(output[strip].rounded<Element>(slice), row_in_tile + strip * FRAGMENT_ROWS, slice, lane);
      }
    }
    if constexpr (SPLIT) return;
    __syncwarp();
    const auto copy = [&](const char* staged, char* global, int row, int column) {
      if (first_row(0) + row < tile.queries && column < V_DIM) {
        *reinterpret_cast<Chunk*>(global) = *reinterpret_cast<const Chunk*>(staged);
      }
    };
    const StridedView& out = problem.out;
    char* const own_output = shared.q.own_start(out.at(tile.query(first_row(0))), out.row_bytes, lane);
    shared.q.for_each_chunk<WARP_ROWS, WARP_SIZE>(row_in_tile, own_output, out.row_bytes, lane, copy);
  }
};

extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    mma_attention(const __grid_constant__ StridedView q, const __grid_constant__ StridedView k,
                  const __grid_constant__ StridedView v, const __grid_constant__ Problem problem) {
  WorkTile tile;
  if (!Scheduler<B_R, B_C, B_R>{problem}.find(blockIdx.x, tile)) return;
  const int warp = uniform(threadIdx.x / WARP_SIZE);
  const int lane = threadIdx.x % WARP_SIZE;
  Warp{k, v, problem, shared_memory[0], tile, warp * WARP_ROWS, lane}.run(q);
}
