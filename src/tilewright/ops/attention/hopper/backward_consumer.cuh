// A warpgroup that keeps the dK and dV of 64 keys in its registers.
//
// A step recomputes the weights P of some queries, then dS = P (dP - delta), and adds P dO to dV and dS Q to dK.
// dQ = dS K needs all the tile's keys, so dS also goes to shared memory. It is multiplied a step later, when the other
// consumer's has long arrived; so neither waits for the other, and one has the tensor cores while the other computes.
//
// At large dims the two gradients do not fit one warpgroup. Both consumers then have the same keys and one gradient
// each, which costs a sixth product, since each needs P.
#pragma once
#include <tilewright/detail/bulk_copy.cuh>

#include "device/dropout.cuh"
#include "device/mask.cuh"
#include "device/results.cuh"
#include "device/scores.cuh"
#include "hopper/backward_layout.cuh"

namespace tw::attention {

enum class Finds { BOTH, DK, DV };

template <Finds FINDS>
struct Consumer {
  static constexpr bool HAS_DK = FINDS != Finds::DV;
  static constexpr bool HAS_DV = FINDS != Finds::DK;
  static_assert(!(TIGHT && DROPOUT), "dropout needs P both before and after it");
  using Scores = Accumulator<QUERIES>;

  const Problem& problem;
  const Gradients& gradients;
  SharedMemory& shared;
  const int index;  // among the consumers
  const int warp;   // within the warpgroup
  const int lane;

  u32 tiles_taken = 0;
  u32 taken = 0;  // steps
  Blocks whole;   // of queries, which need no mask
  Step previous;
  u32 key_words[ROWS_PER_LANE];
  Accumulator<QK_DIM> dk;
  Accumulator<V_DIM> dv;
  Slice weights[Scores::SLICES];
  Slice d_scores[Scores::SLICES];

  TW_DEVICE void run() {
    for (;; ++tiles_taken) {
      shared.key_pipeline.wait(tiles_taken);
      const int steps = uniform(work().steps);
      if (steps < 0) break;
      open_tile();
      if (steps > 0) {
        const u32 end = taken + steps;
        step<true>();
#pragma unroll 1
        while (taken < end)
          step<false>();
        find_dq<false>(0);
      } else {
        shared.key_pipeline.release(tiles_taken);
      }
      store_tile();
    }
    for (int sender = 0; IN_TURN && sender < SENDERS; ++sender) {
      announce(taken + sender, {});
    }
    store_wait<0>();
  }

  TW_DEVICE const Work& work() const { return shared.work[tiles_taken % WORK_IN_FLIGHT]; }
  TW_DEVICE const WorkTile& tile() const { return work().tile; }
  TW_DEVICE u32 key_stage() const { return shared.key_pipeline.stage(tiles_taken); }
  TW_DEVICE int group_row() const { return FINDS == Finds::BOTH ? index * wgmma::ROWS : 0; }
  template <class Buffer>
  TW_DEVICE auto own_rows(const Buffer& buffer) const {
    return row_part<wgmma::ROWS>(buffer, group_row() / wgmma::ROWS);
  }
  TW_DEVICE int row_in_tile() const { return group_row() + warp * FRAGMENT_ROWS; }
  TW_DEVICE int first_key() const { return tile().row + row_in_tile(); }

  TW_DEVICE void open_tile() {
    const int row = tile().row + group_row();
    const Blocks unmasked = Mask<QUERIES>{problem, tile()}.whole(row, wgmma::ROWS);
    const bool has_all_keys = row + wgmma::ROWS <= tile().queries;
    whole = {uniform(unmasked.first), uniform(has_all_keys ? unmasked.end : 0)};
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      key_words[r] = dropout::key_word(first_key() + Scores::row(lane, r));
    }
    dk = {};
    dv = {};
  }

  TW_DEVICE void store_tile() {
    const Strip strip = {problem, tile(), first_key(), lane};
    if constexpr (HAS_DK) {
      dk.scale_rows({gradients.scale, gradients.scale});
      strip.store(dk, gradients.dk, gradients.dim);
    }
    if constexpr (HAS_DV) {
      if constexpr (DROPOUT) dv.scale_rows({problem.dropout_gain, problem.dropout_gain});
      strip.store(dv, gradients.dv, gradients.v_dim);
    }
  }

  template <bool FIRST>
  TW_DEVICE void step() {
    const u32 stage = shared.query_pipeline.wait(taken);
    find_weights_and_d_scores(stage);
    if constexpr (HAS_DK) share_d_scores();
    const Step current = shared.steps[stage];
    if constexpr (FIRST) {
      start_key_gradients(stage);
      finish_key_gradients();
    } else {
      find_dq<true>(stage);
    }
    previous = current;
    ++taken;
  }

