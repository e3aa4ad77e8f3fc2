// A warpgroup that computes 64 rows of each tile.
//
// A step starts S = Q K^T for one block of keys together with O += P V for the block before, and takes the softmax of
// S while the tensor cores finish that and serve the other warpgroups. Nothing drains between tiles: the first
// product of a tile goes out with the last one of the tile before.
#pragma once
#include "hopper/layout.cuh"
#include "softmax.cuh"

namespace tw::attention {

struct Consumer {
  const OutputView& out;
  const Problem& problem;
  SharedMemory& shared;
  const int index;  // among the consumers
  const int warp;   // within the warpgroup
  const int lane;

  Work work;
  u32 tiles_taken = 0;
  u32 keys_taken = 0;  // blocks
  bool output_started = false;
  OnlineSoftmax softmax;
  Slice q[DIM / SLICE_COLUMNS];
  Accumulator<BLOCK_N> scores;
  Slice weights[BLOCK_N / SLICE_COLUMNS];  // of the block before
  Accumulator<DIM> output;

  TW_DEVICE void run() {
    if (!take_tile()) return;
    if (index == CONSUMERS - 1) pass_turn();
    step<Step::FIRST_OF_ALL>(work.blocks - 1);
    while (true) {
      finish_blocks();
      const Position finished = work.first;
      const OnlineSoftmax finished_softmax = softmax;
      if (!take_tile()) {
        drain();
        store(finished, finished_softmax);
        store_wait<0>();
        return;
      }
      step<Step::FIRST_OF_TILE>(work.blocks - 1);
      store(finished, finished_softmax);
    }
  }

  enum class Step { FIRST_OF_ALL, FIRST_OF_TILE, MASKED, UNMASKED };

  TW_DEVICE Mask<CAUSAL, BLOCK_N> mask() const { return {problem}; }

  TW_DEVICE bool take_tile() {
    const QueryView::Tile& tile = shared.q[index].wait(tiles_taken++);
    work = shared.work[index];
    work.blocks = uniform(work.blocks);
    work.first.row = uniform(work.first.row);
    if constexpr (Q_IN_REGISTERS) {
#pragma unroll
      for (int slice = 0; slice < DIM / SLICE_COLUMNS; ++slice) {
        q[slice].load(tile.slice_address(warp * FRAGMENT_ROWS, slice, lane));
      }
    }
    return work.blocks > 0;
  }

  // All of the tile's blocks but the one that opened it.
  TW_DEVICE void finish_blocks() {
    int block = work.blocks - 2;
    if constexpr (CAUSAL) {
#pragma unroll 1
      for (; block >= 0 && mask().cuts(work.first.row, block); --block) {
        step<Step::MASKED>(block);
      }
    }
#pragma unroll 1
    for (; block >= 0; --block) {
      step<Step::UNMASKED>(block);
    }
  }

  template <Step KIND>
  TW_DEVICE void step(int block) {
    constexpr bool OPENS_TILE = KIND == Step::FIRST_OF_ALL || KIND == Step::FIRST_OF_TILE;
    constexpr bool HAS_WEIGHTS = KIND != Step::FIRST_OF_ALL;

    const KeyView::Tile& keys = shared.k.wait(keys_taken);
    wait_turn();
    start_scores(keys);
    if constexpr (HAS_WEIGHTS) start_output();
    pass_turn();

    wgmma::wait<HAS_WEIGHTS ? 1 : 0>(scores);
    shared.k.release(keys_taken, lane == 0);
    const bool done_with_q = Q_IN_REGISTERS ? OPENS_TILE : block == 0;
    if constexpr (OPENS_TILE || !Q_IN_REGISTERS) shared.q[index].release(0, lane == 0 && done_with_q);
    if (KIND == Step::MASKED || (OPENS_TILE && mask().cuts(work.first.row, block))) {
      mask().apply(scores, work.first.row + warp * FRAGMENT_ROWS, block, lane);
    }
    softmax.absorb<OPENS_TILE>(scores, problem.scale_log2);

    if constexpr (HAS_WEIGHTS) {
      keep_softmax_above();
      wgmma::wait<0>(output);
      shared.v.release(keys_taken - 1, lane == 0);
    }
#pragma unroll
    for (int slice = 0; slice < scores.SLICES; ++slice) {
      weights[slice] = scores.rounded<Element>(slice);
    }
    if constexpr (!OPENS_TILE) softmax.rescale(output);
    output_started = !OPENS_TILE;
    ++keys_taken;
  }

  // The last product of all has no scores to go out with.
  TW_DEVICE void drain() {
    wait_turn();
    start_output();
    if (index != CONSUMERS - 1) pass_turn();
    wgmma::wait<0>(output);
  }

  TW_DEVICE void start_scores(const KeyView::Tile& keys) {
    if constexpr (Q_IN_REGISTERS) {
      wgmma::start_times_transposed<Element>(scores, q, keys);
    } else {
      wgmma::start_times_transposed<Element>(scores, shared.q[index].items[0], keys);
    }
  }

  TW_DEVICE void start_output() {
    wgmma::start_times<Element>(output, weights, shared.v.wait(keys_taken - 1), output_started);
  }

  TW_DEVICE void wait_turn() const {
    if (TAKE_TURNS) sync_named(1 + index, 2 * WARPGROUP_SIZE);
  }
  TW_DEVICE void pass_turn() const {
    if (TAKE_TURNS) arrive_named(1 + (index + 1) % CONSUMERS, 2 * WARPGROUP_SIZE);
  }

  // ptxas would hoist the wait for P V above the exponentials, and the two would no longer overlap. A wait for a
  // barrier that has already passed ends the basic block; its parity depends on the sums, which are never negative.
  TW_DEVICE void keep_softmax_above() {
    const bool never = softmax.sum[0] + softmax.sum[1] < 0.f;
    shared.v.full(keys_taken - 1).wait(KeyPipeline::parity(keys_taken - 1) ^ never);
  }

  // Each warp sends off its own 16 rows, so none waits for another.
  TW_DEVICE void store(Position first, const OnlineSoftmax& of_tile) {
    if (first.row < 0) return;  // spare rows
    first.row += warp * FRAGMENT_ROWS;
    of_tile.finish(output, problem, first, lane);
    OutputView::Tile& staging = shared.out[index * WARPGROUP_WARPS + warp];
    store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int slice = 0; slice < output.SLICES; ++slice) {
      output.rounded<Element>(slice).store(staging.slice_address(0, slice, lane));
    }
    store_fence();
    __syncwarp();
    if (elect_one()) out.store(staging, first);
    __syncwarp();
  }
};

}  // namespace tw::attention
