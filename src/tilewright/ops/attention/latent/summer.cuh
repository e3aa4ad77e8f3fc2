// A warpgroup that sums half of the values' channels by the scorer's weights.
//
// There are no registers left for a producer, so the second of them refills each stage when both are done with it.
#pragma once
#include "device/results.cuh"
#include "latent/layout.cuh"

namespace tw::attention {

struct Summer {
  const Problem& problem;
  const TiledView<BOX_KEYS>& cache;
  SharedMemory& shared;
  const int index;  // among the summers
  const int warp;   // within the warpgroup
  const int lane;

  Accumulator<SUMMER_COLUMNS> output = {};

  TW_DEVICE void run() {
    const int blocks = uniform(shared.tile.end_block - shared.tile.first_block);
    const int blocks_to_load = index == SUMMERS - 1 ? blocks : 0;
    int pages[STAGES];
#pragma unroll
    for (int n = 0; n < STAGES; ++n) {
      pages[n] = n < blocks_to_load ? page(n) : 0;
    }
#pragma unroll
    for (int n = 0; n < STAGES; ++n) {
      if (n < blocks_to_load) load(n, pages[n]);
    }
#pragma unroll 1
    for (int n = 0; n < blocks; ++n) {
      const int next_page = n + STAGES < blocks_to_load ? page(n + STAGES) : 0;  // it arrives during the waits
      add(n);
      if (n + STAGES < blocks_to_load) load(n + STAGES, next_page);
    }
    if constexpr (SPLIT) {
      store_part();
    } else {
      rescale(blocks);
      store();
    }
  }

  TW_DEVICE int row(int r) const { return warp * FRAGMENT_ROWS + output.row(lane, r); }
  TW_DEVICE Rows rows() const { return {problem, shared.tile}; }

  // The first that this warp loads of the tile's n-th block.
  TW_DEVICE int key(int n) const { return (shared.tile.first_block + n) * BLOCK_N + warp * BOX_KEYS; }

  TW_DEVICE int page(int n) const {
    const WorkTile& tile = shared.tile;
    if constexpr (!PAGE_SIZE) return tile.key_batch;
    return key(n) < tile.keys ? page_of(problem, tile.sequence, tile.key_start + key(n)) : 0;
  }

  // Rows past the last key come as zeros: what lies there may be NaN, which a weight of 0 would not cancel.
  // Tiles that share a block read it at about the same time, so it need not crowd the rest out of L2.
  TW_DEVICE void load(int n, int page) {
    if (elect_one()) {
      const u32 slot = shared.tile.key_start + key(n);
      const Position at = {page, int(PAGE_SIZE ? slot % max(PAGE_SIZE, 1) : slot), 0};
      const int present = shared.tile.keys - key(n);
      LatentBuffer& buffer = shared.latent[shared.latents.acquire(n)];
      shared.latents.full(n).arrive_expecting(sizeof(buffer) / WARPGROUP_WARPS);
#pragma unroll
      for (int panel = 0; panel < buffer.PANELS; ++panel) {
        char* const box = buffer.panels[panel] + warp * BOX_KEYS * PANEL_ROW_BYTES;
        tma_load(box, cache.map, cache.origin(at, present, panel), shared.latents.full(n), CacheHint::EVICT_FIRST);
      }
      if constexpr (PAGE_SIZE) report_if(u32(page) >= problem.pages, problem);
    }
    __syncwarp();
  }

  // Most blocks leave the softmax's references where they were.
  TW_DEVICE void rescale(u32 n) {
    const u32 stage = shared.latents.stage(n);
    shared.weighted[stage].wait(shared.latents.parity(n));
    const float factors[ROWS_PER_LANE] = {shared.factors[stage][row(0)], shared.factors[stage][row(1)]};
    if (__any_sync(ALL_LANES, factors[0] != 1.f || factors[1] != 1.f)) output.scale_rows(factors);
  }

  TW_DEVICE void add(int n) {
    const LatentBuffer& latent = shared.latent[shared.latents.wait(n)];
    rescale(n);
    wgmma::mma(output, column_part<TAIL>(latent, V_DIM / TAIL), column_part<SUMMER_COLUMNS>(latent, index));
    wgmma::wait<0>(output);
    shared.latents.release(n);
  }

  TW_DEVICE void store() {
    WorkTile as_queries = {};
    as_queries.queries = rows().count();
    char* const first = problem.out.data + (rows().first() * V_DIM + index * SUMMER_COLUMNS) * HALF_BYTES;
    Strip{problem, as_queries, warp * FRAGMENT_ROWS, lane}.store(output, {first, 0, V_DIM * HALF_BYTES, 0},
                                                                 SUMMER_COLUMNS);
  }

  // For `merge_splits`.
  TW_DEVICE void store_part() {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      if (row(r) >= rows().count()) continue;
      const i64 part = (rows().first() + row(r)) * problem.splits + shared.tile.split;
      float* const own = problem.parts + part * V_DIM + index * SUMMER_COLUMNS + output.column(lane, 0);
#pragma unroll
      for (int i = 0; i < output.PER_ROW; i += 2) {
        *reinterpret_cast<float2*>(own + output.column(0, i)) = {output.at(r, i), output.at(r, i + 1)};
      }
    }
  }
};

}  // namespace tw::attention