  TW_DEVICE void find_weights_and_d_scores(u32 stage) {
    constexpr bool TOGETHER = HAS_DK && !TIGHT;
    const RowTerms& terms = shared.row_terms[stage];
    Scores scores, d_weights;
    const auto start_d_weights = [&] {
      wgmma::mma(d_weights, own_rows(shared.v[key_stage()]), transposed(shared.d_out[stage]), false);
    };
    wgmma::mma(scores, own_rows(shared.k[key_stage()]), transposed(shared.q[stage]), false);
    if constexpr (TOGETHER) start_d_weights();
    const int block = shared.steps[stage].block;
    const bool is_partial = HIDES_SCORES && shared.steps[stage].is_partial;
    const bool has_shifts = terms.has_shifts;
    const auto functions =
        ScoreFunctions<true>::of(problem, tile(), shared.steps[stage].head, first_key(), block * QUERIES, lane);

    wgmma::wait<TOGETHER ? 1 : 0>(scores);
    Scores products = scores;
    functions.change(scores);
    if (is_partial) functions.hide(scores);
    if (block < whole.first || block >= whole.end) mask(scores, block);
    if (__builtin_expect(has_shifts, false)) {
      const float (&shifts)[QUERIES] = gradients.entries[shared.steps[stage].entry].shifts;
      each_score<QUERIES>([&](int r, int i) { scores.at(r, i) = __fsub_rn(scores.at(r, i), term(shifts, i)); });
    }
    each_score<QUERIES>([&](int r, int i) {
      scores.at(r, i) = fast_exp2(fmaf(scores.at(r, i), OnlineSoftmax::scale(problem), -term(terms.lse, i)));
    });

    if constexpr (TIGHT) {
      round(scores, weights);
      wgmma::mma(dv, weights, shared.d_out[stage], true);
      start_d_weights();
      wgmma::wait<0>(dv);
    }
    if constexpr (HAS_DK) {
      shared.d_score_pipeline.acquire(taken);  // here, its loop keeps the assembler from waiting for dP before P
      wgmma::wait<0>(d_weights);
    }
    each_score<QUERIES>([&](int r, int i) {
      const float weight = TIGHT ? widened<Element>(weights[i / 4].pairs[i / 2 % 2 * 2 + r], i % 2) : scores.at(r, i);
      if constexpr (DROPOUT) {
        scores.at(r, i) = dropout::left_of(weight, term(terms.dropout_words, i) * key_words[r], problem);
        d_weights.at(r, i) = fmaf(scores.at(r, i), d_weights.at(r, i), -weight * term(terms.delta, i));
      } else {
        d_weights.at(r, i) = weight * (d_weights.at(r, i) - term(terms.delta, i));
      }
    });
    if constexpr (HAS_DV && !TIGHT) round(scores, weights);
    if constexpr (HAS_DK) functions.differentiate(products, d_weights);
    if constexpr (HAS_DK) round(d_weights, d_scores);
  }

  // Of the query of this lane's i-th column. Neighbours share a load.
  template <class T, int N>
  TW_DEVICE T term(const T (&terms)[N], int i) const {
    struct alignas(2 * sizeof(T)) Pair {
      T first, second;
    };
    const Pair pair = *reinterpret_cast<const Pair*>(terms + Scores::column(lane, i / 2 * 2));
    return i % 2 ? pair.second : pair.first;
  }

  static TW_DEVICE void round(const Scores& values, Slice (&slices)[Scores::SLICES]) {
#pragma unroll
    for (int slice = 0; slice < Scores::SLICES; ++slice) {
      slices[slice] = values.template rounded<Element>(slice);
    }
  }

  // A key past the last is zeros, but its weight could overflow, and 0 times infinity would reach dQ.
  TW_DEVICE void mask(Scores& scores, int block) const {
    Mask<QUERIES>{problem, tile()}.apply(scores, first_key(), block, lane);
    const int present = tile().queries - first_key();
    if (present >= FRAGMENT_ROWS) return;
    each_score<QUERIES>([&](int r, int i) {
      if (Scores::row(lane, r) >= present) scores.at(r, i) = minus_infinity();
    });
  }

  TW_DEVICE void share_d_scores() {
    auto& buffer = shared.d_scores[shared.d_score_pipeline.stage(taken)];
#pragma unroll
    for (int slice = 0; slice < Scores::SLICES; ++slice) {
      d_scores[slice].store(buffer.slice_address(row_in_tile(), slice, lane));
    }
    store_fence();
    __syncwarp();
    shared.d_score_pipeline.full(taken).arrive(lane == 0);
  }

