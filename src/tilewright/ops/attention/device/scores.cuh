// Applies the call's score and mask functions to a warp's 16 rows of a block of products. Softcap, ALiBi and a mask
// tensor are parts of those functions. Without a score function, the softmax scales the products itself.
#pragma once
#include "device/problem.cuh"

namespace tw::attention {

// Visits `at(r, i)` of a lane's share of N columns.
template <int N, class Visit>
TW_DEVICE void each_score(Visit visit) {
#pragma unroll
  for (int i = 0; i < Accumulator<N>::PER_ROW; ++i) {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      visit(r, i);
    }
  }
}

// TRANSPOSED, the rows are keys and the columns queries, as the tile's are in the backward pass.
template <bool TRANSPOSED = false>
struct ScoreFunctions {
  const Problem& problem;
  int batch, head, shift;
  int row, column;  // of this lane's first score

  static TW_DEVICE ScoreFunctions of(const Problem& problem, const WorkTile& tile, int head, int first_row,
                                     int first_column, int lane) {
    return {problem,
            RAGGED ? clamp(tile.sequence, 0, problem.sequences - 1) : tile.sequence,
            head,
            TRANSPOSED ? tile.queries - tile.keys : tile.keys - tile.queries,
            first_row + Accumulator<8>::row(lane, 0),
            first_column + Accumulator<8>::column(lane, 0)};
  }

  template <int N>
  TW_DEVICE void change(Accumulator<N>& scores) const {
    if constexpr (!CHANGES_SCORES) return;
    const auto visit = [&](int r, int i, Where at) {
      scores.at(r, i) = changed_score(scaled(scores.at(r, i)), at, problem.captures);
    };
    each<LONG_CHANGE, N>(visit, scores);
  }

  template <int N>
  TW_DEVICE void hide(Accumulator<N>& scores) const {
    const auto visit = [&](int r, int i, Where at) {
      scores.at(r, i) = is_visible(at, problem.captures) ? scores.at(r, i) : minus_infinity();
    };
    each<LONG_MASK, N>(visit, scores);
  }

  // From the gradients of the changed scores to those of the scaled ones. A hidden score's derivative may be anything.
  // Dropout's gain is left to the end, except for the gradients of captured tensors.
  template <int N>
  TW_DEVICE void differentiate(Accumulator<N>& products, Accumulator<N>& d) const {
    if constexpr (!CHANGES_SLOPE && !LEARNS) return;
    const float gain = LEARNS && DROPOUT ? problem.dropout_gain : 1.f;
    const auto visit = [&](int r, int i, Where at) {
      float d_score = score_gradient(scaled(products.at(r, i)), d.at(r, i) * gain, at, problem.captures);
      if constexpr (LEARNS && DROPOUT) d_score *= fast_reciprocal(gain);
      d.at(r, i) = CHANGES_SLOPE && d.at(r, i) == 0.f ? 0.f : d_score;
    };
    each<LONG_CHANGE, N>(visit, products, d);
  }

  TW_DEVICE Score scaled(float product) const { return {product, problem.scale}; }

  // A LONG function, written out for every score, would take a minute to compile and outgrow the instruction cache.
  // It goes in a loop over the first slice, through which the others are rotated, since registers have no index.
  template <bool LONG, int N, class Visit, class... Matrices>
  TW_DEVICE void each(Visit visit, Matrices&... matrices) const {
    if constexpr (LONG) {
#pragma unroll 1
      for (int first = 0; first < N; first += SLICE_COLUMNS) {
        each_score<SLICE_COLUMNS>([&](int r, int i) { visit(r, i, where(r, i, first)); });
        (rotate(matrices), ...);
      }
    } else {
      each_score<N>([&](int r, int i) { visit(r, i, where(r, i, 0)); });
    }
  }

  template <int N>
  static TW_DEVICE void rotate(Accumulator<N>& matrix) {
    const Accumulator<N> before = matrix;
#pragma unroll
    for (int i = 0; i < matrix.SIZE; ++i) {
      matrix.values[i] = before.values[(i + Accumulator<SLICE_COLUMNS>::SIZE) % matrix.SIZE];
    }
  }

  TW_DEVICE Where where(int r, int i, int first_column) const {
    const int down = row + Accumulator<8>::row(0, r);
    const int across = column + first_column + Accumulator<8>::column(0, i);
    if constexpr (TRANSPOSED) return {batch, head, across, down, shift, bool(down & 1)};
    return {batch, head, down, across, shift, bool(i & 1)};
  }
};

}  // namespace tw::attention
