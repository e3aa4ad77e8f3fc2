// The one thread that picks the tiles and has TMA load their Q, K and V.
#pragma once
#include "device/scheduler.cuh"
#include "hopper/forward_layout.cuh"

namespace tw::attention {

struct Producer {
  const TiledView<wgmma::ROWS>& q;
  const TiledView<BOX_KEYS>& k;
  const TiledView<BOX_KEYS>& v;
  const Problem& problem;
  SharedMemory& shared;

  struct Block {
    Position first;  // with pages: its sequence, and its slot there
    int present;     // keys
    ListedBlock listed;
  };

  u32 tiles_loaded = 0;
  u32 blocks_loaded = 0;
  Block latest;

  TW_DEVICE void run() {
    const Scheduler<BLOCK_M, BLOCK_N, wgmma::ROWS> scheduler{problem};
    wait_for_previous_kernel();  // the consumers touch no memory before they hear from us
    for (u32 number = blockIdx.x; number < problem.tiles;) {
      WorkTile tile;
      if (!scheduler.find(number, tile)) {
        number = draw(number);
        continue;
      }
      // Last block first: those that a causal mask cuts then come before the long run that needs none.
      const int kv_head = u32(tile.head) / problem.group;
      const auto block_at = [&](int place) -> Block {
        const ListedBlock listed = BlockList<BLOCK_N>{tile.listed}[place];
        const int key = listed.number * BLOCK_N;
        return {{PAGE_SIZE ? tile.sequence : tile.key_batch, tile.key_start + key, kv_head}, tile.keys - key, listed};
      };
      open(tile, block_at(tile.end_block - 1));
#pragma unroll 1
      for (int place = tile.end_block - 2; place >= tile.first_block; --place) {
        load_keys(block_at(place));
      }
      number = draw(number);
    }
    if (blocks_loaded > 0) load_values();
    stop();
  }

  // The number of this block's next tile. Each tile is followed by one draw, and the last draw wraps the counter to 0.
  TW_DEVICE u32 draw(u32 previous) const {
    return gridDim.x + (problem.tickets ? atomicInc(problem.tickets, problem.tiles - 1) : previous);
  }

  // Q's buffer is busy until the running tile's last block, so K goes first and Q comes only as far as L2 till then.
  // Rows that end within a sector of 32 bytes take TMA so long that asking for them twice is a loss.
  TW_DEVICE void open(const WorkTile& tile, Block block) {
    shared.tiles[tiles_loaded % TILES_IN_FLIGHT] = tile;
#pragma unroll
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      const int row = tile.row + consumer * wgmma::ROWS;
      if (problem.v_dim % 16 == 0) q.prefetch_to_l2<QueryBuffer>(tile.query(row), tile.queries_from(row));
    }
    load_keys(block);
#pragma unroll
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      const int row = tile.row + consumer * wgmma::ROWS;
      Pipeline<1>& pipeline = shared.q_pipeline[consumer];
      pipeline.acquire(tiles_loaded);
      pipeline.full(0).arrive_expecting(sizeof(QueryBuffer));
      q.load(shared.q[consumer], 0, tile.query(row), tile.queries_from(row), pipeline.full(0));
    }
    ++tiles_loaded;
  }

  TW_DEVICE void stop() {
    shared.tiles[tiles_loaded % TILES_IN_FLIGHT].end_block = 0;
    for (Pipeline<1>& pipeline : shared.q_pipeline) {
      pipeline.acquire(tiles_loaded);
      pipeline.full(0).arrive();
    }
  }

  // V runs one block behind K, which is the order in which the consumers need them.
  TW_DEVICE void load_keys(Block block) {
    load(k, shared.k, shared.k_pipeline, blocks_loaded, block);
    if (blocks_loaded > 0) load_values();
    latest = block;
    ++blocks_loaded;
  }

  TW_DEVICE void load_values() { load(v, shared.v, shared.v_pipeline, blocks_loaded - 1, latest); }

  // Rows past the last key come as zeros: what lies there may be NaN, which a weight of 0 would not cancel.
  template <class Buffer>
  TW_DEVICE void load(const TiledView<BOX_KEYS>& view, Buffer* buffers, Pipeline<STAGES>& pipeline, u32 n,
                      Block block) {
    constexpr int BOXES = BLOCK_N / BOX_KEYS;
    int outer[BOXES];  // looked up before the wait, which hides the time that takes
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      outer[box] = PAGE_SIZE ? 0 : block.first.batch;
      if (PAGE_SIZE && box * BOX_KEYS < block.present) {
        outer[box] = page_of(problem, block.first.batch, block.first.row + box * BOX_KEYS);
      }
    }
    Buffer& buffer = buffers[pipeline.acquire(n)];
    if (SPARSE && &pipeline == &shared.k_pipeline) shared.blocks[pipeline.stage(n)] = block.listed;
    pipeline.full(n).arrive_expecting(sizeof(Buffer));
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      const u32 slot = block.first.row + box * BOX_KEYS;
      const Position at = {outer[box], int(PAGE_SIZE ? slot % max(PAGE_SIZE, 1) : slot), block.first.head};
      view.load(buffer, box * BOX_KEYS, at, block.present - box * BOX_KEYS, pipeline.full(n));
      if constexpr (PAGE_SIZE) report_if(u32(outer[box]) >= problem.pages, problem);
    }
  }
};

}  // namespace tw::attention