  static constexpr int KEY_PRODUCTS = FINDS == Finds::BOTH && !TIGHT ? 2 : 1;

  TW_DEVICE void start_key_gradients(u32 stage) {
    if constexpr (HAS_DV && !TIGHT) wgmma::mma(dv, weights, shared.d_out[stage], true);
    if constexpr (HAS_DK) wgmma::mma(dk, d_scores, shared.q[stage], true);
  }

  TW_DEVICE void finish_key_gradients() {
    if constexpr (HAS_DV && !TIGHT) wgmma::wait<0>(dv);
    if constexpr (HAS_DK) wgmma::wait<0>(dk);
    shared.query_pipeline.release(taken);
  }

  // Of the step before. WITHIN_STEP, the first piece is sent off under this step's dK and dV; else the tile is ending.
  template <bool WITHIN_STEP>
  TW_DEVICE void find_dq(u32 stage) {
    shared.d_score_pipeline.wait(taken - 1);
    const int first = PIECES % CONSUMERS ? (index + taken) % CONSUMERS : index;
    Piece dq;
    if (PIECES >= CONSUMERS || first < PIECES) {
      start_piece(dq, first);
      if constexpr (WITHIN_STEP) start_key_gradients(stage);
      if (IN_TURN && !CONFIG_STAGED && previous.turn) {
        wait_for_flag(&gradients.entries[previous.entry].turn, previous.turn);
      }
      wgmma::wait<WITHIN_STEP ? KEY_PRODUCTS : 0>(dq);
      if (first + CONSUMERS >= PIECES) release_operands<WITHIN_STEP>();
      add_piece(dq, first);
      if constexpr (WITHIN_STEP) finish_key_gradients();
    } else {
      release_operands<WITHIN_STEP>();
      if constexpr (WITHIN_STEP) start_key_gradients(stage);
      if constexpr (WITHIN_STEP) finish_key_gradients();
    }
    static_assert(PIECES <= 2 * CONSUMERS);
    if (PIECES > CONSUMERS && first + CONSUMERS < PIECES) {
      start_piece(dq, first + CONSUMERS);
      wgmma::wait<0>(dq);
      release_operands<WITHIN_STEP>();
      add_piece(dq, first + CONSUMERS);
    }
    if constexpr (IN_TURN) announce(taken - 1, {previous.entry, previous.turn, u32(tile().row) / KEYS + 1});
  }

  TW_DEVICE void start_piece(Piece& dq, int piece) {
    const auto& buffer = shared.d_scores[shared.d_score_pipeline.stage(taken - 1)];
    wgmma::mma(dq, transposed(column_part<wgmma::ROWS>(buffer, piece / PIECES_ACROSS)),
               column_part<PIECE_COLUMNS>(shared.k[key_stage()], piece % PIECES_ACROSS), false);
  }

  template <bool WITHIN_STEP>
  TW_DEVICE void release_operands() {
    shared.d_score_pipeline.release(taken - 1, lane == 0);
    if constexpr (!WITHIN_STEP) shared.key_pipeline.release(tiles_taken);
  }

  TW_DEVICE void add_piece(const Piece& dq, int piece) {
    PartialSums& sums = gradients.entries[previous.entry].dq[piece][warp];
#if CONFIG_STAGED
    PartialSums& staging = shared.dq[piece][warp];
    if constexpr (IN_TURN) {
      shared.sent_pipeline.acquire(taken - 2 + SENDERS);  // the dQ before this one has been read
    } else {
      store_wait<0>();
    }
    __syncwarp();
    each_four(dq, [&](int i, float4 four) { staging.values[i][lane] = four; });
    store_fence();
    __syncwarp();
    if (!IN_TURN && elect_one()) {
      bulk_add(&sums, staging);
      store_commit();
    }
    __syncwarp();
#else
    if (IN_TURN && previous.turn == 0) {
      each_four(dq, [&](int i, float4 four) { sums.values[i][lane] = four; });
    } else {
      each_four(dq, [&](int i, float4 four) { add_to(&sums.values[i][lane], four); });
    }
#endif
  }

  template <class Send>
  static TW_DEVICE void each_four(const Piece& dq, Send send) {
#pragma unroll
    for (int i = 0; i < Piece::SIZE / 4; ++i) {
      send(i, dq.four(i));
    }
  }

  TW_DEVICE void announce(u32 n, Sent sent) {
    const u32 stage = shared.sent_pipeline.acquire(n);
    if (index == 0 && warp == 0 && lane == 0) shared.sent[stage] = sent;
    shared.sent_pipeline.full(n).arrive();
  }
};

}  // namespace tw::attention
