// What happens to the products of a warp's 16 queries and a block of keys before the softmax: scale, softcap, ALiBi
// and the mask tensor, in that order. With none of the last three, the softmax scales them itself.
#pragma once
#include "device/mask.cuh"

namespace tw::attention {

TW_DEVICE float scaled_and_capped(float score, const Problem& problem) {
  if constexpr (SOFTCAP == Softcap::NONE) return score * problem.scale;
  const float x = score * (problem.scale * fast_reciprocal(problem.softcap));
  return problem.softcap * (SOFTCAP == Softcap::FAST ? fast_tanh(x) : tanhf(x));
}

template <int N>
TW_DEVICE void add_alibi(Accumulator<N>& scores, int r, int keys_ahead, const Problem& problem, const WorkTile& tile) {
  const int sequence = clamp(tile.sequence, 0, problem.sequences - 1);
  const float slope = __ldg(problem.alibi_slopes + sequence * problem.slopes_stride + tile.head);
#pragma unroll
  for (int i = 0; i < scores.PER_ROW; ++i) {
    scores.at(r, i) -= slope * fabsf(float(keys_ahead) + scores.column(0, i));
  }
}

// A lane's neighbouring columns come in one load; the host sees to their alignment.
template <int N>
TW_DEVICE void add_mask(Accumulator<N>& scores, int r, int row, int key, const Problem& problem, const WorkTile& tile) {
  struct alignas(2 * sizeof(MaskElement)) Pair {
    MaskElement first, second;
  };
  const char* mask_row = problem.mask.at({tile.sequence, min(max(row, 0), tile.queries - 1), tile.head});
  const MaskElement* own = reinterpret_cast<const MaskElement*>(mask_row) + key;
  const int present = tile.keys - key;
#pragma unroll
  for (int i = 0; i < scores.PER_ROW; i += 2) {
    const int column = scores.column(0, i);
    const Pair pair = load_if(column < present, reinterpret_cast<const Pair*>(own + column));
    scores.at(r, i) += pair.first.widened();
    scores.at(r, i + 1) += pair.second.widened();
  }
}

template <int N>
TW_DEVICE void change_scores(Accumulator<N>& scores, const Problem& problem, const WorkTile& tile, int first_row,
                             int block, int lane) {
  if constexpr (!CHANGES_SCORES) return;
  const int key = block * N + scores.column(lane, 0);
#pragma unroll
  for (int r = 0; r < ROWS_PER_LANE; ++r) {
    const int row = first_row + scores.row(lane, r);
#pragma unroll
    for (int i = 0; i < scores.PER_ROW; ++i) {
      scores.at(r, i) = scaled_and_capped(scores.at(r, i), problem);
    }
    if constexpr (ALIBI) add_alibi(scores, r, key - Mask<N>{problem, tile}.place(row), problem, tile);
    if constexpr (MASK_TENSOR) add_mask(scores, r, row, key, problem, tile);
  }
}

}  // namespace tw::attention
