// The one thread that picks the tiles and has TMA load their Q, K and V.
#pragma once
#include "hopper/layout.cuh"
#include "scheduler.cuh"

namespace tw::attention {

struct Producer {
  const QueryView& q;
  const KeyView& k;
  const KeyView& v;
  const Problem& problem;
  SharedMemory& shared;

  u32 tiles_loaded = 0;
  u32 keys_loaded = 0;  // blocks
  Position latest_keys;

  TW_DEVICE void run() {
    const Mask<CAUSAL, BLOCK_N> mask{problem};
    Scheduler<CAUSAL, BLOCK_M, wgmma::ROWS, DIM> scheduler(problem);
    Position tile;
    wait_for_previous_kernel();  // the consumers touch no memory before they hear from us
    while (scheduler.next(tile)) {
      load_tile(tile, mask.blocks(tile.row + BLOCK_M - 1));
    }
    if (keys_loaded > 0) load_values();
    load_queries(tile, 0);
  }

  // Last block first: those that need masking then come before the long run that needs none.
  TW_DEVICE void load_tile(Position tile, int blocks) {
    const int kv_head = tile.head / problem.group;
    if constexpr (Q_IN_REGISTERS) {
      load_queries(tile, blocks);
      load_keys({tile.batch, (blocks - 1) * BLOCK_N, kv_head});
    } else {
      // Q's buffer is busy until the running tile's last block, so K goes first and Q comes as far as L2.
      prefetch_queries(tile);
      load_keys({tile.batch, (blocks - 1) * BLOCK_N, kv_head});
      load_queries(tile, blocks);
    }
#pragma unroll 1
    for (int block = blocks - 2; block >= 0; --block) {
      load_keys({tile.batch, block * BLOCK_N, kv_head});
    }
  }

  // V runs one block behind K, which is the order in which the consumers need them.
  TW_DEVICE void load_keys(Position at) {
    k.load(shared.k.acquire(keys_loaded), at, shared.k.full(keys_loaded));
    if (keys_loaded > 0) load_values();
    latest_keys = at;
    ++keys_loaded;
  }

  TW_DEVICE void load_values() {
    const u32 n = keys_loaded - 1;
    v.load(shared.v.acquire(n), latest_keys, shared.v.full(n));
  }

  TW_DEVICE void load_queries(Position at, int blocks) {
#pragma unroll
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      QueryView::Tile& buffer = shared.q[consumer].acquire(tiles_loaded);
      Barrier& full = shared.q[consumer].full(tiles_loaded);
      shared.work[consumer] = {at, blocks};
      if (blocks > 0) {
        q.load(buffer, at, full);
      } else {
        full.arrive();
      }
      at.row += wgmma::ROWS;
    }
    ++tiles_loaded;
  }

  TW_DEVICE void prefetch_queries(Position at) const {
#pragma unroll
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      q.prefetch_to_l2({at.batch, at.row + consumer * wgmma::ROWS, at.head});
    }
  }
};

}  // namespace tw::attention
