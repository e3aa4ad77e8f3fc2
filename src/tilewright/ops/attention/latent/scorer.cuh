// The warpgroup that turns each block of the latent into weights.
#pragma once
#include "device/mask.cuh"
#include "device/softmax.cuh"
#include "latent/layout.cuh"

namespace tw::attention {

struct Scorer {
  const Problem& problem;
  SharedMemory& shared;
  const int warp;  // within the warpgroup
  const int lane;

  Slice q[HELD_SLICES];
  Accumulator<BLOCK_N> scores;
  OnlineSoftmax softmax = OnlineSoftmax::empty();

  TW_DEVICE void run(const StridedView& queries) {
    load_queries(queries);
    const int first_block = uniform(shared.tile.first_block);
    const int blocks = uniform(shared.tile.end_block) - first_block;
    const Blocks unmasked = mask().whole(shared.tile.row, TILE_QUERIES);
    const Blocks whole = {uniform(unmasked.first) - first_block, uniform(unmasked.end) - first_block};
#pragma unroll 1
    for (int n = 0; n < blocks; ++n) {
      multiply(n);
      if (n >= whole.end || (WINDOWED && n < whole.first)) hide(first_block + n);
      weigh(shared.latents.stage(n));
    }
    hand_over(blocks - 1);
    let_next_kernel_start();
    finish(blocks);
  }

  TW_DEVICE int row(int r) const { return warp * FRAGMENT_ROWS + scores.row(lane, r); }
  TW_DEVICE Rows rows() const { return {problem, shared.tile}; }
  TW_DEVICE Mask<BLOCK_N> mask() const { return {problem, shared.tile}; }
  TW_DEVICE void hand_over(int n) { shared.weighted[shared.latents.stage(n)].arrive(n >= 0); }

  // A quad reads 64 bytes of a row at a time, which are its share of two slices.
  TW_DEVICE void load_queries(const StridedView& queries) {
    constexpr int READS = QK_DIM / (2 * SLICE_COLUMNS);
    Slice slices[2 * READS];
    uint4 chunks[ROWS_PER_LANE][READS];
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const uint4* const own = reinterpret_cast<const uint4*>(queries.at(rows().position(row(r)))) + lane % 4;
      const bool present = row(r) < rows().count();
      __builtin_assume(__isGlobal(own));
#pragma unroll
      for (int read = 0; read < READS; ++read) {
        chunks[r][read] = present ? own[4 * read] : uint4{};
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
#pragma unroll
      for (int read = 0; read < READS; ++read) {
        const uint4 chunk = chunks[r][read];
        u32 pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
        quad_transpose(pairs, lane);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          slices[2 * read + i / 2].pairs[i % 2 * ROWS_PER_LANE + r] = pairs[i];
        }
      }
    }
    slices[HELD_SLICES].store(shared.q_slice.slice_address(warp * FRAGMENT_ROWS, 0, lane));
#pragma unroll
    for (int slice = 0; slice < QK_DIM / SLICE_COLUMNS; ++slice) {
      if (slice < HELD_SLICES) q[slice] = slices[slice];
      if (slice < VALUE_SLICES) continue;
      slices[slice].store(shared.q_tail.slice_address(warp * FRAGMENT_ROWS, slice - VALUE_SLICES, lane));
    }
    store_fence();
    sync_named(SCORES_READ, WARPGROUP_SIZE);
  }

  // The weights of the block before go out only now, so that the summers' products fall under this block's softmax.
  TW_DEVICE void multiply(int n) {
    const LatentBuffer& latent = shared.latent[shared.latents.wait(n)];
    wgmma::mma(scores, q, transposed(TilePart<LatentBuffer, BLOCK_N, HELD_SLICES * SLICE_COLUMNS>{latent}), false);
    hand_over(n - 1);
    wgmma::mma(scores, shared.q_slice, transposed(column_part<SLICE_COLUMNS>(latent, HELD_SLICES)));
    wgmma::mma(scores, shared.q_tail, transposed(column_part<TAIL>(latent, V_DIM / TAIL)));
    wgmma::wait<0>(scores);
  }

  TW_DEVICE void hide(int block) {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      mask().apply_to_row(scores, r, rows().query(row(r)), block, lane);
    }
  }

  TW_DEVICE void weigh(u32 stage) {
    Accumulator<8> corrections = {1.f, 1.f, 1.f, 1.f};  // stands in for the sums, and so learns what they need
    softmax.settle<false>(scores, corrections, problem);
    softmax.absorb(scores, problem);
    sync_named(SCORES_READ, WARPGROUP_SIZE);  // each warp's product reads all of the tail
#pragma unroll
    for (int slice = 0; slice < scores.SLICES; ++slice) {
      const u32 address = shared.latent[stage].slice_address(warp * FRAGMENT_ROWS, VALUE_SLICES + slice, lane);
      scores.rounded<Element>(slice).store(address);
    }
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      if (lane % 4 == 0) shared.factors[stage][row(r)] = corrections.at(r, 0);
    }
    store_fence();
  }

  TW_DEVICE void finish(int blocks) {
    const u32 stage = shared.latents.acquire(blocks);
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const OnlineSoftmax::Row sums = softmax.finish(r, minus_infinity(), problem);
      if (lane % 4 > 0) continue;
      shared.factors[stage][row(r)] = sums.factor();
      if (row(r) >= rows().count()) continue;
      const Position at = rows().position(row(r));
      const i64 index = (i64(at.batch) * HEADS + at.head) * problem.queries + at.row;
      if constexpr (SPLIT) {
        const float2 statistics = {sums.total == 0.f ? minus_infinity() : sums.reference, sums.total};
        float2* const of_row = reinterpret_cast<float2*>(problem.statistics) + index * problem.splits;
        of_row[shared.tile.split] = statistics;
        // Between them, the splits mark those that their sequence does not have.
        for (int split = shared.tile.split + shared.splits; split < problem.splits; split += shared.splits) {
          of_row[split] = {minus_infinity(), 0.f};
        }
      } else if (problem.lse) {
        problem.lse[index] = sums.lse();
      }
    }
    hand_over(blocks);
  }
};

}  // namespace tw::attention
