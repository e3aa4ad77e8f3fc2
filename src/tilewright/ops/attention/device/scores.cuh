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
    each_score<N>(
        [&](int r, int i) { scores.at(r, i) = changed_score(scaled(scores.at(r, i)), at(r, i), problem.captures); });
  }

  template <int N>
  TW_DEVICE void hide(Accumulator<N>& scores) const {
    each_score<N>([&](int r, int i) {
      scores.at(r, i) = is_visible(at(r, i), problem.captures) ? scores.at(r, i) : minus_infinity();
    });
  }

  // From the gradient of the changed score to that of the scaled one. A hidden score's derivative may be anything.
  TW_DEVICE float gradient(float product, float d_changed, int r, int i) const {
    const float d_score = score_gradient(scaled(product), d_changed, at(r, i), problem.captures);
    return CHANGES_SLOPE && d_changed == 0.f ? 0.f : d_score;
  }

  // Never fused with what follows, since every kernel must come to the same bits, however large the score.
  TW_DEVICE float scaled(float product) const { return __fmul_rn(product, problem.scale); }

  TW_DEVICE Where at(int r, int i) const {
    const int down = row + Accumulator<8>::row(0, r);
    const int across = column + Accumulator<8>::column(0, i);
    return {batch, head, TRANSPOSED ? across : down, TRANSPOSED ? down : across, shift};
  }
};

}  // namespace tw::attention
