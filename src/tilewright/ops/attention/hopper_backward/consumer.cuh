// A warpgroup that owns 64 of the block's keys, and keeps their dK and dV in its registers.
//
// A step recomputes the weights P of some queries, then dS = P (dP - delta), and adds P dO to dV and dS Q to dK.
// dQ = dS K needs both consumers' keys, so dS also goes to shared memory. It is multiplied a step later, when the other
// half has long arrived; so neither consumer waits for the other, and one has the tensor cores while the other
// computes.
#pragma once
#include <tilewright/bulk_copy.cuh>

#include "hopper_backward/layout.cuh"
#include "mask.cuh"
#include "results.cuh"

namespace tw::attention {

struct Consumer {
  const Problem& problem;
  const Gradients& gradients;
  SharedMemory& shared;
  const Tile& tile;
  const int index;  // among the consumers
  const int warp;   // within the warpgroup
  const int lane;

  Steps steps;
  u32 taken = 0;
  Blocks whole;          // of queries, which need no mask
  PartialSums* dq_sums;  // where this warp's share of the step before goes
  Accumulator<DIM> dk = {};
  Accumulator<DIM> dv = {};
  Accumulator<PANEL_COLUMNS> dq;
  Slice weights[QUERIES / SLICE_COLUMNS];
  Slice d_scores[QUERIES / SLICE_COLUMNS];

  TW_DEVICE void run() {
    steps = Steps::of(tile, problem, gradients);
    whole = Mask<QUERIES>{problem, tile}.whole(tile.row + index * wgmma::ROWS, wgmma::ROWS);
    if (tile.row + (index + 1) * wgmma::ROWS > tile.queries) whole.end = 0;  // some of the keys do not exist
    const u32 count = steps.blocks * gradients.group;
    if (count > 0) {
      shared.keys_loaded.wait(0);
      step<true>();
#pragma unroll 1
      while (taken < count)
        step<false>();
      start_dq();
      add_dq<0>();
    }
    const Strip strip = {problem, tile, first_key(), lane};
    dk.scale_rows({gradients.scale, gradients.scale});
    strip.store(dk, gradients.dk, gradients.dim);
    strip.store(dv, gradients.dv, gradients.v_dim);
    store_wait<0>();
  }

  TW_DEVICE int row_in_block() const { return index * wgmma::ROWS + warp * FRAGMENT_ROWS; }
  TW_DEVICE int first_key() const { return tile.row + row_in_block(); }

  template <bool FIRST>
  TW_DEVICE void step() {
    const u32 stage = shared.query_pipeline.wait(taken);
    find_weights_and_d_scores(stage);
    share_d_scores();

    if constexpr (!FIRST) start_dq();
    wgmma::start_times<Element>(dv, weights, shared.d_out[stage], true);
    wgmma::start_times<Element>(dk, d_scores, shared.q[stage], true);
    if constexpr (!FIRST) add_dq<2>();
    wgmma::wait<0>(dv);
    wgmma::wait<0>(dk);
    shared.query_pipeline.release(taken);

    dq_sums = &gradients.dq[steps.entry()][index * WARPGROUP_WARPS + warp];
    steps.advance(tile);
    ++taken;
  }

  TW_DEVICE void find_weights_and_d_scores(u32 stage) {
    Accumulator<QUERIES> scores, d_weights;
    wgmma::start_times_transposed<Element>(scores, shared.k, shared.q[stage], index * wgmma::ROWS);
    wgmma::start_times_transposed<Element>(d_weights, shared.v, shared.d_out[stage], index * wgmma::ROWS);

    wgmma::wait<1>(scores);
    if (steps.block < whole.first || steps.block >= whole.end) mask(scores);
    const RowTerms& terms = shared.row_terms[stage];
    with_each_term(terms.lse, [&](int r, int i, float lse) {
      scores.at(r, i) = fast_exp2(fmaf(scores.at(r, i), problem.scale, -lse));
    });
    wgmma::wait<0>(d_weights);
    with_each_term(terms.delta, [&](int r, int i, float delta) {
      d_weights.at(r, i) = scores.at(r, i) * (d_weights.at(r, i) - delta);
    });
#pragma unroll
    for (int slice = 0; slice < scores.SLICES; ++slice) {
      weights[slice] = scores.rounded<Element>(slice);
      d_scores[slice] = d_weights.rounded<Element>(slice);
    }
  }

  // Calls `visit(r, i, term)` for each of this lane's values, with the term of its query.
  template <class Visit>
  TW_DEVICE void with_each_term(const float (&terms)[QUERIES], Visit visit) const {
#pragma unroll
    for (int i = 0; i < Accumulator<QUERIES>::PER_ROW; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(terms + Accumulator<QUERIES>::column(lane, i));
#pragma unroll
      for (int r = 0; r < ROWS_PER_LANE; ++r) {
        visit(r, i, pair.x);
        visit(r, i + 1, pair.y);
      }
    }
  }

  // A key past the last is zeros, but its weight could overflow, and 0 times infinity would reach dQ.
  TW_DEVICE void mask(Accumulator<QUERIES>& scores) const {
    Mask<QUERIES>{problem, tile}.apply(scores, first_key(), steps.block, lane);
    if (first_key() + FRAGMENT_ROWS <= tile.queries) return;
#pragma unroll
    for (int i = 0; i < scores.SIZE; ++i) {
      if (first_key() + scores.row(lane, i / 2 % ROWS_PER_LANE) >= tile.queries) scores.values[i] = minus_infinity();
    }
  }

  TW_DEVICE void share_d_scores() {
    auto& buffer = shared.d_scores[shared.d_score_pipeline.acquire(taken)];
#pragma unroll
    for (int slice = 0; slice < QUERIES / SLICE_COLUMNS; ++slice) {
      d_scores[slice].store(buffer.slice_address(row_in_block(), slice, lane));
    }
    store_fence();
    __syncwarp();
    shared.d_score_pipeline.full(taken).arrive(lane == 0);
  }

  // Of the step before. The consumers share out its queries or its channels, whichever there are two panels of.
  TW_DEVICE void start_dq() {
    const auto& buffer = shared.d_scores[shared.d_score_pipeline.wait(taken - 1)];
    wgmma::start_transposed_times<Element>(dq, buffer, DIM == 64 ? index : 0, shared.k, DIM == 64 ? 0 : index);
  }

  template <int PENDING>
  TW_DEVICE void add_dq() {
    PartialSums& staging = shared.dq[index * WARPGROUP_WARPS + warp];
    store_wait<0>();
    __syncwarp();
    wgmma::wait<PENDING>(dq);
    shared.d_score_pipeline.release(taken - 1, lane == 0);
#pragma unroll
    for (int i = 0; i < dq.SIZE; i += 4) {
      staging.values[i / 4][lane] = {dq.values[i], dq.values[i + 1], dq.values[i + 2], dq.values[i + 3]};
    }
    store_fence();
    __syncwarp();
    if (elect_one()) {
      bulk_add(dq_sums, staging);
      store_commit();
    }
    __syncwarp();
  }
};

}  // namespace tw::attention
