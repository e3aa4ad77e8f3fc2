// The softmax of a warp's 16 rows, taken one block of keys at a time.
//
// A weight is 2^(score * scale - reference * scale), in one fused multiply-add. That takes the first product exactly
// and the second rounded. The difference is common to a row and cancels, until it grows large enough to overflow or
// underflow the weights. A row whose reference is that huge has it subtracted before scaling instead.
#pragma once
#include "device/problem.cuh"

namespace tw::attention {

struct OnlineSoftmax {
  // A row keeps its reference until a scaled score passes it by this much. Weights then reach 2^8, which float16 still
  // holds, and most blocks need no rescaling of the output.
  static constexpr float SLACK = 8.f;
  // For `try_absorb`. bfloat16 has float32's range, of which the sums of weights times values need the rest.
  static constexpr float LARGEST_WEIGHT = Element::EXPONENT_BITS == 8 ? 0x1p32f : 0x1p15f;
  static constexpr float HUGE_EXPONENT = 0x1p20f;  // which is rounded by 1/16 at most
  // Finite, so that a row with every key masked so far gets weights of 0, not NaN.
  static constexpr float NO_REFERENCE = LOWEST_FLOAT;

  float reference[ROWS_PER_LANE];  // a score near the row's largest
  float sum[ROWS_PER_LANE];        // this lane's share of the row's weights
  float offset[ROWS_PER_LANE];     // the reference, scaled, for `try_absorb`
  bool is_huge;                    // one of the references

  static TW_DEVICE OnlineSoftmax empty() { return {{NO_REFERENCE, NO_REFERENCE}}; }

  // To base 2. Changed scores come scaled, and are never fused: a mask may put them at the very end of float32's range.
  static TW_DEVICE float scale(const Problem& problem) { return CHANGES_SCORES ? LOG2_E : problem.scale; }

  // Moves the references if this block needs it, and brings the earlier blocks' output along. FIRST starts new rows.
  template <bool FIRST, bool FUSED = true, int N, int DIM>
  TW_DEVICE void settle(Accumulator<N>& scores, Accumulator<DIM>& output, const Problem& problem) {
    float wanted[ROWS_PER_LANE];
    bool has_work = false;
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const float largest = row_max(scores, r);
      const bool moves = FIRST || (largest - reference[r]) * scale(problem) > SLACK;
      wanted[r] = moves ? fmaxf(largest, NO_REFERENCE) : reference[r];
      has_work |= moves || (FUSED && huge(reference[r], problem));
    }
    if (!FIRST && !__any_sync(ALL_LANES, has_work)) return;

