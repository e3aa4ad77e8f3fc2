// The softmax of a warp's 16 rows, taken one block of keys at a time, in base 2.
#pragma once
#include "problem.cuh"

namespace tw::attention {

struct OnlineSoftmax {
  // A row keeps its reference until a score passes it by this much. Weights then reach 2^8, which float16 still
  // holds, and most blocks need no rescaling of the output.
  static constexpr float SLACK = 8.f;
  // Finite, so that a row with every key masked so far gets weights of 0, not NaN.
  static constexpr float NO_REFERENCE = -1e30f;

  float reference[ROWS_PER_LANE];   // a scaled score near the row's largest
  float sum[ROWS_PER_LANE];         // this lane's share of the row's weights
  float correction[ROWS_PER_LANE];  // what the latest block made of the earlier weights

  static TW_DEVICE OnlineSoftmax empty() { return {{NO_REFERENCE, NO_REFERENCE}}; }

  // Turns scores into weights, in place. FIRST starts new rows. FUSED scales and shifts a score in one instruction.
  template <bool FIRST, bool FUSED = true, int N>
  TW_DEVICE void absorb(Accumulator<N>& scores, float scale_log2) {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const float largest = row_max(scores, r) * scale_log2;
      if constexpr (FIRST) {
        reference[r] = fmaxf(largest, NO_REFERENCE);
        sum[r] = 0.f;
      } else {
        const float previous = reference[r];
        reference[r] = largest - previous > SLACK ? largest : previous;
        correction[r] = fast_exp2(previous - reference[r]);
        sum[r] *= correction[r];
      }
#pragma unroll
      for (int i = 0; i < scores.PER_ROW; ++i) {
        float& score = scores.at(r, i);
        score = fast_exp2(FUSED ? fmaf(score, scale_log2, -reference[r]) : __fmul_rn(score, scale_log2) - reference[r]);
        sum[r] += score;
      }
    }
  }

  // Brings the output of the earlier blocks to the latest block's reference.
  template <int DIM>
  TW_DEVICE void rescale(Accumulator<DIM>& output) const {
    if (__any_sync(ALL_LANES, correction[0] != 1.f || correction[1] != 1.f)) output.scale_rows(correction);
  }

  // Normalizes the output and writes the log-sum-exp. A row that saw no key gives zeros and minus infinity.
  template <int DIM>
  TW_DEVICE void finish(Accumulator<DIM>& output, const Problem& problem, Position first, int lane) const {
    float inverse[ROWS_PER_LANE];
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const float total = quad_sum(sum[r]);
      inverse[r] = total == 0.f ? 0.f : fast_reciprocal(total);
      const Position row = {first.batch, first.row + output.row(lane, r), first.head};
      if (lane % 4 == 0) problem.store_lse(row, (reference[r] + __log2f(total)) * LN_2);
    }
    output.scale_rows(inverse);
  }

  template <int N>
  static TW_DEVICE float row_max(Accumulator<N>& scores, int r) {
    float even = scores.at(r, 0);  // two chains, so that each hides the other's latency
    float odd = scores.at(r, 1);
#pragma unroll
    for (int i = 2; i < scores.PER_ROW; i += 2) {
      even = fmaxf(even, scores.at(r, i));
      odd = fmaxf(odd, scores.at(r, i + 1));
    }
    return quad_max(fmaxf(even, odd));
  }
};

}  // namespace tw::attention
