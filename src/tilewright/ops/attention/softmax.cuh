// The softmax of a warp's 16 rows, taken one block of keys at a time.
#pragma once
#include "problem.cuh"

namespace tw::attention {

struct OnlineSoftmax {
  // Plain scores are scaled here, straight to base 2. Changed ones come scaled and stay in base e until their row's
  // reference has been subtracted, since a mask may have put them at the very end of float32's range.
  static constexpr float TO_BASE_2 = CHANGES_SCORES ? LOG2_E : 1.f;
  static constexpr float TO_BASE_E = CHANGES_SCORES ? 1.f : LN_2;
  // A row keeps its reference until a score passes it by this much. Weights then reach 2^8, which float16 still
  // holds, and most blocks need no rescaling of the output.
  static constexpr float SLACK = 8.f / TO_BASE_2;
  // For `try_absorb`. bfloat16 has float32's range, of which the sums of weights times values need the rest.
  static constexpr float LARGEST_WEIGHT = Element::EXPONENT_BITS == 8 ? 0x1p32f : 0x1p15f;
  // Finite, so that a row with every key masked so far gets weights of 0, not NaN.
  static constexpr float NO_REFERENCE = LOWEST_FLOAT;

  float reference[ROWS_PER_LANE];   // a scaled score near the row's largest
  float sum[ROWS_PER_LANE];         // this lane's share of the row's weights
  float correction[ROWS_PER_LANE];  // what the latest block made of the earlier weights

  static TW_DEVICE OnlineSoftmax empty() { return {{NO_REFERENCE, NO_REFERENCE}}; }
  static TW_DEVICE float scale(const Problem& problem) { return CHANGES_SCORES ? 1.f : problem.scale; }
  static TW_DEVICE float weight(float difference) { return fast_exp2(difference * TO_BASE_2); }

  // Turns scores into weights, in place. FIRST starts new rows. FUSED scales and shifts a score in one instruction.
  template <bool FIRST, bool FUSED = true, int N>
  TW_DEVICE void absorb(Accumulator<N>& scores, const Problem& problem) {
    const float scale = OnlineSoftmax::scale(problem);
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const float largest = row_max(scores, r) * scale;
      if constexpr (FIRST) {
        reference[r] = fmaxf(largest, NO_REFERENCE);
        sum[r] = 0.f;
      } else {
        const float previous = reference[r];
        reference[r] = largest - previous > SLACK ? largest : previous;
        correction[r] = weight(previous - reference[r]);
        sum[r] *= correction[r];
      }
#pragma unroll
      for (int i = 0; i < scores.PER_ROW; ++i) {
        float& score = scores.at(r, i);
        score = weight(FUSED ? fmaf(score, scale, -reference[r]) : __fmul_rn(score, scale) - reference[r]);
        sum[r] += score;
      }
    }
  }

  // Starts new rows for `try_absorb`, from their first few scores.
  template <int N>
  TW_DEVICE void guess_reference(Accumulator<N>& scores, const Problem& problem) {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      reference[r] = fmaxf(quad_max(fmaxf(scores.at(r, 0), scores.at(r, 1))) * scale(problem), NO_REFERENCE);
      sum[r] = 0.f;
    }
  }

  // Takes the weights against the reference as it stands, which spares finding the maxima and all that waits for them.
  // If some weight proves too large, this returns false and has changed only `weights`, and `absorb` must take over.
  template <int N>
  TW_DEVICE bool try_absorb(Accumulator<N>& scores, Slice (&weights)[N / SLICE_COLUMNS], const Problem& problem) {
    float added[ROWS_PER_LANE];
#pragma unroll
    for (int i = 0; i < scores.SIZE; i += 2) {
      const int r = i / 2 % ROWS_PER_LANE;
      const float first = weight(fmaf(scores.values[i], scale(problem), -reference[r]));
      const float second = weight(fmaf(scores.values[i + 1], scale(problem), -reference[r]));
      weights[i / 8].pairs[i / 2 % 4] = Element::pack(first, second);
      added[r] = i < 2 * ROWS_PER_LANE ? first + second : added[r] + (first + second);
    }
    // Written so that NaN fails too, since it would hide the size of the other row.
    if (!__all_sync(ALL_LANES, added[0] + added[1] <= LARGEST_WEIGHT)) return false;
    sum[0] += added[0];
    sum[1] += added[1];
    return true;
  }

  // Brings the output of the earlier blocks to the latest block's reference.
  template <int DIM>
  TW_DEVICE void rescale(Accumulator<DIM>& output) const {
    if (__any_sync(ALL_LANES, correction[0] != 1.f || correction[1] != 1.f)) output.scale_rows(correction);
  }

  struct Row {
    float reference;   // in base e
    float total;       // of the weights
    float correction;  // that the output still needs to agree with those two

    TW_DEVICE float factor() const { return total == 0.f ? 0.f : correction * fast_reciprocal(total); }
  };

  // A `sink` is one more score, which has no value.
  TW_DEVICE Row finish(int r, float sink) const {
    Row row = {reference[r] * TO_BASE_E, quad_sum(sum[r]), 1.f};
    if constexpr (SINKS) {
      const float largest = fmaxf(row.reference, sink);
      row.correction = __expf(row.reference - largest);
      row.total = row.total * row.correction + __expf(sink - largest);
      row.reference = largest;
    }
    return row;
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