    float correction[ROWS_PER_LANE], shift[ROWS_PER_LANE];
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const Subtrahend before = subtrahend<FUSED>(reference[r], problem);
      const Subtrahend now = subtrahend<FUSED>(wanted[r], problem);
      correction[r] = fast_exp2(fmaf(before.unscaled - now.unscaled, scale(problem), before.scaled - now.scaled));
      sum[r] = FIRST ? 0.f : sum[r] * correction[r];
      reference[r] = wanted[r];
      shift[r] = now.unscaled;
    }
    note_references(problem);
    if constexpr (!FIRST) output.scale_rows(correction);
    if (FUSED && !CHANGES_SCORES && __any_sync(ALL_LANES, is_huge)) {
#pragma unroll
      for (int i = 0; i < scores.SIZE; ++i) {
        scores.values[i] -= shift[i / 2 % ROWS_PER_LANE];
      }
    }
  }

  // Turns scores that have been through `settle` into weights, in place.
  template <bool FUSED = true, int N>
  TW_DEVICE void absorb(Accumulator<N>& scores, const Problem& problem) {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const float taken_off = subtrahend<FUSED>(reference[r], problem).scaled;
#pragma unroll
      for (int i = 0; i < scores.PER_ROW; ++i) {
        scores.at(r, i) = weight<FUSED>(scores.at(r, i), r, taken_off, problem);
        sum[r] += scores.at(r, i);
      }
    }
  }

  // Starts new rows for `try_absorb`, from their first few scores.
  template <int N>
  TW_DEVICE void guess_reference(Accumulator<N>& scores, const Problem& problem) {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      reference[r] = fmaxf(quad_max(fmaxf(scores.at(r, 0), scores.at(r, 1))), NO_REFERENCE);
      sum[r] = 0.f;
    }
    note_references(problem);
  }

  // Takes the weights against the reference as it stands, which spares finding the maxima and all that waits for them.
  // If some weight proves too large, this returns false and has changed only `weights`, and `settle` must take over.
  // `dropped(r, i, weight)` is what dropout leaves of a weight.
  template <int N, class Dropped>
  TW_DEVICE bool try_absorb(Accumulator<N>& scores, Slice (&weights)[N / SLICE_COLUMNS], const Problem& problem,
                            Dropped dropped) {
    float added[ROWS_PER_LANE];
#pragma unroll
    for (int i = 0; i < scores.SIZE; i += 2) {
      const int r = i / 2 % ROWS_PER_LANE;
      const float first = weight<true>(scores.values[i], r, offset[r], problem);
      const float second = weight<true>(scores.values[i + 1], r, offset[r], problem);
      weights[i / 8].pairs[i / 2 % 4] = Element::pack(dropped(r, i / 4 * 2, first), dropped(r, i / 4 * 2 + 1, second));
      added[r] = i < 2 * ROWS_PER_LANE ? first + second : added[r] + (first + second);
    }
    // Written so that NaN fails too, since it would hide the size of the other row.
    if (!__all_sync(ALL_LANES, (added[0] + added[1] <= LARGEST_WEIGHT) & !is_huge)) return false;
    sum[0] += added[0];
    sum[1] += added[1];
    return true;
  }

  struct Row {
    float reference;   // scaled, in base e
    float total;       // of the weights
    float correction;  // that the output still needs to agree with those two

    TW_DEVICE float factor() const { return total == 0.f ? 0.f : correction * fast_reciprocal(total); }
    TW_DEVICE float lse() const { return fmaf(__log2f(total), LN_2, reference); }
  };

  // A `sink` is one more score, which has no value. Each rounding is spelled out: this is inlined in several places,
  // and which of them a tile meets varies from run to run.
  TW_DEVICE Row finish(int r, float sink, const Problem& problem) const {
    Row row = {CHANGES_SCORES ? reference[r] : __fmul_rn(reference[r], problem.scale * LN_2), quad_sum(sum[r]), 1.f};
    if constexpr (SINKS) {
      const float largest = fmaxf(fmaxf(row.reference, sink), LOWEST_FLOAT);
      row.correction = __expf(row.reference - largest);
      row.total = fmaf(row.total, row.correction, __expf(sink - largest));
      row.reference = largest;
    }
    if constexpr (DROPOUT) row.correction *= problem.dropout_gain;
    return row;
  }

 private:
  // What a reference takes off a score before scaling, and after. One of the two is 0.
  struct Subtrahend {
    float unscaled, scaled;
  };

  static TW_DEVICE bool huge(float reference, const Problem& problem) {
    return !CHANGES_SCORES && fabsf(reference * problem.scale) > HUGE_EXPONENT;
  }

  template <bool FUSED>
  static TW_DEVICE Subtrahend subtrahend(float reference, const Problem& problem) {
    if (!FUSED || CHANGES_SCORES || huge(reference, problem)) return {reference, 0.f};
    return {0.f, __fmul_rn(reference, problem.scale)};
  }

  // Works out what follows from the references. A row with none has only masked scores, which need no care.
  TW_DEVICE void note_references(const Problem& problem) {
    is_huge = false;
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      offset[r] = __fmul_rn(reference[r], problem.scale);
      is_huge |= huge(reference[r], problem) & (reference[r] != NO_REFERENCE);
    }
  }

  template <bool FUSED>
  TW_DEVICE float weight(float score, int r, float taken_off, const Problem& problem) const {
    if constexpr (FUSED && !CHANGES_SCORES) return fast_exp2(fmaf(score, problem.scale, -taken_off));
    return fast_exp2(__fsub_rn(score, reference[r]) * scale(problem));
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
